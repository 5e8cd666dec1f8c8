//! From a checkpoint to one file of weights.

use std::fs;
use std::path::Path;

use super::folder;
use super::manifest::{Manifest, WEIGHTS};
use super::read::{Checkpoint, verify};
use super::write::{TensorWriter, sync_folder};
use crate::{DdpError, Result};

const CHUNK_BYTES: usize = 1 << 20;

/// Writes the weights of a checkpoint, or of the newest in a folder, to one safetensors file, under the model's names.
///
/// One process does this alone, in a megabyte of memory. `file` is replaced only once the new one is complete.
pub fn export_weights(folder: impl AsRef<Path>, file: impl AsRef<Path>) -> Result<()> {
    let (checkpoints, file) = (folder.as_ref(), file.as_ref());
    let name =
        folder::newest(checkpoints)?.ok_or_else(|| DdpError::bad_checkpoint(checkpoints, "it has no checkpoint"))?;
    let source = checkpoints.join(name);
    let manifest = Manifest::read(&source)?;
    verify(&source, &manifest, 0, 1)?;
    let checkpoint = Checkpoint::open(&source, manifest)?;

    let partial = file.with_added_extension("partial");
    let written =
        write(&checkpoint, &partial).and_then(|()| fs::rename(&partial, file).map_err(DdpError::io("write", file)));
    if written.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&partial);
    }
    written?;
    file.parent().map_or(Ok(()), sync_folder)
}

fn write(checkpoint: &Checkpoint, file: &Path) -> Result<()> {
    let mut tensors = Vec::new();
    for (source, entry) in &checkpoint.contents().tensors {
        let names = source.strip_prefix(WEIGHTS).into_iter().chain(entry.aliases.iter().map(String::as_str));
        tensors.extend(names.map(|name| (name, entry, source)));
    }
    tensors.sort_by_key(|(_, entry, _)| std::cmp::Reverse(entry.dtype.bitsize()));

    let mut writer = TensorWriter::create(file, tensors.iter().map(|&(name, entry, _)| (name, entry)))?;
    let mut chunk = vec![0; CHUNK_BYTES];
    for (_, entry, source) in tensors {
        let len = entry.bytes().unwrap_or(0);
        for start in (0..len).step_by(CHUNK_BYTES) {
            let chunk = &mut chunk[..CHUNK_BYTES.min(len - start)];
            checkpoint.read_bytes(source, start, chunk)?;
            writer.write(chunk)?;
        }
    }
    writer.finish().map(drop)
}
