//! The contract between shardfeed's parts: the gRPC service, the channel to a pool's processes,
//! the layout of a batch, and failures. The `.proto` files are the reference.

mod agreement;
pub mod copy;
mod dtype;
mod failure;
pub mod layout;
pub mod mix;
mod status;
pub mod text;
pub mod token;

pub use dtype::DType;

#[allow(clippy::large_enum_variant, clippy::doc_overindented_list_items)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("shardfeed.v1");
    }
    pub mod worker {
        pub mod v1 {
            tonic::include_proto!("shardfeed.worker.v1");
        }
    }
}

pub use generated::{v1, worker::v1 as channel};

/// How far a read by a trainer in the coordinator's own process may run ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pacing {
    /// As far as memory allows.
    #[default]
    Free,
    /// So many batches in each lane of an iterable dataset, until the reader says otherwise.
    Ahead(u64),
    /// The reader supplies each batch's keys as it goes.
    Supplied,
}

/// The public `.proto` files, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// The version of this build. A coordinator and its workers must agree on it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The address that a server listens on, and clients try, when none is given.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7461";

/// The version of the shuffle that this build's clients ask for.
pub const ORDER_VERSION: u32 = 1;

/// The most samples in one batch.
pub const MAX_BATCH_SIZE: u64 = 1 << 22;

/// The most runs in one read.
pub const MAX_RUNS: usize = 1 << 10;

/// The upper bounds, in seconds, of the histogram of sample times.
pub const SAMPLE_BUCKETS: [f64; 12] =
    [1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// A header of the response to each `Read`. Release 0.1 has none, which tells a client behind a proxy
/// that the call has reached a server that ignores newer fields.
pub const VERSION_HEADER: &str = "shardfeed-version";

/// The byte with which protobuf starts the field `ReadResponse.chunk`. Both ends frame that message
/// by hand, to spare a copy.
pub const CHUNK_KEY: u8 = 2 << 3 | 2;
