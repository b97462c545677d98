//! `embed-service` under load, with every layer traced and with no telemetry.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use example_support::Result;

use crate::suite::{Lab, Spread, print_row};

pub const TITLE: &str = "embed-service on the CPU, requests a second with every layer traced";
const CLIENTS: usize = 16;
const BODY: &str = r#"{"texts": ["The market fell sharply on Tuesday, after a week of gains."]}"#;

struct Service {
    process: Child,
    url: String,
}

impl Service {
    fn start(binary: &Path, endpoint: &str, flags: &[&str]) -> Result<Self> {
        let mut command = Command::new(binary);
        command.args(["--listen", "127.0.0.1:0"]).args(flags).stdout(Stdio::piped());
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).env("RUST_LOG", "warn");
        let (mut service, mut line) =
            (Self { process: command.spawn()?, url: String::new() }, String::new());
        BufReader::new(service.process.stdout.as_mut().ok_or("no output")?).read_line(&mut line)?;
        let url = line.split([' ', ',']).find(|word| word.starts_with("http://"));
        service.url = format!("{}/embed", url.ok_or("embed-service did not start")?);
        Ok(service)
    }

    /// Requests a second, with each client sending `requests` one after another.
    fn rate(&self, requests: usize) -> Result<f64> {
        let client = || {
            let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
            let request = || agent.post(&self.url).content_type("application/json").send(BODY);
            (0..requests).try_for_each(|_| request()?.into_body().read_to_vec().map(drop))
        };
        let began = Instant::now();
        std::thread::scope(|threads| -> Result {
            for client in [client; CLIENTS].map(|client| threads.spawn(client)) {
                client.join().map_err(|_| "a client panicked")??;
            }
            Ok(())
        })?;
        Ok((CLIENTS * requests) as f64 / began.elapsed().as_secs_f64())
    }

    /// It delivers its spans before it exits.
    fn stop(mut self) -> Result {
        // SAFETY: the id is our own child's, which has not been waited for.
        unsafe { libc::kill(self.process.id().try_into()?, libc::SIGTERM) };
        let output = self.process.stdout.as_mut().ok_or("no output")?;
        std::io::copy(output, &mut std::io::sink())?;
        let status = self.process.wait()?;
        if status.success() { Ok(()) } else { Err(format!("embed-service: {status}").into()) }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
    }
}

/// Two processes of one program differ by a percent or two, so each round starts new ones.
pub fn compare(lab: &Lab, binary: &Path) -> Result {
    let (turns, requests) = if lab.is_brief { (1, 1) } else { (6, 10) };
    let mut rounds = Vec::new();
    for _ in 0..lab.rounds(13) {
        let traced = Service::start(binary, &lab.receiver.url(""), &["--layers-one-in=1"])?;
        let services = [traced, Service::start(binary, "", &["--no-telemetry"])?];
        let mut rates = [Vec::new(), Vec::new()];
        // The first turn warms up.
        for turn in 0..=turns {
            for side in [turn % 2, 1 - turn % 2] {
                let rate = services[side].rate(requests)?;
                rates[side].extend((turn > 0).then_some(rate));
            }
        }
        services.into_iter().try_for_each(Service::stop)?;
        let (arrived, sent) = (lab.receiver.take(), (CLIENTS * requests * (turns + 1)) as u64);
        if arrived.requests != sent || arrived.batches == 0 || arrived.layers != 6 * arrived.batches
        {
            return Err(format!("of {sent} requests, {arrived:?} arrived").into());
        }
        rounds.push(rates.map(|rates| Spread::of(rates).median));
    }
    print_row(TITLE, "/s", "no telemetry", &rounds, "≥ 0.98");
    Ok(())
}
