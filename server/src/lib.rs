//! The coordinator: it opens reads, schedules their shards, supervises the pools of workers, and
//! serves their batches over gRPC.

pub mod admin;
mod blocks;
mod buffers;
mod client;
mod config;
mod coordinator;
mod dataset;
mod engine;
pub mod grpc;
mod ids;
pub mod keeper;
mod meter;
mod plan;
mod pool;
mod profile;
mod read;
mod refusal;
mod reload;
pub mod scheduler;
pub mod status;

pub use buffers::Data;
pub use config::{
    Config, DatasetConfig, DatasetOptions, HostRequest, Inheritance, Pickled, Start, Template,
};
pub use coordinator::Coordinator;
pub use read::{Read, Response};
pub use refusal::Refusal;
