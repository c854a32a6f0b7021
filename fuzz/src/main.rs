//! The fuzz targets, of which `FUZZ_TARGET` picks one: `braces`, or a format. `fuzz/run` runs them.
#![no_main]

use std::{env, num::NonZero, sync::LazyLock};

use libfuzzer_sys::fuzz_target;
use shardfeed_files::{Format, Options, Rows, fuzz};
use shardfeed_proto::{DType, layout};

static FORMAT: LazyLock<Option<Format>> = LazyLock::new(|| {
    let target = env::var("FUZZ_TARGET").expect("FUZZ_TARGET is not set");
    let format = Format::ALL.iter().copied().find(|format| format.to_string() == target);
    assert!(format.is_some() || target == "braces", "there is no target {target:?}");
    format
});

fuzz_target!(|data: &[u8]| match (*FORMAT, data.split_first()) {
    (Some(format), Some((&choices, file))) => read(format, choices, file),
    _ => drop(fuzz::expand_braces(&String::from_utf8_lossy(data))),
});

/// Any error will do. A batch that comes of it must be one that a client accepts.
fn read(format: Format, choices: u8, file: &[u8]) {
    let chosen = |bit: u8| choices >> bit & 1 == 1;
    let options = Options {
        dtype: Some(DType::INT64),
        seq_len: NonZero::new(3),
        select: chosen(0).then(|| if chosen(1) { "-1" } else { "a" }.into()),
        rows: if chosen(2) { Rows::Last } else { Rows::All },
        cast: chosen(3).then_some(if chosen(4) { DType::FLOAT32 } else { DType::UINT8 }),
        columns: chosen(5).then(|| "a".into()).into_iter().collect(),
        shuffle_window: if chosen(6) { 1 } else { 16 << 20 },
        ..Options::default()
    };
    for (layout, payload) in fuzz::read_bytes(format, file, &options).unwrap_or_default() {
        layout::decode(&payload, layout.tree_offset() as u64).expect("the batch is malformed");
    }
}
