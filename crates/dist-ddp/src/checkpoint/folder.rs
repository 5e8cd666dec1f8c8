//! The folder that holds a run's checkpoints. Only rank 0 changes it.
//!
//! A checkpoint is written under a name that ends in `.partial`, and renamed when all of it is on the disk. It gets
//! that ending back before it is deleted. So whatever has a finished name is complete, whenever the job was killed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::manifest::Manifest;
use super::write::sync_folder;
use crate::{DdpError, Result};

const PARTIAL: &str = "partial";

pub(super) fn shard_path(checkpoint: &Path, rank: usize) -> PathBuf {
    checkpoint.join(format!("rank-{rank}.safetensors"))
}

pub(super) fn partial_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(name).with_extension(PARTIAL)
}

/// The serial number in a name like `000003-step-1500`. Steps would not do, since a run can go back or save twice.
fn serial_number(name: &str) -> Option<u64> {
    let (serial, step) = name.split_once("-step-")?;
    step.parse::<u64>().ok().and(serial.parse().ok())
}

/// The names in `folder`, which need not exist.
fn list(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let names: Vec<_> = match names {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(DdpError::io("list", folder))?,
    };
    Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect())
}

/// The complete checkpoints' names, oldest first.
fn complete(folder: &Path) -> Result<Vec<String>> {
    let mut names = list(folder)?;
    names.retain(|name| serial_number(name).is_some());
    names.sort_by_key(|name| serial_number(name));
    Ok(names)
}

/// The newest checkpoint's name, which is empty if `folder` is itself a checkpoint.
pub(super) fn newest(folder: &Path) -> Result<Option<String>> {
    if is_checkpoint(folder) { Ok(Some(String::new())) } else { Ok(complete(folder)?.pop()) }
}

/// Also one that lacks files, or is missing: that must be refused, not taken for a run that has yet to save.
fn is_checkpoint(folder: &Path) -> bool {
    let has_its_name = folder.file_name().and_then(|name| serial_number(name.to_str()?)).is_some();
    has_its_name || (0..2).any(|rank| shard_path(folder, rank).exists())
}

/// Clears away what killed jobs left, makes the next checkpoint's partial folder, and gives its finished name.
pub(super) fn begin(folder: &Path, steps: u64) -> Result<String> {
    if is_checkpoint(folder) {
        let reason = format!("{} is one checkpoint, not a folder to save checkpoints in", folder.display());
        return Err(DdpError::invalid(reason));
    }
    for name in list(folder)? {
        if name.rsplit_once('.').is_some_and(|(stem, ending)| ending == PARTIAL && serial_number(stem).is_some()) {
            remove(&folder.join(name))?;
        }
    }
    let serial = complete(folder)?.last().and_then(|name| serial_number(name)).map_or(1, |last| last.saturating_add(1));
    let name = format!("{serial:06}-step-{steps}");
    let partial = partial_path(folder, &name);
    let missing: Vec<_> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(&partial).map_err(DdpError::io("create", &partial))?;
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)?;
    Ok(name)
}

/// Makes a partial checkpoint, whose shards are on the disk, the newest complete one.
pub(super) fn commit(folder: &Path, name: &str, manifest: &Manifest) -> Result<()> {
    let partial = partial_path(folder, name);
    manifest.write(&partial)?;
    sync_folder(&partial)?;
    fs::rename(&partial, folder.join(name)).map_err(DdpError::io("rename", &partial))?;
    sync_folder(folder)
}

/// Deletes all but the newest `keep` checkpoints.
pub(super) fn prune(folder: &Path, keep: usize) -> Result<()> {
    for name in complete(folder)?.iter().rev().skip(keep) {
        let (old, partial) = (folder.join(name), partial_path(folder, name));
        fs::rename(&old, &partial).map_err(DdpError::io("rename", &old))?;
        sync_folder(folder)?;
        remove(&partial)?;
    }
    Ok(())
}

pub(super) fn remove(checkpoint: &Path) -> Result<()> {
    fs::remove_dir_all(checkpoint).map_err(DdpError::io("remove", checkpoint))
}
