//! The real Collector, Jaeger and Prometheus, on free ports.

use std::collections::HashMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::{eventually, repository, scratch};

const PORTS: [&str; 7] = [
    "OTLP_GRPC_PORT",
    "OTLP_HTTP_PORT",
    "JAEGER_PORT",
    "JAEGER_GRPC_PORT",
    "JAEGER_OTLP_PORT",
    "SCRAPE_PORT",
    "PROMETHEUS_PORT",
];

pub struct Backends {
    pub ports: HashMap<&'static str, u16>,
    /// What `backends.sh start` printed.
    pub greeting: String,
    folder: PathBuf,
}

impl Backends {
    pub fn start() -> Self {
        let free = PORTS.map(|name| (name, TcpListener::bind("127.0.0.1:0").unwrap()));
        let ports = free.map(|(name, listener)| (name, listener.local_addr().unwrap().port()));
        let mut backends = Self { ports: ports.into(), greeting: String::new(), folder: scratch() };
        let output = backends.command("start").stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success());
        backends.greeting = String::from_utf8(output.stdout).unwrap();
        backends
    }

    pub fn script(&self, verb: &str) -> bool {
        self.command(verb).status().unwrap().success()
    }

    fn command(&self, verb: &str) -> Command {
        let mut script = Command::new(repository().join("collector-config/backends.sh"));
        script.arg(verb).env("BACKENDS_RUN", &self.folder);
        script.envs(self.ports.iter().map(|(name, port)| (name, port.to_string())));
        script
    }

    pub fn kill_collector(&self) {
        let process = std::fs::read_to_string(self.folder.join("otelcol.pid")).unwrap();
        // SAFETY: it has no preconditions, and the process is one that we started.
        assert_eq!(unsafe { libc::kill(process.trim().parse().unwrap(), libc::SIGKILL) }, 0);
        let port = ("127.0.0.1", self.ports["OTLP_HTTP_PORT"]);
        eventually("its end", || std::net::TcpStream::connect(port).err());
    }

    pub fn url(&self, port: &str) -> String {
        format!("http://127.0.0.1:{}", self.ports[port])
    }

    pub fn get(&self, port: &str, path: &str, query: &[(&str, &str)]) -> Option<Value> {
        let request = ureq::get(self.url(port) + path).config().proxy(None).build();
        let response = request.query_pairs(query.iter().copied()).call();
        Some(serde_json::from_reader(response.ok()?.into_body().into_reader()).unwrap())
    }

    /// The spans of a trace and its span called `name`, once Jaeger has that one.
    pub fn trace_with(&self, trace: &str, name: &str) -> (Vec<Value>, Value) {
        eventually(name, || {
            let answer = self.get("JAEGER_PORT", &format!("/api/traces/{trace}"), &[])?;
            let spans = answer["data"][0]["spans"].as_array()?;
            Some((spans.clone(), spans.iter().find(|span| span["operationName"] == name)?.clone()))
        })
    }

    /// The series that `query` gives, once there are any.
    pub fn query(&self, query: &str) -> Vec<Value> {
        eventually(query, || {
            let answer = self.get("PROMETHEUS_PORT", "/api/v1/query", &[("query", query)])?;
            answer["data"]["result"].as_array().filter(|all| !all.is_empty()).cloned()
        })
    }

    /// The value of the one series that `query` gives, once there is one.
    pub fn series(&self, query: &str) -> f64 {
        let [series] = &self.query(query)[..] else { panic!("{query} gives several series") };
        series["value"][1].as_str().unwrap().parse().unwrap()
    }
}

impl Drop for Backends {
    fn drop(&mut self) {
        self.script("stop");
    }
}

pub fn tag<'a>(span: &'a Value, key: &str) -> &'a Value {
    let found = span["tags"].as_array().unwrap().iter().find(|tag| tag["key"] == key);
    &found.unwrap_or_else(|| panic!("no {key} in {span}"))["value"]
}
