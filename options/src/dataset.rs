//! The options of every dataset.

use std::{num::NonZero, thread};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::{
    Fingerprint, SelectionOptions,
    kinds::{Callable, Choice, Count, Keywords, Text, Whole},
    table::table,
    units::{Size, Timeout},
};

/// `Fork` builds the dataset once and forks the workers from it, and `Spawn` builds it in each
/// worker. `Auto` is `Fork`, unless the dataset would not survive that.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    #[default]
    Auto,
    Fork,
    Spawn,
}

table! {
    heading: "Dataset options (for every dataset)",
    /// What a user has written of the options that every dataset takes.
    settings: GeneralSettings,
    options: DatasetOptions {
        /// For a source made of files: where they are and how to read them. Only the template
        /// interprets it.
        files: Option<String>,
        /// For any other source: how to read the files of its parts, if it turns out to have any.
        part_defaults: String,
        selection: SelectionOptions,
    },

    /// The number of worker processes
    workers: Count<NonZero<usize>> => allowed_cpus(),
        if_unset: "the CPUs allowed to this process",
        fingerprint: Fingerprint::Never,
        python_help: "The number of worker processes. By default, the CPUs allowed to this process.";

    /// How many more times a sample is tried after its worker died
    retries: Whole<u32> = "2",
        fingerprint: Fingerprint::Never;

    /// Replace a worker that spends this long on one sample, or "none"
    sample_timeout: Timeout = "2m",
        fingerprint: Fingerprint::Never,
        python_help: "Seconds, or a time such as \"30s\", after which a stuck worker is replaced. \
            None turns that off.";

    /// Replace a worker whose private memory is above this
    worker_memory: Size,
        fingerprint: Fingerprint::Never,
        python_help: "Bytes, or a size such as \"2GiB\", above which a worker is replaced.";

    /// Build the dataset once and fork, or build it in each worker
    start: Choice<Start> = "auto",
        fingerprint: Fingerprint::Never,
        python_help: "\"fork\" builds the dataset once and forks the workers. With \"spawn\", each \
            worker builds or unpickles its own. \"auto\" forks, unless building starts threads or \
            CUDA.";

    /// Your label for the data; a saved state fits only the same label
    version: Text,
        value_name: "LABEL",
        variable: "SHARDFEED_DATA_VERSION",
        python_help: "Your label for the data. A saved state fits only the same label.";

    /// Keywords for a source that is a callable, as a JSON object
    args: Keywords => Default::default(),
        python_help: "Keywords for a callable source.";

    /// A Python callable that makes a batch of a list of samples, named like a source
    collate: Callable,
        fingerprint: Fingerprint::As(callable_name),
        python_type: "str | Callable[[list[Any]], Any]",
        python_help: "Makes a batch of a list of samples. By default, as torch does it.";

    /// A Python callable to apply to each sample, named like a source
    transform: Callable,
        fingerprint: Fingerprint::As(callable_name),
        python_help: "A function to apply to each sample.";

    /// Processes among which an iterable dataset is split
    lanes: Count<NonZero<u32>>,
        if_unset: "8 if the dataset uses get_worker_info, else 1",
        // The fingerprint takes the lanes that the dataset turns out to have.
        fingerprint: Fingerprint::Never,
        python_help: "Processes among which an iterable dataset is split. By default 8 if the \
            dataset uses `get_worker_info`, else 1.";
}

fn allowed_cpus() -> NonZero<usize> {
    thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN)
}

/// Where a callable's file lies differs between machines, so only its name counts.
fn callable_name(source: &str) -> Option<&str> {
    source.rsplit(':').next()
}
