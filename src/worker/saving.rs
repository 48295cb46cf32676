//! Writing an endpoint's reports where `FI_WEFT_STATS` says: at close, and before that in case the process is killed.
//!
//! Saving has no timer. It rides on the progress thread's visits, of which the keep-alive causes one a second. A
//! parallel file system can take seconds over a write, so that is left to a thread which lives only that long.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use weft_rdm::stats::{PARTIAL_EXTENSION, Report};
use weft_settings::{Launch, Output, Saving, Settings};
use weft_transport::{Instant, Name};

use super::reports::{Gathered, line, make_folder, print_error};
use crate::error::Result;
use crate::objects::now;

/// A line on standard error must be short enough for launchers to pass it on whole.
const PEERS_ON_A_LINE: usize = 16;
const PEERS_IN_A_SAVE: usize = 256;
const USUAL_INTERVAL: Duration = Duration::from_secs(10);
/// A large job saves less often, so that its file system sees no more than this from all its ranks.
const SAVES_PER_SECOND: u32 = 100;
const USUAL_MODE: u32 = 0o666;
const OWNER_ONLY: u32 = 0o600;

fn interval(saving: Saving, launch: &Launch) -> Option<Duration> {
    let by_size = Duration::from_secs(launch.ranks.unwrap_or(1).into()) / SAVES_PER_SECOND;
    match saving {
        Saving::ByJobSize => Some(by_size.max(USUAL_INTERVAL)),
        Saving::Every(interval) => Some(interval),
        Saving::Never => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Written {
    Nothing,
    /// It has the report's hash.
    Partial(u64),
    Last,
}

/// An endpoint's place in the folder.
pub struct StatsFile {
    /// Nobody else can know this name in advance.
    draft: PathBuf,
    /// While a private endpoint is open its name is a secret, which neither this path nor this mode gives away.
    partial: (PathBuf, u32),
    last: PathBuf,
    /// It is held during a write. Nobody waits for it but the thread that closes the endpoint.
    written: Mutex<Written>,
}

impl StatsFile {
    /// A reader, or a kill, finds the old file or the new one and never a part.
    fn replace(&self, path: &Path, mode: u32, report: Report) -> io::Result<()> {
        let mut options = File::options();
        let draft = options.write(true).create_new(true).mode(mode);
        let outcome = (draft.open(&self.draft))
            .and_then(|mut draft| draft.write_all(line(report).as_bytes()))
            .and_then(|()| std::fs::rename(&self.draft, path));
        outcome.inspect_err(|error| {
            _ = std::fs::remove_file(&self.draft);
            log::error!("cannot write the counters to {path:?}: {error}");
        })
    }

    fn write_partial(&self, report: Report, hash: u64) {
        let mut written = self.written.lock();
        let (path, mode) = &self.partial;
        if *written != Written::Last && self.replace(path, *mode, report).is_ok() {
            *written = Written::Partial(hash);
        }
    }

    fn write_last(&self, report: Report) {
        let mut written = self.written.lock();
        if self.replace(&self.last, USUAL_MODE, report).is_ok() && *written != Written::Nothing {
            _ = std::fs::remove_file(&self.partial.0);
        }
        *written = Written::Last;
    }
}

/// Where a worker's reports go, and when the next is due.
pub struct Recorder {
    /// `None` stands for standard error.
    file: Option<Arc<StatsFile>>,
    interval: Duration,
    due: Instant,
    /// What the endpoint was doing when the process began to exit, if it was waiting for a message.
    at_exit: Option<Report>,
}

impl Recorder {
    /// Fails now rather than lose the statistics at the end of the job.
    pub fn open(settings: &Settings, name: &Name, launch: &Launch) -> Result<Option<Recorder>> {
        let Some(output) = &settings.stats else {
            return Ok(None);
        };
        let random = weft_os::random()?;
        let file_in = |folder: &Path| -> Result<_> {
            make_folder("STATS", folder)?;
            // The program may change its directory between two saves.
            let folder = std::path::absolute(folder)?;
            let path = |stem: u64, extension| folder.join(format!("{stem:016x}.{extension}"));
            Ok(Arc::new(StatsFile {
                draft: path(weft_os::random()?, "draft"),
                partial: if settings.is_private {
                    (path(random, PARTIAL_EXTENSION), OWNER_ONLY)
                } else {
                    (path(name.id(), PARTIAL_EXTENSION), USUAL_MODE)
                },
                last: path(name.id(), "json"),
                written: Mutex::new(Written::Nothing),
            }))
        };
        let file = match output {
            Output::StandardError => None,
            Output::Folder(folder) => Some(file_in(folder)?),
        };
        let interval = interval(settings.saving, launch);
        // The ranks start together, so their saves must be spread over the interval.
        let share = f64::from(random as u16) / f64::from(u16::MAX);
        Ok(Some(Recorder {
            file,
            interval: interval.unwrap_or_default(),
            due: interval.map_or(Instant::NEVER, |interval| now() + interval.mul_f64(share)),
            at_exit: None,
        }))
    }

    /// The file, if a save is due and the last one has ended.
    pub fn take_turn(&mut self, now: Instant) -> Option<Arc<StatsFile>> {
        if now < self.due {
            return None;
        }
        while self.due <= now {
            self.due = self.due + self.interval;
        }
        let file = self.file.as_ref()?;
        (Arc::strong_count(file) == 1).then(|| file.clone())
    }

    /// A signal handler may call `exit` in a job that hangs. Closing would then wipe out what it was waiting for.
    pub fn on_exit(&mut self, report: Report) {
        self.at_exit = Some(report).filter(|report| report.posted_receives > 0);
    }

    pub fn finish(self, gathered: Gathered) -> LastReport {
        LastReport {
            file: self.file,
            gathered,
            at_exit: self.at_exit,
        }
    }
}

/// The counters of an open endpoint, on their way to its file.
pub struct Save {
    file: Arc<StatsFile>,
    gathered: Gathered,
}

impl Save {
    pub fn new(file: Arc<StatsFile>, gathered: Gathered) -> Save {
        Save { file, gathered }
    }

    /// Does not wait for the file system, and leaves it alone if nothing has changed.
    pub fn start(self) {
        let mut report = self.gathered.complete();
        // What a job was waiting for is the first question about one that ran out of time.
        report.peers.sort_by_key(|peer| peer.waiting.is_empty());
        report.peers.truncate(PEERS_IN_A_SAVE);
        let hash = foldhash::quality::FixedState::default().hash_one(&report);
        let written = self.file.written.try_lock().map(|written| *written);
        if written.is_none_or(|written| written == Written::Partial(hash)) {
            return;
        }
        let write = move || self.file.write_partial(report, hash);
        if let Err(error) = weft_os::spawn("weft-stats", write) {
            log::warn!("no thread to save the counters with: {error}");
        }
    }
}

/// The counters of an endpoint that has closed.
pub struct LastReport {
    file: Option<Arc<StatsFile>>,
    gathered: Gathered,
    at_exit: Option<Report>,
}

impl LastReport {
    pub fn write(self) {
        let mut gathered = self.gathered;
        let open = self.at_exit.is_some();
        if let Some(earlier) = self.at_exit {
            gathered.restore_waits(earlier);
        }
        let mut report = Report {
            open,
            ..gathered.complete()
        };
        match self.file {
            Some(file) => file.write_last(report),
            None => {
                report.peers.truncate(PEERS_ON_A_LINE);
                print_error(&format!("weft: {}", line(report)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_saves_less_often_unless_told_otherwise() {
        let seconds = |saving, ranks| {
            let launch = Launch {
                ranks,
                ..Launch::default()
            };
            interval(saving, &launch).map(|interval| interval.as_secs())
        };
        assert_eq!(seconds(Saving::ByJobSize, None), Some(10));
        assert_eq!(seconds(Saving::ByJobSize, Some(1000)), Some(10));
        assert_eq!(seconds(Saving::ByJobSize, Some(10_000)), Some(100));
        let asked = Saving::Every(Duration::from_secs(3));
        assert_eq!(seconds(asked, Some(10_000)), Some(3));
        assert_eq!(seconds(Saving::Never, None), None);
    }
}
