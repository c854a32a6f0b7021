//! A tokeniser that is the user's own code. It is only ever called in forks, or to restore lost tokens.

use nix::unistd::ForkResult;
use shardfeed_proto::v1::Node;

/// Rows of one block.
pub struct Samples {
    /// A list of them.
    pub root: Node,
    /// What its spans refer to.
    pub payload: Vec<u8>,
    /// For the code's random draws.
    pub seed: u64,
}

/// What it has made of one sample.
pub enum Encoded {
    /// Both are little-endian int64.
    Tokens {
        ids: Vec<u8>,
        labels: Option<Vec<u8>>,
    },
    Dropped,
    Failed(String),
}

/// Its errors are for the user.
pub trait Callable: Send + Sync {
    /// Calls `fork`, with whatever has to be done before and after.
    fn around_fork(
        &self,
        fork: &mut dyn FnMut() -> nix::Result<ForkResult>,
    ) -> nix::Result<ForkResult>;

    /// `about_to` is told each sample's offset.
    fn encode(&self, samples: Samples, about_to: &dyn Fn(usize)) -> Result<Vec<Encoded>, String>;

    /// From now on, it notes the files that the code reads.
    fn watch(&self) -> Result<(), String>;

    /// A digest of the code, of what that holds, and of the files that it has read.
    fn identify(&self) -> Result<String, String>;
}
