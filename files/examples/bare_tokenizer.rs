//! The `tokenizers` crate with nothing around it, which `bench/run` sets beside `prepare`.
//!
//! Takes a `tokenizer.json`, a number of threads, and files of JSON Lines. It parses their texts
//! beforehand, and prints the tokens and the seconds that encoding took.

use std::{env, error::Error, fs, thread, time::Instant};

use tokenizers::EncodeOptions;

#[derive(serde::Deserialize)]
struct Record {
    text: String,
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [tokenizer, threads, files @ ..] = &arguments[..] else {
        return Err("usage: bare_tokenizer TOKENIZER THREADS FILE...".into());
    };
    let (tokenizer, mut records) = (tokenizers::from_file(tokenizer)?, Vec::<Record>::new());
    for file in files {
        for line in fs::read_to_string(file)?.lines() {
            records.push(serde_json::from_str(line)?);
        }
    }
    let encode = |records: &[Record]| {
        let (options, mut ids) = (EncodeOptions::no_specials(), Vec::new());
        let count = |Record { text }: &Record| {
            ids.clear();
            tokenizer.encode_into(text, &options, &mut ids).map(|_| ids.len())
        };
        records.iter().map(count).sum::<Result<usize, _>>()
    };
    let (share, start) = (records.len().div_ceil(threads.parse()?), Instant::now());
    let tokens = thread::scope(|scope| {
        let all: Vec<_> = records.chunks(share).map(|own| scope.spawn(|| encode(own))).collect();
        all.into_iter().map(|it| it.join().expect("it does not panic")).sum::<Result<usize, _>>()
    })?;
    println!("{tokens} {}", start.elapsed().as_secs_f64());
    Ok(())
}
