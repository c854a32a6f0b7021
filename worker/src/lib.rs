//! What runs in a pool: the keeper, the template that it starts, and the workers that the template
//! forks.
//!
//! These processes fork, or were forked beside other threads, so nothing here uses an async
//! runtime or a logger. They wait with `poll` and write to stderr, which their owner forwards.

mod buffers;
mod building;
mod demo;
pub mod embedded;
mod files;
mod filtering;
mod inherited;
pub mod keeper;
mod lane;
mod location;
mod parts;
mod sampler;
mod selected;
mod shared_blocks;
mod signals;
mod source;
mod task;
pub mod template;
mod times;
mod work;

pub use buffers::Output;
pub use files::{Files, Native};
pub use location::Location;
pub use parts::{Contents, Drawn, PartPlan};
pub use sampler::Interpreter;
pub use selected::Choice;
pub use source::{Entered, Factory, Fault, Loaded, PartsOf, Progress, Snapshot, Source};
pub use task::Task;
