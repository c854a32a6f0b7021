//! Turns the responses to a read into the steps of a pass, whichever way they have come.

use std::sync::Arc;

use shardfeed_proto::v1::{ReadRequest, read_response::Kind};

use crate::{
    Error, Warning,
    assemble::{Assembler, Delivery},
    course::Course,
    memory::Recycler,
    missing::Missing,
    remote::room::Place,
};

/// The part of a pass that has not come yet.
#[derive(Clone)]
pub struct Wanted {
    /// For the course to complete.
    pub request: ReadRequest,
    pub course: Course,
    pub missing: Missing,
}

pub struct Arrival {
    /// `None` at the end of a pass whose length was not known.
    pub step: Option<(u64, Delivery)>,
    /// Its room among the batches that are fetched ahead.
    #[allow(dead_code, reason = "it is only held")]
    pub place: Option<Place>,
}

pub enum Intaken {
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
        (intake, wanted.course.ask(&wanted.request, &wanted.missing))
    }

    pub fn take(&mut self, response: Kind, wanted: &mut Wanted) -> Result<Intaken, Error> {
        let out_of_turn =
            || Error::Other("the server did not send the batches that were asked for".into());
        let whole = match response {
            Kind::Batch(header) => self.assembler.begin(header)?,
            Kind::Chunk(chunk) => self.assembler.add(&chunk)?,
            Kind::End(_) if wanted.missing.is_empty() => return Ok(Intaken::Done),
            Kind::End(_) if wanted.course.steps().is_some() => return Err(out_of_turn()),
            Kind::End(_) => {
                wanted.missing = Missing::all(0);
                return Ok(Intaken::Arrival(Arrival { step: None, place: None }));
            }
            Kind::Failure(failure) => return Err((*failure).into()),
            Kind::Skipped(skipped) => {
                self.assembler.skip(*skipped);
                None
            }
            Kind::Death(death) => {
                wanted.request.deaths_after = death.id;
                return Ok(Intaken::Warning(Warning::Death(death)));
            }
            Kind::Stall(stall) => return Ok(Intaken::Warning(Warning::Stall(stall))),
        };
        let Some((index, delivery)) = whole else { return Ok(Intaken::Nothing) };
        let in_turn = |step: &u64| wanted.request.unordered || wanted.missing.nth(0) == Some(*step);
        let step =
            self.asked.nth(index).filter(in_turn).filter(|&step| wanted.missing.remove(step));
        let step = step.ok_or_else(out_of_turn)?;
        if wanted.course.is_queue() {
            // The next item is not claimed until it is asked for.
            wanted.missing = Missing::all(0);
        }
        let allowance = &mut wanted.request.max_skipped;
        *allowance = allowance.saturating_sub(delivery.skipped.len() as u64);
        Ok(Intaken::Arrival(Arrival { step: Some((step, delivery)), place: None }))
    }
}
