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

/// Each generation of a job has a name of its own, because a rank that was put out may wake and go on writing.
pub(super) fn partial_path(folder: &Path, name: &str, generation: u64) -> PathBuf {
    folder.join(format!("{name}.{generation}.{PARTIAL}"))
}

/// The serial number and the generation of a partial checkpoint.
fn parse_partial(name: &str) -> Option<(u64, u64)> {
    let (finished, rest) = name.strip_suffix(PARTIAL)?.split_once('.')?;
    Some((serial_number(finished)?, rest.trim_end_matches('.').parse().unwrap_or(0)))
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

pub(super) fn check_can_save(folder: &Path) -> Result<()> {
    if is_checkpoint(folder) {
        let reason = format!("{} is one checkpoint, not a folder to save checkpoints in", folder.display());
        return Err(DdpError::invalid(reason));
    }
    Ok(())
}

/// Clears away what killed jobs left, makes the next checkpoint's partial folder, and gives its finished name.
pub(super) fn begin(folder: &Path, steps: u64, generation: u64) -> Result<String> {
    check_can_save(folder)?;
    let next_serial = || -> Result<u64> {
        Ok(complete(folder)?.last().and_then(|name| serial_number(name)).map_or(1, |last| last.saturating_add(1)))
    };
    let next = next_serial()?;
    // If this rank has been put out, a later generation is saving here.
    let is_left_over = |(serial, of)| serial < next || of <= generation;
    for name in list(folder)?.iter().filter(|name| parse_partial(name).is_some_and(is_left_over)) {
        // What cannot be removed now does no harm, and the next save tries again.
        let _ = discard(folder, name);
    }
    let name = format!("{:06}-step-{steps}", next_serial()?);
    let partial = partial_path(folder, &name, generation);
    let missing: Vec<_> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(&partial).map_err(DdpError::io("create", &partial))?;
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)?;
    Ok(name)
}

/// Makes a partial checkpoint, whose shards are on the disk, the newest complete one.
pub(super) fn commit(folder: &Path, name: &str, partial: &Path, manifest: &Manifest) -> Result<()> {
    manifest.write(partial)?;
    sync_folder(partial)?;
    fs::rename(partial, folder.join(name)).map_err(DdpError::io("rename", partial))?;
    sync_folder(folder)
}

/// Deletes all but the newest `keep` checkpoints.
pub(super) fn prune(folder: &Path, keep: usize) -> Result<()> {
    complete(folder)?.iter().rev().skip(keep).try_for_each(|name| discard(folder, name))
}

/// Deletes a checkpoint, unless another rank is first. It is renamed first, so that nobody can load or finish it.
fn discard(folder: &Path, name: &str) -> Result<()> {
    let (old, finished) = (folder.join(name), name.split_once('.').map_or(name, |(finished, _)| finished));
    let doomed = folder.join(finished).with_extension(PARTIAL);
    let unless_gone = |outcome: io::Result<()>| match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.map_err(DdpError::io("remove", &old)),
    };
    unless_gone(fs::rename(&old, &doomed))?;
    sync_folder(folder)?;
    unless_gone(fs::remove_dir_all(&doomed))
}
