//! The server's figures in Prometheus's text format.

use std::{fmt::Write, time::Instant};

use shardfeed_proto::VERSION;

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
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(self.0, "# HELP shardfeed_{name} {help}\n# TYPE shardfeed_{name} {kind}\n");
        for (labels, value) in samples {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            let _ = writeln!(self.0, "shardfeed_{name}{labels} {value}");
        }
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
    engine.with(|state, now| datasets(&mut page, engine, state, now));
    page.0
}

fn datasets(page: &mut Page, engine: &Engine, state: &State, now: Instant) {
    page.one(
        "buffer_bytes",
        "Finished batches that wait for trainers.",
        state.scheduler.stored() as f64,
    );
    let label = |id: DatasetId| format!("dataset=\"{}\"", engine.config.datasets[id.0].name);
    let ids = || (0..state.datasets.len()).map(DatasetId);
    let mut each = |name, help, value: &dyn Fn(DatasetId) -> Option<f64>| {
        page.metric(name, help, ids().filter_map(|id| Some((label(id), value(id)?))));
    };
    let of = |id: DatasetId| &state.datasets[id.0];
    let readers = |id| state.readers.values().filter(move |reader| reader.dataset == id);
    let workers = |id| state.workers.values().filter(move |worker| worker.dataset == id);
    let time = |id| readers(id).fold(of(id).trainers, |sum, reader| sum + reader.time(now));

    each("dataset_ready", "Whether it can be read.", &|id| {
        Some(matches!(of(id).condition, Condition::Ready(_)).into())
    });
    each("workers", "Workers that are alive and ready.", &|id| Some(workers(id).count() as f64));
    each("reads", "Open reads.", &|id| Some(readers(id).count() as f64));
    each("sent_samples_total", "Samples sent.", &|id| Some(of(id).samples.total()));
    each("sent_batches_total", "Batches sent.", &|id| Some(of(id).batches as f64));
    each("sent_bytes_total", "Bytes of batches sent.", &|id| Some(of(id).bytes.total()));
    each("trainer_seconds_total", "Time that trainers spent in a pass.", &|id| {
        Some(time(id).seconds)
    });
    each(
        "trainer_wait_seconds_total",
        "Time that trainers could take a batch and none was ready.",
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
}
