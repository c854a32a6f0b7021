//! `shardfeed inspect`

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
    thread,
};

use anyhow::{bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use shardfeed_files::{Index, Summary};
use shardfeed_options::{FileSettings, SelectionSettings};
use shardfeed_sys::lines::printable;
use shardfeed_worker::Choice;

use crate::{
    progress::Meter,
    settings::{CacheSettings, DatasetSettings, Source},
};

#[derive(Args, Debug)]
pub struct Flags {
    /// A file, folder, glob, brace range or URL
    source: String,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheSettings,
    #[command(flatten)]
    selection: SelectionSettings,
    #[command(flatten)]
    files: FileSettings,
}

pub fn run(Flags { source, json, cache, selection, files }: Flags) -> anyhow::Result<()> {
    let source = match Source::parse(&source)? {
        files @ Source::Files(_) => files.anchored(Path::new("."))?,
        Source::Python(_) => bail!("inspect reads files; serve a Python dataset to see its status"),
    };
    ensure!(selection.filter.is_none(), "inspect runs no Python code, so it cannot apply a filter");
    let choice = Choice::new(&selection.clone().with_defaults()).map_err(anyhow::Error::msg)?;
    let mut settings = DatasetSettings::of_source(source);
    (settings.cache, settings.selection, settings.files) = (cache, selection, files);
    let source = settings.into_files()?;
    let (mut meter, processes) = (Meter::default(), thread::available_parallelism()?.get());
    let index = Index::build(&source, processes, &mut |progress| meter.show(progress));
    drop(meter);
    let index = Arc::new(index?);
    let slice = choice.of(index.samples()).map_err(anyhow::Error::msg)?;
    let warning = choice.warning((index.samples(), &slice), |samples| index.labels(samples));
    let slice = (slice.length(), warning);
    let report = if json { as_json(&index, slice) } else { printable(&as_text(&index, slice)) };
    writeln!(io::stdout(), "{report}")?;
    Ok(index.verdict()?)
}

fn as_json(index: &Index, (samples, warning): (u64, Option<String>)) -> String {
    let (files, bytes) = index.extent();
    json!({
        "format": index.format,
        "files": files,
        "bytes": bytes,
        "samples": samples,
        "blocks": index.blocks.len(),
        "windows": index.windows(),
        "ignored_files": index.ignored.len(),
        "fields": index.fields(),
        "bad_files": index.bad_files,
        "warnings": index.all_warnings().into_iter().chain(warning).collect::<Vec<_>>(),
    })
    .to_string()
}

fn as_text(index: &Index, (samples, warning): (u64, Option<String>)) -> String {
    let (files, bytes) = index.extent();
    let mut lines = vec![
        format!("samples  {samples}"),
        format!("files    {files} {}, {}", index.format, ByteSize(bytes)),
        format!("blocks   {}", index.blocks.len()),
        format!("windows  {} of up to {}", index.windows(), ByteSize(index.window())),
    ];
    let fields = index.fields();
    let width = fields.iter().map(|field| field.name.chars().count()).max().unwrap_or(0).min(40);
    for (Summary { name, r#type, shape, nullable }, number) in fields.into_iter().zip(0..) {
        let sizes: Vec<_> =
            shape.iter().map(|size| size.map_or("ragged".into(), |n| n.to_string())).collect();
        let shape =
            if sizes.is_empty() { String::new() } else { format!(" [{}]", sizes.join(", ")) };
        let (label, nulls) =
            (if number == 0 { "fields" } else { "" }, if nullable { ", with nulls" } else { "" });
        let name =
            if width == 0 { name } else { format!("{:width$}  ", name.replace('\n', "\\n")) };
        lines.push(format!("{label:9}{name}{type}{shape}{nulls}"));
    }
    lines.extend(
        index.bad_files.iter().map(|bad| format!("bad      {:?}: {}", bad.file, bad.message)),
    );
    lines.extend(
        index.remarks().into_iter().chain(warning).map(|remark| format!("note     {remark}")),
    );
    lines.join("\n")
}
