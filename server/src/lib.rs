//! The coordinator: it works out the order, schedules shards, supervises the pools of workers, and
//! serves their batches over gRPC.

mod buffers;
mod config;
mod coordinator;
mod dataset;
mod engine;
pub mod grpc;
mod ids;
pub mod keeper;
mod meter;
mod order;
mod plan;
mod pool;
mod reading;
pub mod scheduler;
mod status;

pub use config::{Config, DatasetConfig, DatasetOptions, Sink, Start};
pub use coordinator::{Coordinator, Refusal};
pub use dataset::Condition;
pub use reading::{Reading, Stopping};
