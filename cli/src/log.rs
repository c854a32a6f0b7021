//! The server's log, on stderr. Its stdout is for programs that wait for the address.

use std::{
    io, thread,
    time::{Duration, Instant, SystemTime},
};

use clap::ValueEnum;
use serde::Deserialize;
use serde_json::json;
use shardfeed_sys::{
    lines::{Stream, is_unprintable, log_entry, split_prefix},
    log::{Entry, Log, print},
};
use tracing_subscriber::fmt::format::debug_fn;

/// How long the last lines may take to be written when the server exits.
const LAST_LINES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    /// A log on stderr, for what the pools' processes print.
    pub fn open(self) -> Log {
        Log::new(Duration::MAX, move |entry| print(Stream::Stderr, &self.render(entry)))
    }

    /// The same, but it takes the server's own lines too.
    pub fn install(self) -> Log {
        let log = self.open();
        let own = log.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(move || Events(own.clone()))
            .with_target(false)
            .log_internal_errors(false);
        match self {
            // The message says all that the other fields do.
            Self::Text => subscriber
                .fmt_fields(debug_fn(|line, field, value| match field.name() {
                    "message" => write!(line, "{value:?}"),
                    _ => Ok(()),
                }))
                .init(),
            Self::Json => subscriber.json().flatten_event(true).init(),
        }
        log
    }

    fn render(self, entry: &Entry) -> String {
        let now = || humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        match (self, entry) {
            (Self::Text, Entry::Own(event)) => log_entry(event),
            (Self::Text, Entry::Printed(_, lines)) => lines.to_string(),
            (Self::Text, Entry::Notice(message)) => format!("{}  WARN {message}\n", now()),
            (Self::Json, Entry::Own(event)) => escape_in_json(event),
            (Self::Json, Entry::Printed(stream, lines)) => {
                lines.lines().map(|line| printed_as_json(*stream, line)).collect()
            }
            (Self::Json, Entry::Notice(message)) => {
                format!("{}\n", json!({"timestamp": now(), "level": "WARN", "message": message}))
            }
        }
    }
}

/// Gives the log a moment to write what it holds.
pub fn flush(log: &Log) {
    let deadline = Instant::now() + LAST_LINES;
    while log.is_writing() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

fn printed_as_json(stream: Stream, line: &str) -> String {
    let (timestamp, process, message) = split_prefix(line);
    let fields = json!({
        "timestamp": timestamp,
        "level": "INFO",
        "message": message,
        "process": process,
        "stream": stream.to_string(),
    });
    format!("{fields}\n")
}

/// JSON allows some characters in a string at which a reader of lines would cut it.
fn escape_in_json(event: &str) -> String {
    let mut escaped = String::with_capacity(event.len());
    for character in event.chars() {
        match is_unprintable(character) {
            true => escaped += &format!("\\u{:04x}", character as u32),
            false => escaped.push(character),
        }
    }
    escaped
}

/// Where `tracing` writes. Each call brings one whole event.
struct Events(Log);

impl io::Write for Events {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0.add_own(&String::from_utf8_lossy(event));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
