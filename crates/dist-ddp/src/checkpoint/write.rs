//! Writing safetensors files one tensor at a time, durably.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use safetensors::Dtype;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::Piece;
use super::manifest::{MANIFEST, ShardEntry, TensorEntry};
use super::storage::{Draft, Sink, Storage};
use crate::{Buffer, DdpError, Result};

pub(crate) struct TensorWriter<'a> {
    sink: Box<dyn Sink>,
    path: &'a Path,
    checksum: crc32fast::Hasher,
    bytes: u64,
}

impl<'a> TensorWriter<'a> {
    /// Writes the header. The tensors' bytes must follow in the same order: the widest type first, to keep all aligned.
    pub(super) fn new<'t>(
        sink: Box<dyn Sink>,
        path: &'a Path,
        tensors: impl Iterator<Item = (&'t str, &'t TensorEntry)>,
        metadata: Option<HashMap<String, String>>,
    ) -> Result<Self> {
        let header = header(tensors, metadata).map_err(DdpError::io("write", path))?;
        let mut writer = Self { sink, path, checksum: crc32fast::Hasher::new(), bytes: 0 };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        self.bytes += bytes.len() as u64;
        self.sink.write_all(bytes).map_err(DdpError::io("write", self.path))
    }

    /// Waits until the file is on the disk, and gives its length and checksum.
    pub(super) fn finish(self) -> Result<(u64, u32)> {
        self.sink.finish().map_err(DdpError::io("write", self.path))?;
        Ok((self.bytes, self.checksum.finalize()))
    }
}

fn header<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a TensorEntry)>,
    metadata: Option<HashMap<String, String>>,
) -> io::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Info<'a> {
        dtype: Dtype,
        shape: &'a [usize],
        data_offsets: (usize, usize),
    }
    let (mut json, mut end) = (serde_json::Serializer::new(Vec::new()), 0usize);
    let mut map = json.serialize_map(None)?;
    metadata.map(|metadata| map.serialize_entry("__metadata__", &metadata)).transpose()?;
    for (name, entry) in tensors {
        let start = end;
        end = entry.bytes().and_then(|bytes| start.checked_add(bytes)).ok_or(io::ErrorKind::FileTooLarge)?;
        map.serialize_entry(name, &Info { dtype: entry.dtype, shape: &entry.shape, data_offsets: (start, end) })?;
    }
    map.end()?;
    let mut header = json.into_inner();
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

pub(super) fn write_manifest(storage: &dyn Storage, draft: &Draft, text: io::Result<String>) -> Result<()> {
    let path = storage.path(&draft.working_name).join(MANIFEST);
    let mut sink = storage.create(draft, MANIFEST).map_err(DdpError::io("create", &path))?;
    let written = text.and_then(|text| sink.write_all(text.as_bytes())).and_then(|()| sink.finish());
    written.map_err(DdpError::io("write", &path))
}

/// Writes one rank's pieces.
pub(super) fn write_shard<B: Buffer>(
    sink: Box<dyn Sink>,
    path: &Path,
    mut pieces: Vec<Piece<B>>,
) -> Result<ShardEntry> {
    pieces.retain(|piece| piece.values.len() > 0);
    pieces.sort_by_key(|piece| std::cmp::Reverse(piece.values.element_type().size()));
    let entry = |piece: &Piece<B>| TensorEntry::new(piece.values.element_type(), vec![piece.values.len()], Vec::new());
    let entries = pieces.iter().map(entry).collect::<Result<Vec<_>>>()?;

    let mut writer = TensorWriter::new(sink, path, pieces.iter().map(|piece| piece.name.as_str()).zip(&entries), None)?;
    pieces.iter().try_for_each(|piece| piece.values.read(|bytes| writer.write(bytes))?)?;
    let (bytes, crc32) = writer.finish()?;
    let boxes = pieces.iter().filter_map(|piece| Some((piece.name.clone(), piece.region.clone()?))).collect();
    Ok(ShardEntry { bytes, crc32, boxes, starts: pieces.into_iter().map(|piece| (piece.name, piece.start)).collect() })
}
