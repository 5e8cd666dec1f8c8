//! Checkpoints that all ranks write together, and any number of ranks can read.

mod background;
mod disks;
mod export;
pub(crate) mod frozen;
mod manifest;
mod newest;
mod read;
mod state;
mod storage;
mod tensors;
mod write;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use dist_collectives::{Communicator, Pending};
use dist_engine::CallSite;
use serde::{Deserialize, Serialize};

use background::{ExitGuard, Saving};
pub(crate) use background::{Unsaved, report_lost_checkpoint};
use disks::Disks;
pub use export::export_weights;
pub(crate) use manifest::Contents;
use manifest::{Manifest, shard_file};
use read::Checkpoint;
pub(crate) use state::{Requested, from_json, to_json};
use storage::Storage;
pub(crate) use storage::{Locks, Owner, Writer};
pub(crate) use tensors::Tensors;

#[cfg(feature = "candle")]
pub(crate) use {export::write_weights, manifest::TensorEntry};

use crate::agree::all_succeed;
use crate::layout::Region;
use crate::{Buffer, DdpError, HostBuffer, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are saved as they lie in memory");

/// Consecutive elements of a flattened box of a tensor, from `start`.
pub(crate) struct Piece<B> {
    name: String,
    /// `None` if the box is the whole tensor.
    region: Option<Region>,
    start: usize,
    values: B,
}

/// The folder of a run's checkpoints. `Ddp::save` and `Ddp::resume` take it.
///
/// Hosts that do not share the folder each get a whole copy. With the feature `s3`, it may be `s3://BUCKET/PREFIX`.
///
/// A checkpoint appears only once all of it is on the disk, so a kill or a full disk leaves the earlier ones usable.
/// From its first save on, a job has the folder to itself: another that would save there is refused.
///
/// # Panics
/// When it is dropped, if a save in the background has failed and no call has returned that error.
#[derive(Debug)]
pub struct Checkpoints {
    settings: SaveSettings,
    storage: Arc<dyn Storage>,
    job_rank: usize,
    pub(crate) restart_epoch: bool,
    pub(crate) state_of_rank: Option<usize>,
    saving: Option<(Pending<Result<()>>, Arc<ExitGuard>)>,
}

/// All that a rank in `join` needs in order to take part in a save.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SaveSettings {
    folder: OsString,
    keep: Option<NonZeroUsize>,
    in_background: bool,
    pub(crate) without_frozen: bool,
}

impl Checkpoints {
    /// Checkpoints in `folder`, which the first save creates. Every rank makes one.
    ///
    /// To load an older checkpoint than the newest, name that checkpoint's own folder.
    pub fn new(comm: &Communicator, folder: impl Into<PathBuf>) -> Self {
        Self::with_settings(comm, SaveSettings { folder: folder.into().into(), ..Default::default() })
    }

    pub(crate) fn with_settings(comm: &Communicator, settings: SaveSettings) -> Self {
        let storage = storage::open(settings.folder.clone().into());
        Self { settings, storage, job_rank: comm.job_rank(), restart_epoch: false, state_of_rank: None, saving: None }
    }

    /// After each save, deletes all but the newest `count` of the checkpoints saved here. 0, the default, keeps all.
    #[must_use]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.settings.keep = NonZeroUsize::new(count);
        self
    }

    /// Lets training go on during a save, at the price of a copy of what this rank writes.
    ///
    /// The next save, load or [`wait`](Self::wait) waits for it and returns its error. `process::exit` waits for it
    /// too, and the process fails if it has.
    #[must_use]
    pub fn in_background(mut self, in_background: bool) -> Self {
        self.settings.in_background = in_background;
        self
    }

    /// Leaves frozen weights out, and keeps their checksums: such a checkpoint loads only into a model that has them.
    #[must_use]
    pub fn without_frozen(mut self, without_frozen: bool) -> Self {
        self.settings.without_frozen = without_frozen;
        self
    }

    /// Lets a run resume in the middle of an epoch with another data set or seed, by beginning the next epoch.
    #[must_use]
    pub fn restart_epoch(mut self, restart_epoch: bool) -> Self {
        self.restart_epoch = restart_epoch;
        self
    }

    /// Gives this rank the state that `rank` saved, where each rank saved its own and their number has changed.
    ///
    /// Without it that is an error, since a state such as a position in one rank's file may not suit another.
    #[must_use]
    pub fn state_of_rank(mut self, rank: usize) -> Self {
        self.state_of_rank = Some(rank);
        self
    }

    /// Waits until the save in the background, if there is one, is on the disk.
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let _call = CallSite::enter("Checkpoints::wait");
        self.saving.take().map_or(Ok(()), |(saving, _guard)| saving.wait()?)
    }

    pub(crate) fn settings(&self) -> &SaveSettings {
        &self.settings
    }

    /// A mark that is set while a trainer has steps which it has yet to save here.
    pub(crate) fn unsaved(&self) -> Unsaved {
        Unsaved::new(self.settings.folder.as_ref())
    }

    /// Takes the folder before the first save. Only rank 0 calls it.
    pub(crate) fn lock(&self, writer: &Writer) -> Result<()> {
        self.storage.lock(writer)
    }

    /// No save may be under way. Collective.
    pub(crate) fn save<B: Buffer>(
        &mut self,
        comm: &Communicator,
        writer: Writer,
        contents: Contents,
        pieces: Vec<Piece<B>>,
    ) -> Result<()> {
        let save = Save { storage: self.storage.clone(), keep: self.settings.keep, writer, contents };
        let saving = Saving::new(self.settings.folder.as_ref(), self.job_rank);
        if !self.settings.in_background {
            return saving.end(save.run(comm, Ok(pieces)));
        }
        let copies = pieces.into_iter().map(copy_to_heap).collect();
        let guard = saving.guard_exit();
        self.saving = Some((comm.submit(move |comm| Ok(saving.end(save.run(comm, copies)))), guard));
        Ok(())
    }

    /// The newest checkpoint. Collective.
    pub(crate) fn open_newest(&mut self, comm: &Communicator, writer: &Writer) -> Result<Option<Checkpoint>> {
        self.wait()?;
        newest::open(comm, &self.storage, writer)
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            report_lost_checkpoint(self.job_rank, &error);
        }
    }
}

struct Save {
    storage: Arc<dyn Storage>,
    keep: Option<NonZeroUsize>,
    writer: Writer,
    contents: Contents,
}

impl Save {
    fn run<B: Buffer>(self, comm: &Communicator, pieces: Result<Vec<Piece<B>>>) -> Result<()> {
        let Self { storage, keep, writer, contents } = self;
        let disks = Disks::find(comm, &*storage)?;
        // A checkpoint must be the newest on every disk, also beside what a host has missed.
        let next_serial =
            || storage.newest().map(|name| name.as_deref().and_then(storage::serial_number).map_or(1, |last| last + 1));
        let least = match disks.are_several() {
            true => all_succeed(comm, disks.is_keeper().then(next_serial).transpose())?.into_iter().flatten().max(),
            false => None,
        };
        let draft = disks.by_keeper(|| storage.begin(&writer, least.unwrap_or(1), contents.steps))?;
        let file = shard_file(comm.rank());
        let path = storage.path(&draft.working_name).join(&file);
        let create = || storage.create(&draft, &file).map_err(DdpError::io("create", &path));
        let written = pieces.and_then(|pieces| write::write_shard(create()?, &path, pieces));
        let written = written.map(|entry| serde_json::to_string_pretty(&entry).expect("names and numbers are JSON"));
        let committed = all_succeed(comm, written).and_then(|shards| {
            for rank in (0..comm.world_size()).filter(|_| disks.are_several()) {
                let lacks = disks.is_keeper() && !disks.shares_disk_with(rank);
                disks.copy(&*storage, rank, (&draft.working_name, &shard_file(rank)), lacks.then_some(&draft))?;
            }
            disks.by_keeper(|| {
                storage.lock(&writer)?;
                write::write_manifest(&*storage, &draft, Manifest::text(&draft.name, contents, shards))?;
                storage.commit(&writer, &draft)
            })
        });
        if committed.is_err() && disks.is_keeper() {
            // If this fails too, the next save tries again.
            let _ = storage.discard(&draft);
        }
        committed?;
        disks.by_keeper(|| keep.map_or(Ok(()), |keep| storage.prune(keep.get())))
    }
}

fn copy_to_heap<B: Buffer>(Piece { name, region, start, values }: Piece<B>) -> Result<Piece<HostBuffer>> {
    let copy = HostBuffer::zeroed(values.element_type(), &[values.len()])?;
    values.read(|bytes| copy.write(|target| target.copy_from_slice(bytes)))??;
    Ok(Piece { name, region, start, values: copy })
}
