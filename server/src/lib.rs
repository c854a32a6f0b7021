//! The coordinator: it works out the order, schedules shards, supervises the pools of workers, and
//! serves their batches over gRPC.

pub mod admin;
mod buffers;
mod config;
mod coordinator;
mod dataset;
mod engine;
mod files;
pub mod grpc;
mod ids;
mod iteration;
pub mod keeper;
mod lane;
mod meter;
mod plan;
mod pool;
mod positions;
mod queue;
mod reading;
pub mod scheduler;
mod sharing;
mod status;

pub use config::{Config, DatasetConfig, DatasetOptions, Inheritance, Sink, Start, Template};
pub use coordinator::{Coordinator, Refusal};
pub(crate) use dataset::Condition;
pub use lane::LaneStart;
pub use plan::Direct;
pub use reading::{Read, Reading, Stopping};
