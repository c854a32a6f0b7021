//! Orders of events that seeds seldom reach, played by hand.

use std::{
    iter,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{SampleError, failure::Kind};
use shardfeed_server::scheduler::{
    Action, Extent, Next, Outcome, Parcel, PoolId, Scheduler, StreamId, StreamSpec, WorkerId,
};

fn nothing() -> Outcome<()> {
    Outcome { parcels: Vec::new(), failure: None, switch: Duration::ZERO }
}

fn made(bytes: u64) -> Outcome<()> {
    let parcel = Parcel { batches: 1, content: bytes, bytes, payload: () };
    Outcome { parcels: vec![parcel], ..nothing() }
}

fn raised(sample: u64) -> Outcome<()> {
    let error = Kind::SampleError(SampleError { sample: Some(sample), ..SampleError::default() });
    Outcome { failure: Some((error.into(), Some(sample))), ..nothing() }
}

fn spec(batches: u64) -> StreamSpec {
    StreamSpec { batches, batch_size: 1, in_order: true, ..StreamSpec::default() }
}

/// The streams that have been given a shard since the last call.
fn started(scheduler: &mut Scheduler<()>) -> Vec<StreamId> {
    let stream = |action| match action {
        Action::Run(_, shard) => Some(shard.stream),
        Action::Wake(_) => None,
    };
    iter::from_fn(|| scheduler.action()).filter_map(stream).collect()
}

#[test]
fn out_of_order_one_skip_too_many_waits_for_the_earlier_batches() {
    let (mut scheduler, stream, now) = (Scheduler::new(1000), StreamId(0), Instant::now());
    let pool = scheduler.add_pool(3, 0);
    let spec = StreamSpec { in_order: false, max_skipped: 1, ..spec(3) };
    scheduler.open(stream, pool, spec, now);
    // Worker `n` has batch `n` throughout.
    (0..3).for_each(|worker| scheduler.offer(WorkerId(worker), pool, now));
    assert!(matches!(scheduler.next(stream, now), Next::Wait));
    for batch in [2, 0] {
        scheduler.finished(WorkerId(batch), raised(batch), now);
        scheduler.offer(WorkerId(batch), pool, now);
    }

    scheduler.finished(WorkerId(0), made(1), now);
    assert!(matches!(scheduler.next(stream, now), Next::Batch { number: 0, .. }));
    assert_eq!(scheduler.take_skipped(stream, 0).len(), 1);
    scheduler.advance(stream, now);

    scheduler.finished(WorkerId(2), made(1), now);
    assert!(matches!(scheduler.next(stream, now), Next::Wait));
    scheduler.finished(WorkerId(1), made(1), now);
    assert!(matches!(scheduler.next(stream, now), Next::Batch { number: 1, .. }));
    scheduler.advance(stream, now);
    assert!(matches!(scheduler.next(stream, now), Next::Failed(why) if why.sample() == Some(2)));
}

#[test]
fn a_failure_past_the_end_is_forgotten() {
    let (mut scheduler, stream, now) = (Scheduler::new(1000), StreamId(0), Instant::now());
    let pool = scheduler.add_pool(2, 0);
    scheduler.open(stream, pool, spec(10), now);
    scheduler.offer(WorkerId(0), pool, now);
    scheduler.offer(WorkerId(1), pool, now);
    scheduler.finished(WorkerId(1), raised(1), now);
    scheduler.truncate(stream, 0);
    scheduler.finished(WorkerId(0), nothing(), now);
    assert!(matches!(scheduler.next(stream, now), Next::End));
}

#[test]
fn an_open_ended_stream_that_has_run_dry_waits_for_more() {
    let (mut scheduler, stream, now) = (Scheduler::new(1000), StreamId(0), Instant::now());
    let pool = scheduler.add_pool(1, 0);
    scheduler.open(stream, pool, StreamSpec { extent: Extent::Open, ..spec(0) }, now);
    scheduler.offer(WorkerId(0), pool, now);
    assert!(matches!(scheduler.next(stream, now), Next::Wait));
    scheduler.extend(stream, 1, now);
    assert_eq!(started(&mut scheduler), [stream]);
}

#[test]
fn a_stream_that_found_no_room_goes_on_when_there_is_some() {
    let (mut scheduler, now) = (Scheduler::new(1000), Instant::now());
    let (large, small) = (StreamId(0), StreamId(1));
    for stream in [large, small] {
        let pool = scheduler.add_pool(1, 0);
        scheduler.open(stream, pool, spec(2), now);
        scheduler.offer(WorkerId(stream.0), pool, now);
    }
    assert_eq!(started(&mut scheduler), [large, small]);
    scheduler.finished(WorkerId(0), made(850), now);
    assert!(matches!(scheduler.next(large, now), Next::Batch { .. }));
    scheduler.finished(WorkerId(1), made(100), now);
    scheduler.offer(WorkerId(1), PoolId(1), now);
    assert_eq!(started(&mut scheduler), []);

    scheduler.advance(large, now);
    assert_eq!(started(&mut scheduler), [small]);
}
