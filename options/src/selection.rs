//! The options that choose among the samples of a map-style dataset.

use crate::{
    Fingerprint, Split,
    kinds::{Callable, Text, Whole},
    table::table,
};

// The fingerprint takes the samples that they turn out to leave.
table! {
    heading: "Choosing samples",
    /// What a user has written of which samples are read.
    settings: SelectionSettings,
    options: SelectionOptions {},

    /// A split of a folder, a slice, or both, such as train, [:90%] or train[1000:]
    split: Text,
        if_unset: "everything",
        value_name: "SPLIT",
        fingerprint: Fingerprint::Never,
        python_help: "A split of a folder, a slice, or both, such as \"train\", \"[:90%]\" or \
            \"train[1000:]\".";

    /// Makes the slice a random one, spread evenly over the data
    split_seed: Whole<u64>,
        fingerprint: Fingerprint::Never;

    /// A Python callable that says whether to keep a sample, named like a source
    filter: Callable,
        fingerprint: Fingerprint::Never,
        python_help: "Says whether to keep a sample. It runs once for each, at the start.";
}

impl SelectionOptions {
    pub fn split(&self) -> Result<Split, String> {
        let split = self.split.as_deref().map_or(Ok(Split::default()), str::parse)?;
        match (split.slice, self.split_seed) {
            (None, Some(_)) => Err("split_seed needs a slice, such as split=\"[:90%]\"".into()),
            _ => Ok(split),
        }
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}
