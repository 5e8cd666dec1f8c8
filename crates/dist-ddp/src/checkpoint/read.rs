//! Reading any stretch of any tensor out of a checkpoint, straight into its place.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::tensor::Metadata;

use super::Piece;
use super::manifest::{Contents, MANIFEST, Manifest, ShardEntry, shard_file};
use super::storage::{Source, Storage};
use crate::{Buffer, DdpError, Result};

/// A checkpoint may have more shards than a process may have open files.
const MOST_OPEN: usize = 64;

/// A checkpoint whose shards cover each tensor exactly.
pub(crate) struct Checkpoint {
    storage: Arc<dyn Storage>,
    name: String,
    contents: Contents,
    /// Each tensor's stretches, in order.
    stretches: HashMap<String, Vec<Stretch>>,
    open: RefCell<HashMap<usize, Box<dyn Source>>>,
}

/// Where some bytes of a tensor lie.
struct Stretch {
    in_tensor: Range<usize>,
    shard: usize,
    offset: u64,
}

fn read_manifest(source: &dyn Source) -> io::Result<Manifest> {
    let mut bytes = vec![0; source.len()? as usize];
    source.read_at(&mut bytes, 0)?;
    Manifest::from_text(str::from_utf8(&bytes).map_err(io::Error::other)?)
}

fn verify(source: &dyn Source, entry: &ShardEntry) -> io::Result<()> {
    const CHUNK: u64 = 1 << 18;
    let bytes = source.len()?;
    if bytes != entry.bytes {
        return Err(io::Error::other(format!("it has {bytes} bytes, but was saved with {}", entry.bytes)));
    }
    let (mut chunk, mut checksum) = (vec![0; CHUNK as usize], crc32fast::Hasher::new());
    for offset in (0..bytes).step_by(CHUNK as usize) {
        let chunk = &mut chunk[..CHUNK.min(bytes - offset) as usize];
        source.read_at(chunk, offset)?;
        checksum.update(chunk);
    }
    if checksum.finalize() != entry.crc32 {
        return Err(io::Error::other("it was altered: its checksum is wrong"));
    }
    Ok(())
}

/// A shard's header, and where its data starts.
fn read_header(source: &dyn Source) -> io::Result<(Metadata, u64)> {
    let (mut len, bytes) = ([0; 8], source.len()?);
    let misfit = || io::Error::other("its header does not fit its length");
    source.read_at(&mut len, 0)?;
    let data_start = u64::from_le_bytes(len).checked_add(8).filter(|start| *start <= bytes).ok_or_else(misfit)?;
    let mut json = vec![0; data_start as usize - 8];
    source.read_at(&mut json, 8)?;
    let header: Metadata = serde_json::from_slice(&json)?;
    if header.data_len() as u64 == bytes - data_start { Ok((header, data_start)) } else { Err(misfit()) }
}

impl Checkpoint {
    /// Finds all pieces. Of the shards, it verifies every `step`th from `first`, and other ranks the rest.
    pub(super) fn open(storage: &Arc<dyn Storage>, name: String, first: usize, step: usize) -> Result<Self> {
        let folder = &storage.path(&name);
        let manifest = storage.open(&name, MANIFEST).and_then(|source| read_manifest(&*source));
        let Manifest { contents, shards } =
            manifest.map_err(|error| DdpError::bad_checkpoint(&folder.join(MANIFEST), error))?;
        for (file, entry) in
            shards.iter().enumerate().skip(first).step_by(step).map(|(n, entry)| (shard_file(n), entry))
        {
            let verified = storage.open(&name, &file).and_then(|source| verify(&*source, entry));
            verified.map_err(|error| DdpError::bad_checkpoint(&folder.join(file), error))?;
        }

        let mut stretches: HashMap<_, Vec<Stretch>> =
            contents.tensors.keys().map(|n| (n.clone(), Vec::new())).collect();
        for (shard, entry) in shards.iter().enumerate() {
            let path = folder.join(shard_file(shard));
            // Where a header is unreadable, the checksum tells better why.
            let header = storage.open(&name, &shard_file(shard));
            let header = header.and_then(|it| read_header(&*it).or_else(|error| verify(&*it, entry).and(Err(error))));
            let (header, data_start) = header.map_err(|error| DdpError::bad_checkpoint(&path, error))?;
            for (name, start) in &entry.starts {
                let mut add = || {
                    let (tensor, found) = (contents.tensors.get(name)?, stretches.get_mut(name)?);
                    let (from, to) = header.info(name).filter(|info| info.dtype == tensor.dtype)?.data_offsets;
                    let start = start.checked_mul(tensor.dtype.bitsize() / 8)?;
                    let in_tensor = start..start.checked_add(to - from)?;
                    found.push(Stretch { in_tensor, shard, offset: data_start + from as u64 });
                    Some(())
                };
                add().ok_or_else(|| {
                    DdpError::bad_checkpoint(&path, format!("its `{name}` does not fit the manifest"))
                })?;
            }
        }
        for (name, found) in &mut stretches {
            found.sort_by_key(|stretch| stretch.in_tensor.start);
            let end = found.iter().try_fold(0, |end, next| (next.in_tensor.start == end).then_some(next.in_tensor.end));
            if end.is_none() || end != contents.tensors[name].bytes() {
                return Err(DdpError::bad_checkpoint(folder, format!("its shards do not add up to `{name}`")));
            }
        }
        Ok(Self { storage: storage.clone(), name, contents, stretches, open: RefCell::default() })
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.contents
    }

    fn path(&self) -> PathBuf {
        self.storage.path(&self.name)
    }

    pub(crate) fn refuse(&self, reason: String) -> DdpError {
        DdpError::bad_checkpoint(&self.path(), reason)
    }

    /// Fills pieces of tensors that the checkpoint has, with the same type and shape.
    pub(crate) fn read<B: Buffer>(&self, pieces: &[Piece<B>]) -> Result<()> {
        pieces.iter().try_for_each(|Piece { name, start, values }| {
            values.write(|bytes| self.read_bytes(name, start * values.element_type().size(), bytes))?
        })
    }

    pub(super) fn read_bytes(&self, name: &str, start: usize, target: &mut [u8]) -> Result<()> {
        let (stretches, end) = (&self.stretches[name], start + target.len());
        let skipped = stretches.partition_point(|stretch| stretch.in_tensor.end <= start);
        for Stretch { in_tensor, shard, offset } in stretches[skipped..].iter().take_while(|s| s.in_tensor.start < end)
        {
            let (from, to) = (in_tensor.start.max(start), in_tensor.end.min(end));
            let read =
                self.read_at(*shard, &mut target[from - start..to - start], offset + (from - in_tensor.start) as u64);
            read.map_err(|error| DdpError::io("read", &self.path().join(shard_file(*shard)))(error))?;
        }
        Ok(())
    }

    fn read_at(&self, shard: usize, target: &mut [u8], offset: u64) -> io::Result<()> {
        let mut open = self.open.borrow_mut();
        if let Some(source) = open.get(&shard) {
            return source.read_at(target, offset);
        }
        let source = self.storage.open(&self.name, &shard_file(shard))?;
        source.read_at(target, offset)?;
        if open.len() < MOST_OPEN {
            open.insert(shard, source);
        }
        Ok(())
    }
}
