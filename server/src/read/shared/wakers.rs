//! A stream remembers one waker. This one wakes everybody who has waited.

use std::{
    sync::{Arc, Mutex},
    task::{Wake, Waker},
};

#[derive(Default)]
pub struct WakerSet(Mutex<Vec<Waker>>);

impl WakerSet {
    pub fn join(self: &Arc<Self>, waker: &Waker) -> Waker {
        let mut waiting = self.0.lock().unwrap();
        if !waiting.iter().any(|known| known.will_wake(waker)) {
            waiting.push(waker.clone());
        }
        self.clone().into()
    }

    /// For one that did not have to wait. No wake need ever come to take it off the list.
    pub fn leave(&self, waker: &Waker) {
        self.0.lock().unwrap().retain(|known| !known.will_wake(waker));
    }
}

impl Wake for WakerSet {
    fn wake(self: Arc<Self>) {
        let waiting = std::mem::take(&mut *self.0.lock().unwrap());
        waiting.into_iter().for_each(Waker::wake);
    }
}
