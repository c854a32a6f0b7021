//! `shardfeed read`

use std::{
    fmt,
    io::{self, Write},
    ops::ControlFlow,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use shardfeed_client::{Batch, Loader, Mixing, Options, Ranks, Warning};
use shardfeed_sys::lines::printable;
use xxhash_rust::xxh3::Xxh3;

use crate::{remote::Credentials, settings::units::Time};

#[derive(Args, Debug)]
pub struct Flags {
    /// HOST:PORT or unix:PATH
    address: String,

    /// The dataset; may be left out if the server has only one
    name: Option<String>,

    /// Samples in a batch
    #[arg(long, default_value_t = 64, value_name = "N")]
    batch_size: u64,

    /// Read in shuffled order
    #[arg(long)]
    shuffle: bool,

    /// Seeds the shuffle and the dataset's random draws
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,

    /// The epoch to read
    #[arg(long, default_value_t = 0, value_name = "N")]
    epoch: u64,

    /// How long to keep trying if the server is unreachable
    #[arg(long, default_value = "2m", value_name = "TIME")]
    reconnect_timeout: Time,

    #[command(flatten)]
    credentials: Credentials,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let connection = flags.credentials.connection(&flags.address, flags.reconnect_timeout.0)?;
    let Flags { batch_size, shuffle, seed, .. } = *flags;
    let options = Options { batch_size: Some(batch_size), shuffle, seed, ..Options::default() };
    let name = flags.name.as_deref().unwrap_or_default();
    let loader =
        Loader::connect_with(connection, name, (options, Mixing::default()), &mut print_warning)?;
    let summary = epoch(&loader, flags.epoch, |_, _| Ok(()))?;
    Ok(writeln!(io::stdout(), "{summary}")?)
}

fn print_warning(warning: Option<&Warning>) -> ControlFlow<()> {
    if let Some(warning) = warning {
        let _ = writeln!(io::stderr(), "warning: {}", printable(&warning.to_string()));
    }
    ControlFlow::Continue(())
}

#[derive(Default)]
pub struct Summary {
    samples: u64,
    pub checksum: u64,
    batches: u64,
    bytes: u64,
    time: Duration,
}

/// Reads an epoch with a progress bar. `each` gets every batch and the count of those before it.
pub fn epoch(
    loader: &Loader,
    epoch: u64,
    mut each: impl FnMut(u64, &Batch) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let style =
        ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} samples, {eta} left")?;
    let bar = ProgressBar::new(loader.samples().unwrap_or(0)).with_style(style);
    let mut watch = |warning: Option<&Warning>| bar.suspend(|| print_warning(warning));
    let (start, mut hash, mut summary) = (Instant::now(), Xxh3::new(), Summary::default());

    loader.set_epoch(epoch, None);
    let mut pass = loader.pass(Ranks::ALONE, &mut watch)?;
    while let Some(batch) = pass.next_batch(&mut watch)? {
        each(summary.batches, &batch)?;
        hash.update(batch.payload());
        summary.samples += batch.samples();
        summary.batches += 1;
        summary.bytes += batch.payload().len() as u64;
        bar.inc(batch.samples());
    }
    bar.finish_and_clear();
    Ok(Summary { checksum: hash.digest(), time: start.elapsed(), ..summary })
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples, batches, checksum, .. } = *self;
        let seconds = self.time.as_secs_f64();
        let (rate, bytes) =
            (samples as f64 / seconds, ByteSize((self.bytes as f64 / seconds) as u64));
        write!(
            f,
            "{samples} samples in {batches} batches, {seconds:.2} s, {rate:.0} samples/s, {}/s, \
             checksum {checksum:016x}",
            bytes.display().si()
        )
    }
}
