//! The fuzz targets, of which `FUZZ_TARGET` picks one. `fuzz/run` names and runs them.
#![no_main]

mod images;

use std::{env, num::NonZero, sync::LazyLock};

use libfuzzer_sys::fuzz_target;
use shardfeed_files::{Decimal, Dimensions, Format, Options, Quote, Rows, fuzz};
use shardfeed_proto::{DType, layout};

static TARGET: LazyLock<String> =
    LazyLock::new(|| env::var("FUZZ_TARGET").expect("FUZZ_TARGET is not set"));

fuzz_target!(|data: &[u8]| match (TARGET.as_str(), data) {
    ("braces", _) => drop(fuzz::expand_braces(&String::from_utf8_lossy(data))),
    ("card", _) => drop(fuzz::read_card(data)),
    ("idx", _) => drop(fuzz::read_token_index(data)),
    ("image", [choice, seed, file @ ..]) => images::decode(*choice, *seed, file),
    ("jpeg", _) => images::compare_decoders(data),
    (name, [low, high, file @ ..]) => {
        let format = Format::ALL.iter().find(|format| format.to_string() == name);
        read(*format.expect("there is no such target"), u16::from_le_bytes([*low, *high]), file);
    }
    _ => {}
});

/// Any error will do. A batch that comes of it must be one that a client accepts.
fn read(format: Format, choices: u16, file: &[u8]) {
    let chosen = |bit: u8| choices >> bit & 1 == 1;
    let one_of_four = |bit: u8| usize::from(choices >> bit & 3);
    let row_dims = [Dimensions::Last(0), Dimensions::Last(1), Dimensions::All];
    let options = Options {
        dtype: (!chosen(7)).then_some(DType::INT64),
        seq_len: NonZero::new(3),
        select: chosen(0).then(|| if chosen(1) { "-1" } else { "a" }.into()),
        rows: if chosen(2) { Rows::Last } else { Rows::All },
        cast: chosen(3).then_some(if chosen(4) { DType::FLOAT32 } else { DType::UINT8 }),
        columns: match (chosen(5), chosen(8)) {
            (false, _) => Vec::new(),
            (true, false) => vec!["a".into()],
            (true, true) => vec!["0".into(), "1".into()],
        },
        raw: chosen(9).then(|| "a".into()).into_iter().collect(),
        header: chosen(9).then(|| chosen(10)),
        quote: [None, Some(Quote::Double), Some(Quote::Backslash), Some(Quote::None)]
            [one_of_four(11)],
        decimal: chosen(13).then_some(if chosen(14) { Decimal::Point } else { Decimal::Comma }),
        row_dims: one_of_four(11).checked_sub(1).map(|index| row_dims[index]),
        shuffle_window: if chosen(6) { 1 } else { 16 << 20 },
        ..Options::default()
    };
    for (layout, payload) in fuzz::read_bytes(format, file, &options).unwrap_or_default() {
        layout::decode(&payload, layout.tree_offset() as u64).expect("the batch is malformed");
    }
}
