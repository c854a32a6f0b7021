//! The native half of `shardfeed.run`.

use std::{
    ffi::OsString,
    time::{Duration, Instant},
};

use pyo3::{exceptions::PyKeyboardInterrupt, prelude::*, types::PyBytes};
use shardfeed_cli::{Host, job::Job, settings::DEFAULT_GRACE};
use shardfeed_sys::lines::Stream;

/// How often Ctrl-C and `should_end` are looked at.
const SLICE: Duration = Duration::from_millis(50);

/// Runs a command under a keeper. `write` gets the stream's number and bytes. Whatever is raised
/// meanwhile is passed on only after the command has ended.
#[pyfunction]
pub fn run(
    py: Python<'_>,
    command: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    label: Option<String>,
    relaunch: Vec<OsString>,
    write: &Bound<'_, PyAny>,
    should_end: &Bound<'_, PyAny>,
) -> PyResult<u8> {
    let host = Host::of(relaunch);
    let mut job = Job::start(&host, command, environment, label, DEFAULT_GRACE)?;
    let mut output = Vec::new();
    let pass_on = |output: &mut Vec<(Stream, Vec<u8>)>| {
        output.drain(..).try_for_each(|(stream, bytes)| {
            write
                .call1((if stream == Stream::Stdout { 1 } else { 2 }, PyBytes::new(py, &bytes)))
                .map(drop)
        })
    };
    let (mut raised, mut deadline) = (None, None);
    loop {
        let mut console = |stream, bytes: &[u8]| output.push((stream, bytes.to_vec()));
        if !py.detach(|| job.step([None; 2], Some(SLICE), &mut console))? {
            break;
        }
        let asked = py
            .check_signals()
            .and_then(|()| pass_on(&mut output))
            .and_then(|()| should_end.call0()?.is_truthy());
        match asked {
            Ok(false) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {}
            Ok(_) => job.end(),
            // The command is in a session of its own, so the terminal's Ctrl-C has not reached it.
            Err(error) if raised.is_none() && error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                job.signal(libc::SIGINT);
                (raised, deadline) = (Some(error), Some(Instant::now() + DEFAULT_GRACE));
            }
            Err(error) => {
                job.end();
                raised.get_or_insert(error);
            }
        }
    }
    let code =
        py.detach(|| job.finish(false, &mut |stream, bytes| output.push((stream, bytes.to_vec()))));
    let written = pass_on(&mut output);
    raised.map_or(written.map(|()| code), Err)
}
