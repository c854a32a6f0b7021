//! An order of events that seeds seldom reach, played by hand.

use std::time::Instant;

use shardfeed_proto::v1::{SampleError, failure::Kind};
use shardfeed_server::scheduler::{
    Next, Outcome, Parcel, Scheduler, StreamId, StreamSpec, WorkerId,
};

fn made() -> Outcome<()> {
    Outcome {
        switch: Default::default(),
        parcels: vec![Parcel { batches: 1, content: 1, bytes: 1, payload: () }],
        failure: None,
    }
}

fn raised(sample: u64) -> Outcome<()> {
    let error = Kind::SampleError(SampleError { sample: Some(sample), ..SampleError::default() });
    Outcome {
        parcels: Vec::new(),
        failure: Some((error.into(), Some(sample))),
        switch: Default::default(),
    }
}

#[test]
fn out_of_order_one_skip_too_many_waits_for_the_earlier_batches() {
    let (mut scheduler, stream, now) = (Scheduler::new(1000), StreamId(0), Instant::now());
    let pool = scheduler.add_pool(3, 0);
    let spec = StreamSpec {
        batches: 3,
        batch_size: 1,
        in_order: false,
        max_skipped: 1,
        ..StreamSpec::default()
    };
    scheduler.open(stream, pool, spec, now);
    // Worker `n` has batch `n` throughout.
    (0..3).for_each(|worker| scheduler.offer(WorkerId(worker), pool, now));
    assert!(matches!(scheduler.next(stream, now), Next::Wait));
    for batch in [2, 0] {
        scheduler.finished(WorkerId(batch), raised(batch), now);
        scheduler.offer(WorkerId(batch), pool, now);
    }

    scheduler.finished(WorkerId(0), made(), now);
    assert!(matches!(scheduler.next(stream, now), Next::Batch { number: 0, .. }));
    assert_eq!(scheduler.take_skipped(stream, 0).len(), 1);
    scheduler.advance(stream, now);

    scheduler.finished(WorkerId(2), made(), now);
    assert!(matches!(scheduler.next(stream, now), Next::Wait));
    scheduler.finished(WorkerId(1), made(), now);
    assert!(matches!(scheduler.next(stream, now), Next::Batch { number: 1, .. }));
    scheduler.advance(stream, now);
    assert!(matches!(scheduler.next(stream, now), Next::Failed(why) if why.sample() == Some(2)));
}
