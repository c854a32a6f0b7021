//! A dataset's options. Each is declared once, in the table of `dataset.rs`, `selection.rs` or
//! `files.rs`.
//!
//! An option's flag, variable, config key and part in the fingerprint follow from its entry. So does
//! its keyword of Python's `load`, which `tests/python.rs` writes.
//!
//! *Settings* are what a user has written in one place. *Options* are what results, with every
//! default filled in.

mod dataset;
mod declaration;
mod files;
mod fingerprint;
mod format;
mod image;
pub mod kinds;
mod selection;
mod split;
mod table;
pub mod units;

pub use dataset::{DatasetOptions, GeneralSettings, Start};
pub use declaration::{Declaration, Fingerprint, Formats};
pub use files::{
    BadFiles, Decimal, FileOptions, FileSettings, Pack, Quote, Rows, TooLong, is_within,
};
pub use format::Format;
pub use image::{Crop, Image, Sides};
pub use selection::{SelectionOptions, SelectionSettings};
pub use split::{Slice, Split};
