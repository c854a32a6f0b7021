//! Reads tensor files, token files, tables and tar shards as datasets.
//!
//! An [`Index`] lists a source's files and cuts them into blocks of rows. A block is decoded by
//! itself into one flat run of bytes, which any process can gather rows from. A [`Reader`] does both,
//! or reads rows straight from the files where that is possible.
//!
//! Which rows a block has, and what it weighs, decide the shuffle. They are a stored format, and
//! follow from what the files say, never from how a library holds them in memory.

mod activity;
mod block;
mod cache;
mod column;
mod error;
mod format;
mod gather;
mod images;
mod index;
mod limits;
mod listing;
mod mappings;
mod number;
mod options;
mod outline;
mod panics;
mod pattern;
mod reader;
mod schema;
mod store;
mod stream;
mod tables;
mod tar;
mod tensors;
mod text;
mod tokens;

pub use activity::Heartbeat;
pub use block::{Decoded, Row};
pub use cache::CacheOptions;
pub use error::Error;
pub use gather::{Form, Gathered};
pub use index::{BadFile, Block, FileSource, Index, Progress, Share, Stage, Supervision};
pub use options::{BadFiles, Decimal, Dimensions, Format, Options, Quote, Rows, check_options};
pub use panics::catching_bugs;
pub use reader::{Misread, Picked, Picker, Reader};
pub use schema::Summary;
pub use store::hub::is_name as is_model_name;
pub use tokens::{Callable, Counts, Encoded, Samples};

/// Entry points for the fuzz targets.
#[doc(hidden)]
pub mod fuzz {
    pub use crate::{
        listing::read_card, pattern::expand_braces, reader::read_bytes,
        tensors::token_headers::read_token_index,
    };
}
