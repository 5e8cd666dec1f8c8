//! From a checkpoint to one file of weights.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use super::background::wait_for_saves;
use super::manifest::{TensorEntry, WEIGHTS};
use super::read::Checkpoint;
use super::storage::{self, sync_folder};
use super::write::TensorWriter;
use crate::random::unpredictable;
use crate::{DdpError, Result};

const CHUNK_BYTES: usize = 1 << 20;

/// Writes the weights of a checkpoint, or of the newest in a folder, to one safetensors file, under the model's names.
///
/// One process does this alone, in a megabyte of memory, once the saves that it has under way have ended. `file` is
/// replaced only when the new one is complete. It lacks what a checkpoint has [left out](super::Checkpoints::without_frozen).
pub fn export_weights(folder: impl AsRef<Path>, file: impl AsRef<Path>) -> Result<()> {
    let (folder, file) = (folder.as_ref(), file.as_ref());
    wait_for_saves(folder)?;
    let storage = storage::open(folder.to_owned());
    let name = storage.newest()?.ok_or_else(|| DdpError::bad_checkpoint(folder, "it has no checkpoint"))?;
    let checkpoint = Checkpoint::open(&storage, name, 0, 1)?;

    let mut tensors = Vec::new();
    for (source, entry) in &checkpoint.contents().tensors {
        let names = source.strip_prefix(WEIGHTS).into_iter().chain(entry.aliases.iter().map(String::as_str));
        tensors.extend(names.map(|name| (name, entry, source)));
    }
    tensors.sort_by_key(|(_, entry, _)| std::cmp::Reverse(entry.dtype.bitsize()));
    write_weights(file, tensors.iter().map(|&(name, entry, _)| (name, entry)), |writer| {
        let mut chunk = vec![0; CHUNK_BYTES];
        for (_, entry, source) in &tensors {
            let len = entry.bytes().unwrap_or(0);
            for start in (0..len).step_by(CHUNK_BYTES) {
                let chunk = &mut chunk[..CHUNK_BYTES.min(len - start)];
                checkpoint.read_bytes(source, start, chunk)?;
                writer.write(chunk)?;
            }
        }
        Ok(())
    })
}

/// Replaces `file` by one of these `tensors`, once `fill` has written all their bytes.
pub(crate) fn write_weights<'a>(
    file: &Path,
    tensors: impl Iterator<Item = (&'a str, &'a TensorEntry)>,
    fill: impl FnOnce(&mut TensorWriter) -> Result<()>,
) -> Result<()> {
    // Several ranks may be exporting to the same file.
    let partial = file.with_added_extension(format!("{:08x}.partial", unpredictable() as u32));
    let write = || {
        let sink = Box::new(BufWriter::new(File::create_new(&partial).map_err(DdpError::io("create", file))?));
        // Python's loaders refuse a file without it.
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        let mut writer = TensorWriter::new(sink, file, tensors, Some(metadata))?;
        fill(&mut writer)?;
        writer.finish()?;
        fs::rename(&partial, file).map_err(DdpError::io("write", file))
    };
    // The first error is the one to report.
    write().inspect_err(|_| drop(fs::remove_file(&partial)))?;
    file.parent().map_or(Ok(()), sync_folder)
}
