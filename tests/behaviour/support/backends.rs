//! The real Collector, Jaeger and Prometheus, on free ports.

use std::collections::{BTreeMap, HashMap};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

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

fn free_ports() -> HashMap<&'static str, u16> {
    let free = PORTS.map(|name| (name, TcpListener::bind("127.0.0.1:0").unwrap()));
    free.map(|(name, listener)| (name, listener.local_addr().unwrap().port())).into()
}

impl Backends {
    pub fn start() -> Self {
        let mut backends = Self { ports: free_ports(), greeting: String::new(), folder: scratch() };
        let output = backends.command("start").stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success());
        backends.greeting = String::from_utf8(output.stdout).unwrap();
        backends
    }

    /// One of the programs that `backends.sh` installs.
    pub fn installed(name: &str) -> Command {
        let folder = |name| std::env::var_os(name).map(PathBuf::from);
        let cache =
            folder("XDG_CACHE_HOME").unwrap_or_else(|| folder("HOME").unwrap().join(".cache"));
        let home = folder("BACKENDS_HOME").unwrap_or(cache.join("tracing-gpu/backends"));
        Command::new(home.join("bin").join(name))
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
        eventually("its end", || TcpStream::connect(port).err());
    }

    /// Collectors in front of this Jaeger, none of them started: one alone, or an agent and its
    /// gateway. Programs send to the first.
    pub fn collectors(&self, has_agent: bool) -> Vec<Collector> {
        let mut last = Collector::new(match has_agent {
            true => &["collector.yaml", "gateway.yaml"],
            false => &["collector.yaml"],
        });
        last.ports.insert("JAEGER_OTLP_PORT", self.ports["JAEGER_OTLP_PORT"]);
        let agent = has_agent.then(|| Collector::agent_of(last.ports["OTLP_GRPC_PORT"]));
        agent.into_iter().chain([last]).collect()
    }

    /// An agent of the Collector that Prometheus scrapes, not yet started.
    pub fn agent(&self) -> Collector {
        Collector::agent_of(self.ports["OTLP_GRPC_PORT"])
    }

    /// Stops or continues Jaeger, which then answers nothing and forgets nothing.
    pub fn freeze_jaeger(&self, is_frozen: bool) {
        let process = std::fs::read_to_string(self.folder.join("jaeger.pid")).unwrap();
        let signal = if is_frozen { libc::SIGSTOP } else { libc::SIGCONT };
        // SAFETY: it has no preconditions, and the process is one that we started.
        assert_eq!(unsafe { libc::kill(process.trim().parse().unwrap(), signal) }, 0);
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

    /// Each tenant's GPU seconds, by the very query of the manual that calls `function`.
    pub fn bills(&self, function: &str) -> BTreeMap<String, f64> {
        let manual = std::fs::read_to_string(repository().join("docs/services.md")).unwrap();
        let is_wanted =
            |line: &&str| line.starts_with("sum by (tenant)") && line.contains(function);
        let bill = |series: &Value| {
            let tenant = series["metric"]["tenant"].as_str().unwrap_or_default().to_owned();
            (tenant, series["value"][1].as_str().unwrap().parse().unwrap())
        };
        self.query(manual.lines().find(is_wanted).expect(function)).iter().map(bill).collect()
    }
}

/// The Collector that `backends.sh` installed, with some of the shipped files.
pub struct Collector {
    files: &'static [&'static str],
    ports: HashMap<&'static str, u16>,
    gateway: Option<String>,
    process: Option<Child>,
}

impl Collector {
    fn new(files: &'static [&'static str]) -> Self {
        Self { files, ports: free_ports(), gateway: None, process: None }
    }

    fn agent_of(gateway_port: u16) -> Self {
        let mut agent = Self::new(&["agent.yaml"]);
        agent.gateway = Some(format!("127.0.0.1:{gateway_port}"));
        agent
    }

    pub fn url(&self, port: &str) -> String {
        format!("http://127.0.0.1:{}", self.ports[port])
    }

    pub fn start(&mut self) {
        let mut command = Backends::installed("otelcol");
        command.current_dir(repository().join("collector-config")).env_clear();
        command.args(self.files.iter().flat_map(|file| ["--config", file]));
        command.envs(self.ports.iter().map(|(name, port)| (name, port.to_string())));
        if let Some(gateway) = &self.gateway {
            command.env("GATEWAY_ENDPOINT", gateway).env("GATEWAY_INSECURE", "true");
        }
        let log = std::fs::File::create(scratch().join("otelcol.log")).unwrap();
        self.process = Some(command.stderr(log).spawn().unwrap());
        let port = ("127.0.0.1", self.ports["OTLP_HTTP_PORT"]);
        eventually(&format!("a Collector with {:?}", self.files), || TcpStream::connect(port).ok());
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            _ = process.kill().and_then(|()| process.wait());
        }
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
