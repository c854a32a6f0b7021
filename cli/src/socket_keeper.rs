//! A keeper for the server's socket files alone, which removes them if the server is killed. The
//! pools' keepers cannot do that, since there is none between two tries at a failed build.

use std::{ffi::OsString, fs::File, io, os::fd::AsFd, path::PathBuf, thread, time::Duration};

use shardfeed_server::keeper::{Job, Keeper};

/// Also the pause before a keeper that has been killed is replaced.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Call it before the files are made. The keeper stays for as long as this process does.
pub fn start(launcher: Vec<OsString>, files: Vec<PathBuf>) -> io::Result<()> {
    let spawn = move || {
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        let job = Job { socket_files: files.clone(), ..Job::default() };
        Keeper::spawn(&launcher, job, [Some(nothing.as_fd()); 3])
    };
    let mut current = Some(spawn()?);
    thread::Builder::new().name("shardfeed-files".into()).spawn(move || {
        loop {
            thread::sleep(CHECK_INTERVAL);
            if let Some((keeper, _)) = current.take_if(|(keeper, _)| keeper.status().is_some()) {
                keeper.finish(false);
            }
            current = current.or_else(|| spawn().ok());
        }
    })?;
    Ok(())
}
