//! Where checkpoints are kept. A place needs to offer only this much, and no rename.

mod folder;
mod lock;
#[cfg(feature = "s3")]
mod s3;

use std::fmt::Debug;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

pub(super) use folder::sync_folder;
pub(crate) use lock::{Locks, Owner};
use serde::{Deserialize, Serialize};

use crate::Result;

/// The checkpoints of one run. Only one rank for each disk makes the calls that change which there are.
pub(super) trait Storage: Debug + Send + Sync {
    /// How a message names a checkpoint or a draft.
    fn path(&self, name: &str) -> PathBuf;
    /// Whether every host sees the same. Otherwise marks must tell.
    fn is_shared(&self) -> bool;

    /// Leaves a mark for as long as the result lives, if this process may write here.
    fn mark(&self, _token: u64) -> Option<Mark> {
        None
    }

    fn has_mark(&self, _token: u64) -> bool {
        false
    }

    /// The newest complete checkpoint's name, or `None` if nothing has been saved yet.
    fn newest(&self) -> Result<Option<String>>;
    fn open(&self, name: &str, file: &str) -> io::Result<Box<dyn Source>>;

    /// Keeps other jobs from saving here, for as long as `writer`'s locks last. Fails if one does.
    fn lock(&self, writer: &Writer) -> Result<()>;
    /// Clears away what killed jobs left, and makes room for the next checkpoint, with a serial number from `least`.
    fn begin(&self, writer: &Writer, least: u64, steps: u64) -> Result<Draft>;
    fn create(&self, draft: &Draft, file: &str) -> io::Result<Box<dyn Sink>>;
    /// Makes a draft the newest checkpoint, all at once. Its manifest is the last file that has been written.
    fn commit(&self, writer: &Writer, draft: &Draft) -> Result<()>;
    /// Gives a failed draft's room back.
    fn discard(&self, draft: &Draft) -> Result<()>;
    /// Deletes all but the newest `keep` of the checkpoints that were saved here, and nothing else.
    fn prune(&self, keep: usize) -> Result<()>;
}

pub(super) fn open(place: PathBuf) -> Arc<dyn Storage> {
    #[cfg(feature = "s3")]
    if let Some(url) = place.to_str().filter(|text| text.starts_with("s3://")) {
        return Arc::new(s3::Bucket::new(url));
    }
    Arc::new(folder::Folder(place))
}

const SERIAL_DIGITS: usize = 6;

fn checkpoint_name(serial: u64, steps: u64) -> String {
    format!("{serial:0SERIAL_DIGITS$}-step-{steps}")
}

/// The serial number in a name like `000003-step-1500`. Steps would not do, since a run can go back or save twice.
pub(super) fn serial_number(name: &str) -> Option<u64> {
    let (serial, step) = name.split_once("-step-")?;
    step.parse::<u64>().ok().and(serial.parse().ok()).filter(|_| serial.len() >= SERIAL_DIGITS)
}

pub(super) struct Mark {
    pub(super) token: u64,
    path: PathBuf,
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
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
