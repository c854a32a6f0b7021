//! The built-in dataset of `shardfeed demo`: pictures of noise, each with its index.

use std::{thread, time::Duration};

use shardfeed_proto::{
    DType,
    channel::Description,
    layout::Planner,
    mix::mix,
    v1::{Sequence, node::Kind},
};
use shardfeed_sys::slot::Activity;

use crate::{Fault, Loaded, Output, Progress, Source, Task};

const LENGTH: u64 = 10_000;
const PICTURE: [u64; 3] = [3, 32, 32];

/// Stands for the time it takes to read and decode a real picture.
const LOAD_TIME: Duration = Duration::from_micros(200);

pub struct Demo;

impl Source for Demo {
    fn describe(&mut self, _: bool) -> Description {
        Description { length: Some(LENGTH), ..Description::default() }
    }

    fn set_epoch(&mut self, _: u64, _: u64) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    /// A batch is `[pictures, indices]`, collated or not.
    fn load(
        &mut self,
        task: &Task,
        _: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        let count = task.samples.len() as u64;
        let mut planner = Planner::default();
        let (pictures, pixels) = planner.tensor(DType::UINT8, [&[count], &PICTURE[..]].concat());
        let (indices, numbers) = planner.tensor(DType::INT64, vec![count]);
        let root = Kind::List(Sequence { items: vec![pictures, indices] }).into();
        let payload = output.add(&planner.finish(&root), task.samples.len())?;

        let size = PICTURE.iter().product::<u64>() as usize;
        for (offset, &sample) in task.samples.iter().enumerate() {
            progress.about_to(Activity::Sample(offset as u32));
            thread::sleep(LOAD_TIME);
            let picture = &mut payload[pixels.range()][offset * size..][..size];
            for (word, n) in picture.chunks_exact_mut(8).zip(0..) {
                word.copy_from_slice(&mix(task.seed ^ sample, n).to_le_bytes());
            }
            payload[numbers.range()][offset * 8..][..8].copy_from_slice(&sample.to_le_bytes());
        }
        Ok(Loaded::Batch)
    }
}
