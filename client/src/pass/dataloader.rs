//! What a `DataLoader` needs of a pass. It keeps its own position, and paces its workers.

use std::sync::Arc;

use shardfeed_proto::{
    Pacing,
    channel::Keys,
    v1::{Bookmark, ReadRequest},
};

use super::{Owner, Pass};
use crate::{
    Error, Watch,
    endpoint::Endpoint,
    read_kind::ReadKind,
    transport::{Fetch, Transport},
};

#[doc(hidden)]
impl Pass {
    /// Starts the workers on it. With [`Pacing::Supplied`], it ends whenever it has handed over all that
    /// was supplied.
    pub fn of_dataloader(
        endpoint: Endpoint,
        request: ReadRequest,
        pacing: Pacing,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        let kind = match pacing {
            Pacing::Supplied => ReadKind::Supplied,
            Pacing::Free | Pacing::Ahead(_) => ReadKind::Turns(request.deal.unwrap_or_default()),
        };
        let mut pass = Self::new(endpoint, request, kind, Owner::DataLoader { failure: None });
        pass.start_fetch(pass.kind.all_steps(), pacing, watch)?;
        Ok(pass)
    }

    fn current_fetch(&mut self) -> Option<&mut Fetch> {
        self.fetching.as_mut()?.get_mut()
    }

    pub fn supply(&mut self, keys: Vec<Keys>) {
        let supplied = self.taken + self.missing.count();
        self.missing.insert(supplied..supplied + keys.len() as u64);
        let transport = self.endpoint.transport.clone();
        match (self.current_fetch(), &*transport) {
            (Some(Fetch::Local(fetch)), _) => fetch.responses.supply(keys),
            (Some(Fetch::Supplied(fetch)), Transport::Remote(remote)) => fetch.supply(remote, keys),
            _ => {}
        }
    }

    /// How many batches it should be supplied with now. A [`poll`](Self::poll) ends when there are some.
    pub fn appetite(&mut self) -> u64 {
        match self.current_fetch() {
            Some(Fetch::Local(fetch)) => fetch.responses.appetite(),
            Some(Fetch::Supplied(fetch)) => fetch.appetite(),
            Some(Fetch::Remote(_)) | None => 0,
        }
    }

    /// Has a pass over an iterable dataset end after so many more batches of each lane.
    pub fn wind_down(&mut self, batches: u64) {
        if let Some(Fetch::Local(fetch)) = self.current_fetch() {
            fetch.responses.wind_down(batches);
        }
    }

    /// Lets the lanes of a pass over an iterable dataset run so many batches ahead in all.
    pub fn run_ahead(&mut self, batches: u64) {
        if let Some(Fetch::Local(fetch)) = self.current_fetch() {
            fetch.responses.run_ahead(batches);
        }
    }

    /// The steps that have been supplied and not handed over.
    pub fn outstanding(&self) -> u64 {
        self.missing.count()
    }

    /// The steps that have been handed over, or left out whole.
    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn bookmark(&self) -> Option<&Arc<Bookmark>> {
        self.bookmark.as_ref()
    }
}
