//! Reading any stretch of any tensor out of a checkpoint, straight into its place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use super::Piece;
use super::folder::shard_path;
use super::manifest::{Contents, Manifest, ShardEntry};
use crate::{Buffer, DdpError, Result};

/// A checkpoint whose shards have the right checksums and cover each tensor exactly.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    contents: Contents,
    /// Each tensor's stretches, in order.
    stretches: HashMap<String, Vec<Stretch>>,
}

/// Where some bytes of a tensor lie.
struct Stretch {
    in_tensor: Range<usize>,
    shard: usize,
    offset: u64,
}

/// Checks the length and the checksum of every `step`th shard from `first`.
pub(super) fn verify(folder: &Path, manifest: &Manifest, first: usize, step: usize) -> Result<()> {
    manifest.shards.iter().enumerate().skip(first).step_by(step).try_for_each(|(shard, entry)| {
        let path = shard_path(folder, shard);
        verify_shard(&path, entry).map_err(|error| DdpError::bad_checkpoint(&path, error))
    })
}

fn verify_shard(path: &Path, entry: &ShardEntry) -> io::Result<()> {
    let file = File::open(path)?;
    let bytes = file.metadata()?.len();
    if bytes != entry.bytes {
        return Err(io::Error::other(format!("it has {bytes} bytes, but was saved with {}", entry.bytes)));
    }
    let (mut reader, mut checksum) = (BufReader::with_capacity(1 << 18, file), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = reader.fill_buf()? {
        checksum.update(chunk);
        let len = chunk.len();
        reader.consume(len);
    }
    if checksum.finalize() != entry.crc32 {
        return Err(io::Error::other("it was altered: its checksum is wrong"));
    }
    Ok(())
}

/// A shard's header, and where its data starts.
fn read_header(path: &Path) -> io::Result<(Metadata, u64)> {
    let (mut file, mut len) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    let header: Metadata = serde_json::from_reader(BufReader::new((&file).take(len)))?;
    let data_start = len.saturating_add(8);
    if data_start.checked_add(header.data_len() as u64) != Some(file.metadata()?.len()) {
        return Err(io::Error::other("its header does not fit its length"));
    }
    Ok((header, data_start))
}

impl Checkpoint {
    /// Finds all pieces in shards that have been verified.
    pub(super) fn open(folder: &Path, Manifest { contents, shards }: Manifest) -> Result<Self> {
        let mut stretches: HashMap<_, Vec<Stretch>> =
            contents.tensors.keys().map(|n| (n.clone(), Vec::new())).collect();
        for (shard, entry) in shards.iter().enumerate() {
            let path = shard_path(folder, shard);
            let (header, data_start) = read_header(&path).map_err(|error| DdpError::bad_checkpoint(&path, error))?;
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
        Ok(Self { folder: folder.to_owned(), contents, stretches })
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.contents
    }

    pub(crate) fn refuse(&self, reason: String) -> DdpError {
        DdpError::bad_checkpoint(&self.folder, reason)
    }

    /// Fills pieces of tensors that the checkpoint has, with the same type and shape.
    pub(crate) fn read<B: Buffer>(&self, pieces: &[Piece<B>]) -> Result<()> {
        pieces.iter().try_for_each(|Piece { name, start, values }| {
            values.write(|bytes| self.read_bytes(name, start * values.element_type().size(), bytes))?
        })
    }

    pub(super) fn read_bytes(&self, name: &str, start: usize, target: &mut [u8]) -> Result<()> {
        for Stretch { in_tensor, shard, offset } in &self.stretches[name] {
            let (from, to) = (in_tensor.start.max(start), in_tensor.end.min(start + target.len()));
            if from < to {
                let (path, offset) = (shard_path(&self.folder, *shard), offset + (from - in_tensor.start) as u64);
                let read = File::open(&path)
                    .and_then(|file| file.read_exact_at(&mut target[from - start..to - start], offset));
                read.map_err(DdpError::io("read", &path))?;
            }
        }
        Ok(())
    }
}
