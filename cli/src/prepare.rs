//! `shardfeed prepare`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::Args;
use shardfeed_files::{Index, Share};
use shardfeed_options::{FileSettings, SelectionSettings};
use shardfeed_sys::lines::printable;

use crate::{
    Host,
    progress::Meter,
    settings::{CacheSettings, ConfigFile, add_sources, parts},
};

#[derive(Args, Debug)]
pub struct Flags {
    /// A file, folder, glob, brace range or URL. Give the options that it will be read with
    #[arg(value_name = "[NAME=]SOURCE")]
    sources: Vec<String>,
    /// The TOML file of serve, whose datasets of files are prepared
    #[arg(long, env = "SHARDFEED_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Prepare only every Nth file, where N commands share the cache and I counts them from 0
    #[arg(long, value_name = "I/N", default_value = "0/1", value_parser = share)]
    shard: Share,
    /// The dataset's version, under which the tokens of a Python tokenizer are kept
    #[arg(long, value_name = "TEXT")]
    version: Option<String>,
    #[command(flatten)]
    cache: CacheSettings,
    #[command(flatten)]
    selection: SelectionSettings,
    #[command(flatten)]
    files: FileSettings,
}

fn share(text: &str) -> Result<Share, &'static str> {
    let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
    let share = numbers.map(|(number, count)| Share { number, count });
    share.filter(|it| it.number < it.count).ok_or("it is I/N, where I is from 0 to N-1, as in 0/8")
}

pub fn run(flags: Flags, host: &Host) -> anyhow::Result<()> {
    let read = |path: &PathBuf| ConfigFile::read(path).with_context(|| path.display().to_string());
    let ConfigFile { cache, mut datasets, .. } =
        flags.config.as_ref().map(read).transpose()?.unwrap_or_default();
    add_sources(&flags.sources, &mut datasets)?;
    let cache = flags.cache.or(cache);
    let mut sources = Vec::new();
    for (name, mut dataset) in datasets {
        (dataset.files, dataset.cache) = (flags.files.clone().or(dataset.files), cache.clone());
        dataset.selection = flags.selection.clone().or(dataset.selection);
        dataset.set_version(flags.version.clone());
        let own = parts::all_files(dataset).with_context(|| format!("dataset {name:?}"))?;
        let with_name = |(part, source): (String, _)| {
            (if part.is_empty() { name.clone() } else { format!("{name}/{part}") }, source)
        };
        sources.extend(own.into_iter().map(with_name));
    }
    ensure!(!sources.is_empty(), "there are no files to prepare; give a source such as data/");
    for (name, source) in sources {
        let (mut meter, supervision) = (Meter::default(), host.supervision(&source)?);
        let index = Index::prepare(&source, flags.shard, &supervision, &mut |it| meter.show(it));
        drop(meter);
        let (index, tokens) = index.with_context(|| format!("dataset {name:?}"))?;
        let ((files, bytes), samples) = (index.extent(), index.samples());
        let made = tokens.map_or(format!("{samples} samples"), |it| format!("{it} tokens"));
        let mut lines = vec![format!("{name}: {files} files, {}, {made}", ByteSize(bytes))];
        let bad =
            index.bad_files.iter().map(|bad| format!("  bad   {:?}: {}", bad.file, bad.message));
        lines.extend(bad.chain(index.remarks().iter().map(|text| format!("  note  {text}"))));
        writeln!(io::stdout(), "{}", printable(&lines.join("\n")))?;
    }
    Ok(())
}
