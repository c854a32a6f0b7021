//! The server's log, on stderr. Its stdout is for programs that wait for the address.

use std::{
    io::{self, Write},
    sync::Arc,
};

use clap::ValueEnum;
use serde::Deserialize;
use serde_json::json;
use shardfeed_server::Sink;
use shardfeed_sys::lines::split_prefix;
use tracing_subscriber::fmt::format::debug_fn;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    pub fn install(self) {
        let log = tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        match self {
            // The message says all that the other fields do.
            Self::Text => log
                .fmt_fields(debug_fn(|line, field, value| match field.name() {
                    "message" => write!(line, "{value:?}"),
                    _ => Ok(()),
                }))
                .init(),
            Self::Json => log.json().flatten_event(true).init(),
        }
    }

    /// For what the pools' processes print.
    pub fn sink(self) -> Sink {
        Arc::new(move |stream, lines| {
            let as_json = |line| {
                let (timestamp, process, message) = split_prefix(line);
                let (level, stream) = ("INFO", stream.to_string());
                let fields = json!({
                    "timestamp": timestamp, "level": level, "message": message, "process": process, "stream": stream,
                });
                format!("{fields}\n")
            };
            let _ = match self {
                Self::Text => io::stderr().write_all(lines.as_bytes()),
                Self::Json => io::stderr()
                    .write_all(lines.lines().map(as_json).collect::<String>().as_bytes()),
            };
        })
    }
}
