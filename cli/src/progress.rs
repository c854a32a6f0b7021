//! Shows how far the indexing of files has come.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use shardfeed_server::Coordinator;
use tokio::time::{Instant, sleep};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// It is drawn only on a terminal.
pub fn indexing_bar() -> ProgressBar {
    let style = ProgressStyle::with_template(
        "indexing {wide_bar} {human_pos}/{human_len} files, {eta} left",
    );
    ProgressBar::no_length().with_style(style.expect("the template is right"))
}

/// Runs until every dataset has been tried. Without a terminal it logs a line now and then.
pub async fn follow_indexing(coordinator: &Coordinator) {
    let bar = indexing_bar();
    let follow = async {
        let mut next_line = Instant::now() + LOG_INTERVAL;
        loop {
            sleep(Duration::from_millis(200)).await;
            let all =
                coordinator.status().datasets.into_iter().filter_map(|one| one.dataset?.files);
            let (done, files) =
                all.fold((0, 0), |sum, own| (sum.0 + own.indexed, sum.1 + own.count));
            if done == files {
                bar.finish_and_clear();
            } else if !bar.is_hidden() {
                bar.set_length(files);
                bar.set_position(done);
            } else if Instant::now() >= next_line {
                next_line += LOG_INTERVAL;
                tracing::info!("indexed {done} of {files} files");
            }
        }
    };
    tokio::select! {
        () = coordinator.settled() => bar.finish_and_clear(),
        () = follow => {}
    }
}
