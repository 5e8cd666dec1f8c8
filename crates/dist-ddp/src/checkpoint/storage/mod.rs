//! Where checkpoints are kept. A place needs to offer only this much, and no rename.

mod folder;
mod lock;

use std::fmt::Debug;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

pub(super) use folder::sync_folder;
pub(crate) use lock::{Locks, Owner};
use serde::{Deserialize, Serialize};

use crate::Result;

/// The checkpoints of one run. Only rank 0 makes the calls that change which there are.
pub(super) trait Storage: Debug + Send + Sync {
    /// How a message names a checkpoint or a draft.
    fn path(&self, name: &str) -> PathBuf;
    /// The newest complete checkpoint's name, or `None` if nothing has been saved yet.
    fn newest(&self) -> Result<Option<String>>;
    fn open(&self, name: &str, file: &str) -> io::Result<Box<dyn Source>>;

    /// Keeps other jobs from saving here, for as long as `writer`'s locks last. Fails if one does.
    fn lock(&self, writer: &Writer) -> Result<()>;
    /// Clears away what killed jobs left, and makes room for the next checkpoint.
    fn begin(&self, writer: &Writer, steps: u64) -> Result<Draft>;
    fn create(&self, draft: &Draft, file: &str) -> io::Result<Box<dyn Sink>>;
    /// Makes a draft the newest checkpoint, all at once. Its manifest is the last file that has been written.
    fn commit(&self, writer: &Writer, draft: &Draft) -> Result<()>;
    /// Gives a failed draft's room back.
    fn discard(&self, draft: &Draft) -> Result<()>;
    /// Deletes all but the newest `keep` of the checkpoints that were saved here, and nothing else.
    fn prune(&self, keep: usize) -> Result<()>;
}

pub(super) fn open(place: PathBuf) -> Arc<dyn Storage> {
    Arc::new(folder::Folder(place))
}

/// The job that saves.
#[derive(Clone)]
pub(crate) struct Writer {
    pub(crate) owner: Owner,
    pub(crate) locks: Locks,
}

/// A checkpoint that is being written, and that nobody can load yet.
#[derive(Serialize, Deserialize)]
pub(super) struct Draft {
    /// Its name once it is complete.
    pub(super) name: String,
    /// Its name until then.
    pub(super) working_name: String,
}

pub(super) trait Source {
    fn len(&self) -> io::Result<u64>;
    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<()>;
}

pub(super) trait Sink: Write {
    /// Waits until all that has been written would survive a power cut.
    fn finish(self: Box<Self>) -> io::Result<()>;
}
