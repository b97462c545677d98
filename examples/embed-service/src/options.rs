//! The command line.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use lexopt::prelude::*;

use crate::Result;

const USAGE: &str = "\
usage: embed-service [OPTION]...

  --listen ADDRESS       default 127.0.0.1:8080; port 0 takes a free one
  --model NAME|FOLDER    a BERT on Hugging Face, or a folder with its config.json, tokenizer.json
                         and model.safetensors; default sentence-transformers/all-MiniLM-L6-v2
  --batch-wait MS        how long a request waits for others to share its batch; default 5
  --layers-one-in N      trace the model's layers in one batch in N; by default the first 16, and
                         then as many as cost 1% of its time
  --reclaim-every S      seconds between reclaims, or 0 for none; default 60
  --no-telemetry         install no subscriber at all

It has no authentication. It refuses a body over 1 MiB (413), more than 32 texts or a text over 512
tokens (422), and a request while 1,024 others wait (503). After SIGTERM or Ctrl-C, requests get 20 s.

Set OTEL_EXPORTER_OTLP_ENDPOINT to export, or TRACING_GPU_TIMELINE to write a timeline.";

pub struct Options {
    pub listen: SocketAddr,
    pub model: String,
    pub batch_wait: Duration,
    pub layers_one_in: Option<u64>,
    pub reclaim_interval: Duration,
    pub has_telemetry: bool,
}

impl Options {
    pub fn parse() -> Result<Self> {
        let mut options = Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            model: "sentence-transformers/all-MiniLM-L6-v2".into(),
            batch_wait: Duration::from_millis(5),
            layers_one_in: None,
            reclaim_interval: Duration::from_secs(60),
            has_telemetry: true,
        };
        let mut arguments = lexopt::Parser::from_env();
        while let Some(argument) = arguments.next()? {
            let Long(name) = argument else { return Err(argument.unexpected().into()) };
            let name = name.to_owned();
            options.set(&name, &mut arguments).map_err(|error| format!("--{name}: {error}"))?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, arguments: &mut lexopt::Parser) -> Result {
        match name {
            "listen" => self.listen = arguments.value()?.parse()?,
            "model" => self.model = arguments.value()?.string()?,
            "batch-wait" => {
                self.batch_wait = Duration::from_millis(arguments.value()?.parse::<u16>()?.into());
            }
            "layers-one-in" => {
                self.layers_one_in =
                    Some(arguments.value()?.parse::<std::num::NonZeroU64>()?.get());
            }
            "reclaim-every" => {
                self.reclaim_interval = Duration::from_secs(arguments.value()?.parse()?)
            }
            "no-telemetry" => self.has_telemetry = false,
            "help" => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            _ => return Err("there is no such option; see --help".into()),
        }
        Ok(())
    }
}
