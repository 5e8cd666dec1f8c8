//! The saves that this process has under way, so that whatever reads their folder waits for them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use dist_transport::engine::warn;
use parking_lot::Mutex;

use crate::{DdpError, Result};

/// Each one's folder, and why it has failed once it has ended.
type Outcome = Arc<OnceLock<Option<String>>>;
static SAVES: Mutex<Vec<(PathBuf, Outcome)>> = Mutex::new(Vec::new());

/// A save's entry, which ends when it is dropped. That of a failed save stays until the next in its folder.
pub(super) struct Saving(Outcome);

impl Saving {
    pub(super) fn new(folder: &Path) -> Self {
        let (outcome, mut saves) = (Outcome::default(), SAVES.lock());
        saves.retain(|(other, outcome)| outcome.get().is_none_or(|error| error.is_some() && other != folder));
        saves.push((folder.to_owned(), outcome.clone()));
        Self(outcome)
    }

    pub(super) fn end(self, outcome: Result<()>) -> Result<()> {
        self.0.get_or_init(|| outcome.as_ref().err().map(DdpError::to_string));
        outcome
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        self.0.get_or_init(|| Some("it was broken off".into()));
    }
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
    let is_same =
        |other: &Path| other == folder || other.canonicalize().is_ok_and(|it| folder.canonicalize().ok() == Some(it));
    let mut failures = saves.iter().filter_map(|(other, outcome)| outcome.wait().as_ref().filter(|_| is_same(other)));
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
