//! `Service`: an embedded coordinator as Python sees it.

use std::{ffi::OsString, sync::Arc, time::Duration};

use pyo3::{exceptions::PyValueError, prelude::*};
use shardfeed_cli::{Host, settings::DatasetSettings};
use shardfeed_client::local::Service as _;
use shardfeed_proto::v1::{DatasetState, DescribeRequest, Worker};
use shardfeed_server::{DatasetConfig, Template};

use crate::{
    embedded::{Embedded, Heritage},
    errors::blocking,
    local::Local,
};

/// The index, pid and host of each.
pub type Workers = Vec<(u32, u32, String)>;

pub fn workers(described: Vec<Worker>) -> Workers {
    described.into_iter().map(|worker| (worker.index, worker.pid, worker.host)).collect()
}

#[pyclass(frozen, module = "shardfeed._native")]
pub struct Service(pub Arc<Local>);

type Fraction = (u64, u64);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments {
    name: String,
    /// The dataset's options, as JSON.
    settings: String,
    /// A source and the command that builds it. With a heritage, a fork of this process comes first.
    source: String,
    command: Vec<OsString>,
    heritage: Option<Heritage>,
    pinned: bool,
    last_batch_seconds: f64,
    relaunch: Vec<OsString>,
}

#[pymethods]
impl Service {
    /// Nothing is started until it is used.
    #[new]
    fn new(arguments: Arguments) -> PyResult<Self> {
        let Arguments { name, settings, source, command, heritage, pinned, relaunch, .. } =
            arguments;
        let last_batch_time = Duration::from_secs_f64(arguments.last_batch_seconds);
        let invalid = |error: String| PyValueError::new_err(error);
        let options = DatasetSettings::from_json(&settings).and_then(DatasetSettings::into_options);
        let options = options.map_err(|error| invalid(format!("{error:#}")))?;
        let dataset = DatasetConfig {
            name,
            source,
            template: Template::Command(command),
            options,
            pinned,
            required: false,
            last_batch_time,
        };
        let keeper = Host::of(relaunch).keeper();
        Ok(Self(Arc::new(Local::new(Embedded::new(dataset, heritage, keeper)))))
    }

    /// The stage that building is at, unless it is over; the bytes and the files that are done of all;
    /// and what holds it up.
    fn indexing(
        &self,
        py: Python<'_>,
    ) -> PyResult<(Option<&str>, Fraction, Fraction, Vec<String>)> {
        let answer = blocking(py, |_| self.0.describe(&DescribeRequest::default()))?;
        let dataset = answer.dataset.unwrap_or_default();
        let (building, files) =
            (dataset.state() == DatasetState::Starting, dataset.files.unwrap_or_default());
        let warnings = if building { files.warnings } else { Vec::new() };
        Ok((
            building.then_some(if files.tokenizing { "tokenising" } else { "indexing" }),
            (files.indexed_bytes, files.stored_bytes),
            (files.indexed, files.count),
            warnings,
        ))
    }

    fn pool(&self, py: Python<'_>) -> Option<(usize, bool)> {
        py.detach(|| self.0.embedded.pool())
    }

    /// Ends its processes. With `wait`, returns when they are gone.
    fn close(&self, py: Python<'_>, wait: bool) {
        py.detach(|| self.0.embedded.stop(wait));
    }
}
