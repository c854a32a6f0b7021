//! Reads batches from a shardfeed server, in a repeatable order and through restarts.
//!
//! ```no_run
//! use shardfeed_client::{Connection, Loader, Options, Ranks, quiet};
//!
//! let options = Options { batch_size: Some(256), shuffle: true, ..Options::default() };
//! let loader = Loader::connect(Connection::to("127.0.0.1:7461"), "train", options, &mut quiet)?;
//! for batch in loader.pass(Ranks::ALONE, &mut quiet)? {
//!     println!("{} samples", batch?.samples());
//! }
//! # Ok::<(), shardfeed_client::Error>(())
//! ```
//!
//! Every call blocks. The network runs on a thread of the loader's own.

mod assemble;
mod background;
mod batch;
mod cursor;
mod dial;
mod endpoint;
mod error;
mod intake;
mod journal;
mod loader;
#[doc(hidden)]
pub mod local;
mod low_water;
mod memory;
mod missing;
mod mix;
mod pace;
mod pass;
mod prefetch;
mod ranks;
mod read_kind;
mod remote;
mod state;
mod tls;
mod token;
mod transport;
mod watch;

pub use batch::Batch;
pub use dial::Connection;
pub use error::Error;
pub use loader::{Loader, Options};
pub use memory::Payload;
pub use mix::{Mix, Mixing, Weights};
pub use pass::{Offer, Pass, Receipt};
pub use ranks::{Ranks, Tail};
pub use remote::{ClientOptions, Remote, ReplicaStatus};
pub use state::{Batching, State};
pub use tls::Tls;
pub use token::Token;
pub use watch::{Warning, Watch, quiet};
