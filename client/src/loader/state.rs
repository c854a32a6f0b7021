//! Saves, loads and sets where a loader is.

use std::collections::BTreeMap;

use super::{Facts, Loader};
use crate::{
    Error, Ranks, State,
    cursor::{EpochPosition, Point},
};

impl Loader {
    /// For a dataset of parts: how many times over all ranks together have read each. Out of order,
    /// this is as of the epoch's start.
    pub fn passes(&self, ranks: Ranks) -> Result<BTreeMap<String, f64>, Error> {
        let Point { epoch, position, .. } = self.cursor().current().clone();
        let position = match position {
            EpochPosition::Scattered => None,
            position => self.position(position, ranks)?,
        };
        match (&self.cursor().mix, &self.0.facts.mix) {
            (Some((mix, size)), Some(own)) => {
                mix.passes(own, (epoch, *size, position.unwrap_or(0)))
            }
            _ => Ok(BTreeMap::new()),
        }
    }

    /// Chooses the epoch of the next pass, and how many of its steps to skip.
    pub fn set_epoch(&self, epoch: u64, step: Option<u64>) {
        self.cursor().set_epoch(epoch, step);
    }

    /// The position after the batches handed over so far.
    pub fn state(&self, ranks: Ranks) -> Result<State, Error> {
        let Point { epoch, position, bookmark } = self.cursor().current().clone();
        let position = self.position(position, ranks)?;
        Ok(State { epoch, position, ..self.origin() }.with_bookmark(bookmark.as_deref()))
    }

    pub fn load_state(&self, state: &State) -> Result<(), Error> {
        let Facts { mix, epoch_size, .. } = &self.0.facts;
        let mut own = self.origin();
        if mix.is_some() && state.mix.is_some() {
            own.samples = epoch_size.or(state.samples.filter(|&size| size > 0)).or(own.samples);
        }
        state.check(&own)?;
        let bookmark = state.decode_bookmark()?;
        let at = (state.epoch, state.samples.unwrap_or(0), state.position.unwrap_or(0));
        let mix = state.mix.as_ref().zip(mix.as_ref()).map(|(saved, own)| saved.continued(own, at));
        let (mix, mut cursor) = (mix.transpose()?, self.cursor());
        cursor.warning = mix.as_ref().zip(self.0.facts.mix.as_ref()).and_then(|(mix, own)| {
            let is_changed = self.0.facts.is_plain && !mix.goes_on_as(own);
            is_changed.then(|| {
                "the state was saved with other parts or weights, and its epochs keep their size, so an epoch \
                 no longer has each sample once; pass weights or epoch_size if you intend that"
                    .into()
            })
        });
        cursor.mix = mix.zip(state.samples);
        cursor.load(state, bookmark);
        Ok(())
    }

    /// The state at the start of epoch 0.
    fn origin(&self) -> State {
        let (origin, mix) = (self.0.facts.origin.clone(), self.cursor().mix.clone());
        if let Some(mix) = mix { origin.with_mix(mix) } else { origin }
    }
}
