//! Shows how far the indexing of files has come.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use shardfeed_files::{Error, Progress, Stage};
use shardfeed_proto::v1::Files;
use shardfeed_server::Coordinator;
use shardfeed_sys::lines::log_entry;
use tokio::time::sleep;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Such as "3 of 8 files indexed (1.0 GiB of 2.5 GiB), 2 minutes left".
pub fn describe(files: &Files, verb: &str) -> String {
    let verb = if files.tokenizing { "tokenised" } else { verb };
    let text = format!("{} of {} files {verb}", files.indexed, files.count);
    let (done, all) = (ByteSize(files.indexed_bytes), ByteSize(files.stored_bytes));
    match files.seconds_left.and_then(|left| Duration::try_from_secs_f64(left).ok()) {
        Some(left) => format!("{text} ({done} of {all}), {} left", HumanDuration(left)),
        None => text,
    }
}

/// A bar on a terminal, and otherwise a line now and then.
pub struct Meter {
    bar: ProgressBar,
    next_line: Instant,
}

impl Default for Meter {
    fn default() -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is right");
        let bar = ProgressBar::no_length().with_style(style);
        Self { bar, next_line: Instant::now() + LOG_INTERVAL }
    }
}

impl Meter {
    /// Returns the line, if one is due.
    fn update(&mut self, files: &Files, verb: &str) -> Option<String> {
        if files.indexed == files.count {
            return None;
        }
        if !self.bar.is_hidden() {
            self.bar.update(|bar| {
                bar.set_len(files.stored_bytes);
                bar.set_pos(files.indexed_bytes);
            });
            self.bar.set_message(describe(files, verb));
        } else if Instant::now() >= self.next_line {
            self.next_line = Instant::now() + LOG_INTERVAL;
            return Some(describe(files, verb));
        }
        None
    }

    /// For work that this process does itself.
    pub fn show(&mut self, progress: Progress) -> Result<(), Error> {
        let Progress { stage, files_done, files, bytes_done, bytes, elapsed, warnings } = progress;
        let pace = (bytes_done > 0).then(|| elapsed.as_secs_f64() / bytes_done as f64);
        let files = Files {
            indexed: files_done,
            count: files,
            indexed_bytes: bytes_done,
            stored_bytes: bytes,
            seconds_left: pace.map(|pace| pace * (bytes - bytes_done) as f64),
            tokenizing: stage == Stage::Tokenizing,
            ..Files::default()
        };
        let line = self.update(&files, if stage == Stage::Filling { "cached" } else { "indexed" });
        for line in warnings.iter().map(|text| format!("warning: {text}")).chain(line) {
            let _ = self.bar.suspend(|| io::stderr().write_all(log_entry(&line).as_bytes()));
        }
        Ok(())
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Runs until every dataset has been tried.
pub async fn follow_indexing(coordinator: &Coordinator) {
    let follow = async {
        let mut meter = Meter::default();
        loop {
            sleep(Duration::from_millis(200)).await;
            let all =
                coordinator.status().datasets.into_iter().filter_map(|one| one.dataset?.files);
            let sum = all.fold(Files::default(), |sum, own| Files {
                indexed: sum.indexed + own.indexed,
                count: sum.count + own.count,
                indexed_bytes: sum.indexed_bytes + own.indexed_bytes,
                stored_bytes: sum.stored_bytes + own.stored_bytes,
                seconds_left: sum.seconds_left.into_iter().chain(own.seconds_left).reduce(f64::max),
                tokenizing: sum.tokenizing || (own.tokenizing && own.indexed < own.count),
                ..sum
            });
            if let Some(line) = meter.update(&sum, "indexed") {
                tracing::info!("{line}");
            } else if sum.indexed == sum.count {
                meter = Meter::default();
            }
        }
    };
    tokio::select! {
        () = coordinator.settled() => {}
        () = follow => {}
    }
}
