//! The text to learn from.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use dist::Communicator;
use dist::ddp::{DdpError, rank_zero_first};

/// Gives every rank the bytes of `file`. Only rank 0 reads it, so it may be a pipe, or lie on one host only.
///
/// A process that joins later must read it for itself, since the others are busy training. So must all after a loss.
pub(crate) fn load(comm: &Communicator, file: Option<&Path>, min_len: usize) -> Result<Vec<u8>> {
    if comm.membership().generation > 0 {
        return read(file, min_len);
    }
    let (mut own, mut text) = (Vec::new(), Vec::new());
    let read_first = || if comm.rank() == 0 { read(file, min_len).map(|read| own = read) } else { Ok(()) };
    let shared = rank_zero_first(comm, read_first)
        .and_then(|()| comm.all_gather_uneven(&own, &mut text).map_err(|error| DdpError::from(error).into()));
    match shared {
        Err(error) if !error.downcast_ref().is_some_and(DdpError::is_survivable) => Err(error),
        Err(_) if own.is_empty() => read(file, min_len),
        Err(_) => Ok(own),
        Ok(_) => Ok(text),
    }
}

/// One row of `len` bytes from each of `starts`.
pub(crate) fn batch(text: &[u8], starts: &[usize], len: usize, device: &Device) -> Result<Tensor> {
    let tokens = starts.iter().flat_map(|&start| &text[start..start + len]).map(|&byte| u32::from(byte));
    Ok(Tensor::from_vec(tokens.collect(), (starts.len(), len), device)?)
}

fn read(file: Option<&Path>, min_len: usize) -> Result<Vec<u8>> {
    let (path, text) = match file {
        Some(file) => (file, fs::read(file)),
        None => {
            let repository = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
            (repository, docs_and_source(repository))
        }
    };
    let text = text.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    ensure!(!text.is_empty(), "{} is empty", path.display());
    ensure!(
        text.len() >= min_len,
        "{} is too short: it has {} bytes of the {min_len} needed",
        path.display(),
        text.len()
    );
    Ok(text)
}

fn docs_and_source(repository: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for top in ["README.md", "docs", "crates"] {
        append(&repository.join(top), &mut text)?;
    }
    Ok(text)
}

fn append(path: &Path, text: &mut Vec<u8>) -> io::Result<()> {
    if path.is_dir() {
        let mut children = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?;
        children.sort();
        children.iter().try_for_each(|child| append(child, text))?;
    } else if path.is_file() && path.extension().is_some_and(|ending| ending == "md" || ending == "rs") {
        text.extend(fs::read(path)?);
    }
    Ok(())
}
