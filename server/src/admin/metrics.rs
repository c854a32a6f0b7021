//! The server's figures in Prometheus's text format.

use std::{fmt::Write, time::Instant};

use shardfeed_proto::{SAMPLE_BUCKETS, VERSION};

use crate::{
    dataset::Condition,
    engine::{Engine, State},
    grpc::{Connections, connections::Refused},
    ids::DatasetId,
};

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample is its labels and its value. Names of datasets have nothing that needs escaping.
    fn metric(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (labels, value) in samples {
            self.sample(name, &labels, value);
        }
    }

    fn head(&mut self, name: &str, kind: &str, help: &str) {
        let _ = write!(self.0, "# HELP shardfeed_{name} {help}\n# TYPE shardfeed_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(self.0, "shardfeed_{name}{labels} {value}");
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.metric(name, help, [(String::new(), value)]);
    }
}

pub fn render(engine: &Engine, connections: &Connections) -> String {
    let mut page = Page::default();
    page.metric("build_info", "The version.", [(format!("version=\"{VERSION}\""), 1.0)]);
    page.one("connections", "Open connections.", connections.open() as f64);
    let refusals = Refused::ALL.map(|kind| {
        (format!("reason=\"{kind:?}\"").to_lowercase(), connections.refusals(kind) as f64)
    });
    page.metric("refusals_total", "Connections and calls that were refused.", refusals);
    page.one("buffer_limit_bytes", "The limit on finished batches.", engine.config.buffer as f64);
    let dropped = engine.config.output.dropped() as f64;
    page.one("log_dropped_lines_total", "Lines that the log had no room for.", dropped);
    engine.with(|state, now| datasets(&mut page, state, now));
    page.0
}

fn datasets(page: &mut Page, state: &State, now: Instant) {
    page.one(
        "buffer_bytes",
        "Finished batches that wait for trainers.",
        state.scheduler.stored() as f64,
    );
    page.one(
        "reload_failures_total",
        "Reloads that kept the old config or dataset.",
        state.failed_reloads as f64,
    );
    let label = |id: DatasetId| format!("dataset=\"{}\"", state.datasets[id.0].config.name);
    let ids = || state.served();
    let mut each = |name, help, value: &dyn Fn(DatasetId) -> Option<f64>| {
        page.metric(name, help, ids().filter_map(|id| Some((label(id), value(id)?))));
    };
    let of = |id: DatasetId| &state.datasets[id.0];
    let readers = |id| state.readers.values().filter(move |reader| reader.dataset == id);
    let workers = |id| state.workers.values().filter(move |worker| worker.dataset == id);
    let time = |id| readers(id).fold(of(id).trainers.time, |sum, reader| sum + reader.time(now));

    each("dataset_ready", "Whether it can be read.", &|id| {
        Some(matches!(of(id).condition, Condition::Ready(_)).into())
    });
    each("workers", "Workers that are alive and ready.", &|id| Some(workers(id).count() as f64));
    each("reads", "Open reads.", &|id| Some(readers(id).count() as f64));
    each("sent_samples_total", "Samples sent.", &|id| Some(of(id).samples.total()));
    each("sent_batches_total", "Batches sent.", &|id| Some(of(id).counts.sent as f64));
    each("shared_batches_total", "Batches sent that were made for another read.", &|id| {
        Some(of(id).counts.shared as f64)
    });
    each("queue_redelivered_batches_total", "Batches that went to another consumer.", &|id| {
        Some(of(id).counts.redelivered as f64)
    });
    each("queue_lost_batches_total", "Batches that no consumer has finished.", &|id| {
        Some(of(id).counts.lost as f64)
    });
    each("sent_bytes_total", "Bytes of batches sent.", &|id| Some(of(id).bytes.total()));
    each("trainer_seconds_total", "Time that trainers spent in a pass.", &|id| {
        Some(time(id).seconds)
    });
    each(
        "trainer_wait_seconds_total",
        "Time that trainers were blocked, waiting for a batch.",
        &|id| Some(time(id).waited),
    );
    each("worker_busy_seconds_total", "Time that workers spent on shards.", &|id| {
        Some(workers(id).fold(of(id).busy_seconds, |sum, worker| sum + worker.busy.total(now)))
    });
    each("decoded_bytes_total", "Bytes of blocks of files that were decoded.", &|id| {
        Some(of(id).files()?.cache.decoded() as f64)
    });
    each("epoch_bytes", "Bytes of the blocks of one epoch of files.", &|id| {
        Some(of(id).files()?.blocks.weight() as f64)
    });

    let deaths = ids().flat_map(|id| {
        of(id).deaths.counts.iter().map(move |((signal, cause), &count)| {
            (format!("{},signal=\"{signal}\",cause=\"{cause}\"", label(id)), count as f64)
        })
    });
    page.metric("deaths_total", "Deaths of workers, templates and keepers.", deaths);

    page.head("sample_seconds", "histogram", "The time that a sample takes to load.");
    for id in ids() {
        let (times, mut count) = (&of(id).times, 0);
        let bounds = SAMPLE_BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]);
        for (bound, own) in bounds.zip(times.counts) {
            count += own;
            page.sample(
                "sample_seconds_bucket",
                &format!("{},le=\"{bound}\"", label(id)),
                count as f64,
            );
        }
        page.sample("sample_seconds_sum", &label(id), times.seconds);
        page.sample("sample_seconds_count", &label(id), count as f64);
    }
}
