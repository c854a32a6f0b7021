//! Turns the responses to a read into the steps of a pass, whichever way they have come.

use std::sync::Arc;

use shardfeed_proto::v1::{self, Bookmark, ReadRequest, read_response::Kind};

use crate::{
    Error, Warning,
    assemble::{Assembler, Delivery},
    memory::{Lent, Recycler},
    missing::Missing,
    read_kind::ReadKind,
    remote::{Claim, room::Reservation},
};

/// The part of a pass that has not come yet.
#[derive(Clone)]
pub struct Wanted {
    /// For `kind` to complete.
    pub request: ReadRequest,
    pub kind: ReadKind,
    pub missing: Missing,
    /// Of a queue: the earlier batches that are to be confirmed.
    pub finished: Vec<Arc<Claim>>,
}

pub struct Arrival {
    /// `None` at the end of a pass whose length was not known.
    pub step: Option<(u64, Delivery)>,
    /// Where an iterable dataset's lanes are, if the server has told.
    pub bookmark: Option<Arc<Bookmark>>,
    /// Its room among the batches that are fetched ahead.
    #[allow(dead_code, reason = "it is only held")]
    pub reservation: Option<Reservation>,
    /// For a queue's batch.
    pub claim: Option<Arc<Claim>>,
}

pub enum Response {
    Message(Kind),
    /// From a coordinator in this process: a whole batch, in its worker's buffer.
    Lent(v1::Batch, Box<dyn Lent>),
}

pub enum Received {
    Nothing,
    Warning(Warning),
    Arrival(Arrival),
    /// The read is over, and has nothing more to tell.
    Done,
}

/// One attempt at what is wanted.
pub struct Intake {
    asked: Missing,
    assembler: Assembler,
}

impl Intake {
    pub fn start(wanted: &Wanted, recycler: Arc<Recycler>) -> (Self, ReadRequest) {
        let intake = Self { asked: wanted.missing.clone(), assembler: Assembler::new(recycler) };
        (intake, wanted.kind.ask(&wanted.request, &wanted.missing))
    }

    pub fn bytes_to_come(&self) -> usize {
        self.assembler.to_come()
    }

    pub fn take(&mut self, response: Response, wanted: &mut Wanted) -> Result<Received, Error> {
        let out_of_turn =
            || Error::Other("the server did not send the batches that were asked for".into());
        let whole = match response {
            Response::Lent(header, bytes) => self.assembler.borrow(header, bytes)?,
            Response::Message(Kind::Batch(header)) => self.assembler.begin(header)?,
            Response::Message(Kind::Chunk(chunk)) => self.assembler.add(&chunk)?,
            Response::Message(Kind::End(_)) if wanted.missing.is_empty() => {
                return Ok(Received::Done);
            }
            Response::Message(Kind::End(_)) if wanted.kind.steps().is_some() => {
                return Err(out_of_turn());
            }
            Response::Message(Kind::End(end)) => {
                wanted.missing = Missing::all(0);
                let bookmark = wanted.note_lanes(end.bookmark);
                return Ok(Received::Arrival(Arrival {
                    step: None,
                    bookmark,
                    reservation: None,
                    claim: None,
                }));
            }
            Response::Message(Kind::Failure(failure)) => return Err((*failure).into()),
            Response::Message(Kind::Skipped(skipped)) => {
                self.assembler.skip(*skipped);
                None
            }
            Response::Message(Kind::Death(death)) => {
                return Ok(Received::Warning(Warning::Death(death)));
            }
            Response::Message(Kind::Stall(stall)) => {
                return Ok(Received::Warning(Warning::Stall(stall)));
            }
            Response::Message(Kind::Warning(text)) => {
                return Ok(Received::Warning(Warning::Dataset(text)));
            }
        };
        let Some((index, mut delivery)) = whole else { return Ok(Received::Nothing) };
        let in_turn = |step: &u64| wanted.request.unordered || wanted.missing.nth(0) == Some(*step);
        let step =
            self.asked.nth(index).filter(in_turn).filter(|&step| wanted.missing.remove(step));
        let step = step.ok_or_else(out_of_turn)?;
        if wanted.kind.is_queue() {
            // The next item is not claimed until it is asked for.
            wanted.missing = Missing::all(0);
        }
        let bookmark = wanted.note_lanes(delivery.moved.take().map(|moved| *moved));
        Ok(Received::Arrival(Arrival {
            step: Some((step, delivery)),
            bookmark,
            reservation: None,
            claim: None,
        }))
    }
}

impl Wanted {
    /// What a server of release 0.1 would refuse or, worse, ignore. Each has a name for users.
    pub fn features(&self) -> impl Iterator<Item = (v1::Feature, &'static str)> {
        let all = [
            matches!(self.kind, ReadKind::Indices(..))
                .then_some((v1::Feature::Indices, "RemoteDataset")),
            self.request.mix.as_ref().map(|_| (v1::Feature::Mix, "weights and epoch_size")),
            self.request.locate.then_some((v1::Feature::Locate, "locate")),
            matches!(&self.kind, ReadKind::Queue(queue, _) if queue.ack)
                .then_some((v1::Feature::Claims, "ack")),
        ];
        all.into_iter().flatten()
    }

    /// Brings the request's bookmark up to date, and returns it.
    fn note_lanes(&mut self, moved: Option<Bookmark>) -> Option<Arc<Bookmark>> {
        let (all, moved) = (self.request.bookmark.as_mut()?, moved?);
        all.turn = moved.turn;
        for position in moved.lanes {
            match all.lanes.binary_search_by_key(&position.lane, |known| known.lane) {
                Ok(index) => all.lanes[index] = position,
                Err(index) => all.lanes.insert(index, position),
            }
        }
        Some(Arc::new(all.clone()))
    }
}
