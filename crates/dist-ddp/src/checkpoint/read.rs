//! Reading any stretch of any tensor out of a checkpoint, straight into its place.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::Dtype;
use serde::Deserialize;

use super::Piece;
use super::manifest::{Contents, MANIFEST, Manifest, ShardEntry, shard_file};
use super::storage::{Source, Storage};
use crate::layout::Region;
use crate::{Buffer, DdpError, Result};

/// A checkpoint may have more shards than a process may have open files.
const MOST_OPEN: usize = 64;
/// Small pieces are mostly read in the order in which they were written, so this much is read at once.
const READ_AHEAD: usize = 1 << 14;

/// A checkpoint whose shards cover each tensor exactly.
pub(crate) struct Checkpoint {
    storage: Arc<dyn Storage>,
    name: String,
    contents: Contents,
    /// Each tensor's stretches, in order.
    stretches: HashMap<String, Vec<Stretch>>,
    open: RefCell<HashMap<usize, OpenShard>>,
}

struct OpenShard {
    source: Box<dyn Source>,
    /// Some of its bytes, and where they start.
    buffer: Vec<u8>,
    start: u64,
}

impl OpenShard {
    fn read_at(&mut self, target: &mut [u8], offset: u64) -> io::Result<()> {
        if target.len() > READ_AHEAD / 8 {
            return self.source.read_at(target, offset);
        }
        if offset < self.start || offset + target.len() as u64 > self.start + self.buffer.len() as u64 {
            let len = self.source.len()?.saturating_sub(offset).clamp(target.len() as u64, READ_AHEAD as u64);
            let mut buffer = vec![0; len as usize];
            self.source.read_at(&mut buffer, offset)?;
            (self.buffer, self.start) = (buffer, offset);
        }
        target.copy_from_slice(&self.buffer[(offset - self.start) as usize..][..target.len()]);
        Ok(())
    }
}

/// An entry of a safetensors header. That crate's own type takes several times as long to parse.
#[derive(Deserialize)]
struct HeaderEntry {
    /// `None` in the entry for metadata.
    dtype: Option<Dtype>,
    #[serde(default)]
    data_offsets: (usize, usize),
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Where some bytes of a tensor lie.
struct Stretch {
    in_tensor: Range<usize>,
    shard: usize,
    offset: u64,
}

pub(super) fn read_text(source: &dyn Source) -> io::Result<String> {
    let mut bytes = vec![0; source.len()? as usize];
    source.read_at(&mut bytes, 0)?;
    String::from_utf8(bytes).map_err(io::Error::other)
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

/// A shard's header, which it reads into `json`, and where its data starts.
fn read_header<'a>(source: &dyn Source, json: &'a mut Vec<u8>) -> io::Result<(HashMap<Name<'a>, HeaderEntry>, u64)> {
    let (mut len, bytes) = ([0; 8], source.len()?);
    let misfit = || io::Error::other("its header does not fit its length");
    source.read_at(&mut len, 0)?;
    let data_start = u64::from_le_bytes(len).checked_add(8).filter(|start| *start <= bytes).ok_or_else(misfit)?;
    json.resize(data_start as usize - 8, 0);
    source.read_at(json, 8)?;
    let header: HashMap<Name, HeaderEntry> = serde_json::from_slice(json)?;
    let end = header.values().map(|entry| entry.data_offsets.1).max().unwrap_or(0);
    if end as u64 == bytes - data_start { Ok((header, data_start)) } else { Err(misfit()) }
}

impl Checkpoint {
    /// Finds all pieces. Of the shards, it verifies every `step`th from `first`, and other ranks the rest.
    pub(super) fn open(storage: &Arc<dyn Storage>, name: String, first: usize, step: usize) -> Result<Self> {
        let folder = &storage.path(&name);
        let manifest = storage.open(&name, MANIFEST).and_then(|source| Manifest::from_text(&read_text(&*source)?));
        let Manifest { contents, shards } =
            manifest.map_err(|error| DdpError::bad_checkpoint(&folder.join(MANIFEST), error))?;
        for (file, entry) in
            shards.iter().enumerate().skip(first).step_by(step).map(|(n, entry)| (shard_file(n), entry))
        {
            let verified = storage.open(&name, &file).and_then(|source| verify(&*source, entry));
            verified.map_err(|error| DdpError::bad_checkpoint(&folder.join(file), error))?;
        }

        let mut found: HashMap<_, _> = contents.tensors.iter().map(|(name, it)| (name, (it, Vec::new()))).collect();
        for (shard, entry) in shards.iter().enumerate() {
            let (path, mut json) = (folder.join(shard_file(shard)), Vec::new());
            // Where a header is unreadable, the checksum tells better why.
            let header = storage.open(&name, &shard_file(shard)).and_then(|source| {
                read_header(&*source, &mut json).or_else(|error| verify(&*source, entry).and(Err(error)))
            });
            let (header, data_start) = header.map_err(|error| DdpError::bad_checkpoint(&path, error))?;
            for (name, start) in &entry.starts {
                let mut add = || {
                    let (tensor, stretches) = found.get_mut(name)?;
                    let (from, to) =
                        header.get(&Name(name.into())).filter(|it| it.dtype == Some(tensor.dtype))?.data_offsets;
                    let (size, bytes) =
                        (Some(tensor.dtype.bitsize() / 8).filter(|size| *size > 0)?, to.checked_sub(from)?);
                    let (all, end) = (Region::all(&tensor.shape), start.checked_add(bytes / size)?);
                    let region = entry.boxes.get(name).unwrap_or(&all);
                    tensor.bytes().filter(|_| bytes.is_multiple_of(size) && region.fits(&tensor.shape, end))?;
                    stretches.extend(region.runs(&tensor.shape, *start..end).map(|(place, run)| Stretch {
                        in_tensor: place * size..(place + run.len()) * size,
                        shard,
                        offset: data_start + (from + (run.start - start) * size) as u64,
                    }));
                    Some(())
                };
                add().ok_or_else(|| {
                    DdpError::bad_checkpoint(&path, format!("its `{name}` does not fit the manifest"))
                })?;
            }
        }
        let mut stretches = HashMap::with_capacity(found.len());
        for (name, (tensor, mut own)) in found {
            own.sort_by_key(|stretch| stretch.in_tensor.start);
            let end = own.iter().try_fold(0, |end, next| (next.in_tensor.start == end).then_some(next.in_tensor.end));
            if end.is_none() || end != tensor.bytes() {
                return Err(DdpError::bad_checkpoint(folder, format!("its shards do not add up to `{name}`")));
            }
            stretches.insert(name.clone(), own);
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
        pieces.iter().try_for_each(|Piece { name, region, start, values }| {
            let (whole, size) = (&self.contents.tensors[name].shape, values.element_type().size());
            let region = region.clone().unwrap_or_else(|| Region::all(whole));
            values.write(|bytes| {
                region.runs(whole, *start..start + values.len()).try_for_each(|(place, run)| {
                    self.read_bytes(name, place * size, &mut bytes[(run.start - start) * size..][..run.len() * size])
                })
            })?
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
        if let Some(source) = open.get_mut(&shard) {
            return source.read_at(target, offset);
        }
        let source = self.storage.open(&self.name, &shard_file(shard))?;
        source.read_at(target, offset)?;
        if open.len() < MOST_OPEN {
            open.insert(shard, OpenShard { source, buffer: Vec::new(), start: 0 });
        }
        Ok(())
    }
}
