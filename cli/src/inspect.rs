//! `shardfeed inspect`

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use anyhow::{bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use shardfeed_files::{Counts, Index, Summary};
use shardfeed_options::{FileSettings, SelectionSettings};
use shardfeed_sys::lines::printable;
use shardfeed_worker::Choice;

use crate::{
    Host,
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

pub fn run(
    Flags { source, json, cache, selection, files }: Flags,
    host: &Host,
) -> anyhow::Result<()> {
    let source = match Source::parse(&source)? {
        files @ Source::Files(_) => files.anchored(Path::new("."))?,
        Source::Python(_) => bail!("inspect reads files; serve a Python dataset to see its status"),
    };
    ensure!(selection.filter.is_none(), "inspect cannot apply a filter");
    let choice = Choice::new(&selection.clone().with_defaults()).map_err(anyhow::Error::msg)?;
    let mut settings = DatasetSettings::of_source(source);
    (settings.cache, settings.selection, settings.files) = (cache, selection, files);
    let source = settings.into_files()?;
    let (mut meter, supervision) = (Meter::default(), host.supervision(&source)?);
    let mut index =
        Arc::new(Index::build(&source, supervision.processes, &mut |it| meter.show(it))?);
    let slice = choice.of(index.samples()).map_err(anyhow::Error::msg)?;
    let warning = choice.warning((index.samples(), &slice), |samples| index.labels(samples));
    let mut samples = slice.length();
    if index.is_of_documents() {
        index = index.pack(&slice, &supervision, &mut |it| meter.show(it))?.into();
        samples = index.samples();
    }
    drop(meter);
    let slice = (samples, warning);
    let report = if json { as_json(&index, slice) } else { printable(&as_text(&index, slice)) };
    writeln!(io::stdout(), "{report}")?;
    Ok(index.verdict()?)
}

fn as_json(index: &Index, (samples, warning): (u64, Option<String>)) -> String {
    let (files, bytes) = index.extent();
    let mut all = json!({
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
    });
    if !index.classes.is_empty() {
        all["classes"] = json!(index.classes);
    }
    if let Some(counts) = index.counts() {
        all["text"] = json!(counts);
    }
    all.to_string()
}

fn text_lines(counts: &Counts, are_packed: bool) -> impl Iterator<Item = String> {
    let Counts { documents, tokens, packs, padding, dropped_by_tokenizer, .. } = counts;
    [
        Some(format!("tokens   {tokens} in {documents} documents")),
        are_packed.then(|| format!("packs    {packs}, with {:.2}% padding", 100.0 * padding)),
        (*dropped_by_tokenizer > 0)
            .then(|| format!("dropped  {dropped_by_tokenizer} rows, by the tokenizer")),
    ]
    .into_iter()
    .flatten()
}

fn as_text(index: &Index, (samples, warning): (u64, Option<String>)) -> String {
    let (files, bytes) = index.extent();
    let mut lines = vec![
        format!("samples  {samples}"),
        format!("files    {files} {}, {}", index.format, ByteSize(bytes)),
        format!("blocks   {}", index.blocks.len()),
        format!("windows  {} of up to {}", index.windows(), ByteSize(index.window())),
    ];
    lines.extend(
        index.counts().into_iter().flat_map(|it| text_lines(it, index.seq_len().is_some())),
    );
    lines.extend((!index.classes.is_empty()).then(|| format!("classes  {}", index.classes.len())));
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
