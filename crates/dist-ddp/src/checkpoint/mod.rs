//! Checkpoints that all ranks write together, and any number of ranks can read.

mod export;
mod folder;
mod manifest;
mod read;
mod write;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use dist_collectives::{Communicator, Pending};
use dist_transport::engine::warn;
pub use export::export_weights;
use manifest::Manifest;
pub(crate) use manifest::{Contents, TensorEntry, WEIGHTS};
use read::Checkpoint;

use crate::agree::{all_succeed, from_rank_zero, if_all_succeed};
use crate::{Buffer, HostBuffer, Memory, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are saved as they lie in memory");

/// Consecutive elements of a flattened tensor, from `start`.
pub(crate) struct Piece<B> {
    pub(crate) name: String,
    pub(crate) start: usize,
    pub(crate) values: B,
}

/// The folder of a run's checkpoints, which all ranks must see. `Ddp::save` and `Ddp::load` take it.
///
/// A checkpoint appears only once all of it is on the disk, so a kill or a full disk leaves the earlier ones usable.
/// One job at a time may save in a folder.
#[derive(Debug)]
pub struct Checkpoints {
    store: Store,
    comm: Communicator,
    in_background: bool,
    saving: Option<Pending<Result<()>>>,
}

#[derive(Clone, Debug)]
struct Store {
    folder: PathBuf,
    keep: Option<NonZeroUsize>,
}

impl Checkpoints {
    /// Checkpoints in `folder`, which the first save creates. Every rank makes one.
    ///
    /// To load an older checkpoint than the newest, name that checkpoint's own folder.
    pub fn new(comm: &Communicator, folder: impl Into<PathBuf>) -> Self {
        let store = Store { folder: folder.into(), keep: None };
        Self { store, comm: comm.duplicate(), in_background: false, saving: None }
    }

    /// After each save, deletes all but the newest `count` checkpoints. 0, the default, keeps all.
    #[must_use]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.store.keep = NonZeroUsize::new(count);
        self
    }

    /// Lets training go on during a save, at the price of a copy of what this rank writes.
    ///
    /// The next save, load or [`wait`](Self::wait) waits for it and returns its error.
    #[must_use]
    pub fn in_background(mut self, in_background: bool) -> Self {
        self.in_background = in_background;
        self
    }

    /// Waits until the save in the background, if there is one, is on the disk.
    pub fn wait(&mut self) -> Result<()> {
        self.saving.take().map_or(Ok(()), |saving| saving.wait()?)
    }

    pub(crate) fn check_can_save(&self) -> Result<()> {
        folder::check_can_save(&self.store.folder)
    }

    /// Saves and loads with the ranks of `comm` from now on. No save may be under way.
    pub(crate) fn reconnect(&mut self, comm: &Communicator) {
        self.comm = comm.duplicate();
    }

    pub(crate) fn save<B: Buffer>(&mut self, contents: Contents, pieces: Vec<Piece<B>>) -> Result<()> {
        self.wait()?;
        if !self.in_background {
            return self.store.save(&self.comm, contents, Ok(pieces));
        }
        let (store, copies) = (self.store.clone(), pieces.into_iter().map(copy_to_heap).collect());
        self.saving = Some(self.comm.submit(move |comm| Ok(store.save(comm, contents, copies))));
        Ok(())
    }

    /// The newest checkpoint. The ranks share the work of verifying it.
    pub(crate) fn open_newest(&mut self) -> Result<Option<Checkpoint>> {
        self.wait()?;
        let Some(name) = from_rank_zero(&self.comm, || folder::newest(&self.store.folder))? else { return Ok(None) };
        let path = self.store.folder.join(name);
        let verified = Manifest::read(&path).and_then(|manifest| {
            read::verify(&path, &manifest, self.comm.rank(), self.comm.world_size()).map(|()| manifest)
        });
        let manifest = if_all_succeed(&self.comm, verified)?;
        if_all_succeed(&self.comm, Checkpoint::open(&path, manifest)).map(Some)
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            // Nobody is left to return it to, and a lost checkpoint must not go unnoticed.
            warn(&format!("rank {} lost its last checkpoint: {error}", self.comm.job_rank()));
        }
    }
}

impl Store {
    fn save<B: Buffer>(&self, comm: &Communicator, contents: Contents, pieces: Result<Vec<Piece<B>>>) -> Result<()> {
        let generation = comm.membership().generation;
        let name = from_rank_zero(comm, || folder::begin(&self.folder, contents.steps, generation))?;
        let partial = folder::partial_path(&self.folder, &name, generation);
        let written = pieces.and_then(|pieces| write::write_shard(&folder::shard_path(&partial, comm.rank()), pieces));
        let committed = all_succeed(comm, written).and_then(|shards| {
            from_rank_zero(comm, || folder::commit(&self.folder, &name, &partial, &Manifest { contents, shards }))
        });
        if committed.is_err() && comm.rank() == 0 {
            // Gives a full disk its room back. If this fails too, the next save tries again.
            let _ = std::fs::remove_dir_all(&partial);
        }
        committed?;
        from_rank_zero(comm, || self.keep.map_or(Ok(()), |keep| folder::prune(&self.folder, keep.get())))
    }
}

fn copy_to_heap<B: Buffer>(Piece { name, start, values }: Piece<B>) -> Result<Piece<HostBuffer>> {
    let (element_type, len) = (values.element_type(), values.len());
    let copy = HostBuffer::new(Memory::zeros(element_type, &[len])?, element_type, len);
    values.read(|bytes| copy.write(|target| target.copy_from_slice(bytes)))??;
    Ok(Piece { name, start, values: copy })
}
