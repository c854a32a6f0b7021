//! The batches of a queue that the trainer is at work on. Each one's call stays open, so that its server
//! notices if the trainer dies, until a later call confirms it.

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use super::responses::Responses;
use crate::background::ProcessLocal;

/// To drop one that has not been confirmed is to give its batch up.
pub struct Claim {
    pub number: u64,
    _call: ProcessLocal<Mutex<Responses>>,
}

impl Claim {
    pub(super) fn new(number: u64, call: Responses) -> Arc<Self> {
        Arc::new(Self { number, _call: ProcessLocal::new(call.into()) })
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "claim {}", self.number)
    }
}

/// Stands for one pass, while that lives.
#[derive(Debug, Default)]
pub struct Holder(Arc<()>);

/// Those that have been handed over.
#[derive(Debug, Default)]
pub struct Claims(Vec<(Weak<()>, Arc<Claim>)>);

impl Claims {
    pub fn hold(&mut self, holder: &Holder, claim: Arc<Claim>) {
        self.0.push((Arc::downgrade(&holder.0), claim));
    }

    /// Those of this pass. Another thread may still be at work on those of other passes.
    pub fn take_own(&mut self, holder: &Holder) -> Vec<Arc<Claim>> {
        self.take_if(|own| own.as_ptr() == Arc::as_ptr(&holder.0))
    }

    /// Those of passes that were dropped before they asked for another batch.
    pub fn take_left(&mut self) -> Vec<Arc<Claim>> {
        self.take_if(|own| own.strong_count() == 0)
    }

    fn take_if(&mut self, is_meant: impl Fn(&Weak<()>) -> bool) -> Vec<Arc<Claim>> {
        self.0.extract_if(.., |(own, _)| is_meant(own)).map(|(_, claim)| claim).collect()
    }

    pub fn take_all(&mut self) -> Vec<Arc<Claim>> {
        self.0.drain(..).map(|(_, claim)| claim).collect()
    }
}
