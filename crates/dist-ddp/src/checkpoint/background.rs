//! The saves that this process has under way, so that whatever reads their folder waits for them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use dist_core::log::warn;
use dist_core::process::{AtExit, at_exit};
use parking_lot::Mutex;

use crate::{DdpError, Result};

static SAVES: Mutex<Vec<Arc<Save>>> = Mutex::new(Vec::new());

#[derive(Debug)]
struct Save {
    folder: PathBuf,
    job_rank: usize,
    /// Why it has failed, once it has ended.
    outcome: OnceLock<Option<String>>,
}

/// A save's entry, which ends when it is dropped. That of a failed save stays until the next in its folder.
pub(super) struct Saving(Arc<Save>);

impl Saving {
    /// Waits for this rank's earlier saves there, of any model, since a save clears away the drafts that it finds.
    pub(super) fn new(folder: &Path, job_rank: usize) -> Self {
        let earlier = SAVES.lock().clone();
        for save in earlier.iter().filter(|save| save.job_rank == job_rank && is_same(&save.folder, folder)) {
            save.outcome.wait();
        }
        let save = Arc::new(Save { folder: folder.to_owned(), job_rank, outcome: OnceLock::new() });
        let mut saves = SAVES.lock();
        saves.retain(|other| other.outcome.get().is_none_or(|error| error.is_some() && other.folder != folder));
        saves.push(Arc::clone(&save));
        Self(save)
    }

    /// Has `process::exit` wait for the save and fail with it, for as long as the result lives.
    pub(super) fn guard_exit(&self) -> Arc<ExitGuard> {
        let guard = Arc::new(ExitGuard(Arc::clone(&self.0)));
        at_exit(&guard);
        guard
    }

    pub(super) fn end(self, outcome: Result<()>) -> Result<()> {
        self.0.outcome.get_or_init(|| outcome.as_ref().err().map(DdpError::to_string));
        outcome
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        self.0.outcome.get_or_init(|| Some("it was broken off".into()));
    }
}

/// See [`Saving::guard_exit`].
#[derive(Debug)]
pub(super) struct ExitGuard(Arc<Save>);

impl AtExit for ExitGuard {
    fn at_exit(&self, _: bool) -> bool {
        let failure = self.0.outcome.wait();
        failure.iter().for_each(|error| warn(&format!("rank {} lost its last checkpoint: {error}", self.0.job_rank)));
        failure.is_none()
    }
}

/// Whether two paths name one folder. They may, as long as neither exists.
fn is_same(one: &Path, other: &Path) -> bool {
    one == other || one.canonicalize().ok() == other.canonicalize().ok()
}

static UNSAVED: Mutex<Vec<Weak<Path>>> = Mutex::new(Vec::new());

/// While this lives, a trainer is ahead of the newest checkpoint in a folder.
pub(crate) struct Unsaved {
    _folder: Arc<Path>,
}

impl Unsaved {
    pub(super) fn new(folder: &Path) -> Self {
        let (folder, mut all) = (Arc::from(folder), UNSAVED.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&folder));
        Self { _folder: folder }
    }
}

/// Waits for the saves in `folder`, which their own timeouts bound. Fails if the last of them has, or is still to come.
pub(super) fn wait_for_saves(folder: &Path) -> Result<()> {
    let saves = SAVES.lock().clone();
    // The folder may not exist until the save has begun, so only then can two spellings of it be compared.
    let is_same = |other: &Path| other == folder || folder.exists() && is_same(other, folder);
    let mut failures = saves.iter().filter_map(|save| save.outcome.wait().as_ref().filter(|_| is_same(&save.folder)));
    if let Some(reason) = failures.next() {
        return Err(DdpError::bad_checkpoint(folder, format!("its last save has failed: {reason}")));
    }
    if UNSAVED.lock().iter().filter_map(Weak::upgrade).any(|other| is_same(&other)) {
        let reason =
            "a Trainer has steps that it has yet to save there: drop it first, or name a checkpoint's own folder";
        return Err(DdpError::bad_checkpoint(folder, reason));
    }
    Ok(())
}

/// Ends a save whose error nobody is left to take. The process must not end as if it had that checkpoint.
pub(crate) fn report_lost_checkpoint(rank: usize, error: &DdpError) {
    let message = format!("rank {rank} lost its last checkpoint: {error}");
    // A job that has lost a rank has failed already, and a panic would hide the error that the program is returning.
    if std::thread::panicking() || error.transport_error().is_some() { warn(&message) } else { panic!("{message}") }
}
