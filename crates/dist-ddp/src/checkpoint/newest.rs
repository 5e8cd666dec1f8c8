//! Finding the newest checkpoint, and bringing it to the disks that lack it.

use std::sync::Arc;

use dist_collectives::Communicator;
use serde::{Deserialize, Serialize};

use super::disks::{Disks, first_ranks};
use super::manifest::{MANIFEST, Manifest, shard_file};
use super::read::{Checkpoint, read_text};
use super::storage::{Storage, Writer, serial_number};
use super::write::write_manifest;
use crate::agree::{all_succeed, from_rank_zero, if_all_succeed};
use crate::{DdpError, Result};

/// A disk's newest checkpoint.
#[derive(Clone, Serialize, Deserialize)]
struct Found {
    name: String,
    /// Of its manifest but for the name, which tells the same checkpoint on another disk.
    crc32: u32,
}

/// The ranks of each disk share the work of verifying it. Collective.
pub(super) fn open(comm: &Communicator, storage: &Arc<dyn Storage>, writer: &Writer) -> Result<Option<Checkpoint>> {
    let firsts = first_ranks(comm);
    if firsts.len() == 1 || storage.is_shared() {
        let Some(name) = from_rank_zero(comm, || storage.newest())? else { return Ok(None) };
        return if_all_succeed(comm, Checkpoint::open(storage, name, comm.rank(), comm.world_size())).map(Some);
    }
    let text = |name: &str| {
        let text = storage.open(name, MANIFEST).and_then(|source| read_text(&*source));
        text.map_err(|error| DdpError::bad_checkpoint(&storage.path(name).join(MANIFEST), error))
    };
    let describe = |name: String| Ok(Found { crc32: Manifest::checksum_of(&text(&name)?), name });
    let own = if firsts.contains(&comm.rank()) { storage.newest() } else { Ok(None) };
    let found = all_succeed(comm, own.and_then(|name| name.map(describe).transpose()))?;
    let ranked = found.iter().enumerate().rev().filter_map(|(rank, found)| Some((rank, found.as_ref()?)));
    let Some((from, newest)) = ranked.max_by_key(|(_, found)| serial_number(&found.name)) else { return Ok(None) };

    let disks = Disks::find(comm, &**storage)?;
    let mut name = found[disks.keeper()].clone().filter(|own| own.crc32 == newest.crc32).map(|own| own.name);
    if comm.all_gather_values(&name.is_none())?.contains(&true) {
        let manifest = all_succeed(comm, (comm.rank() == from).then(|| text(&newest.name)).transpose())?;
        let manifest = manifest.into_iter().flatten().next().unwrap_or_default();
        let Manifest { contents, shards } = Manifest::from_text(&manifest)
            .map_err(|error| DdpError::bad_checkpoint(&storage.path(&newest.name).join(MANIFEST), error))?;
        let begin = || storage.begin(writer, serial_number(&newest.name).unwrap_or(0), contents.steps);
        let draft = if_all_succeed(comm, (disks.is_keeper() && name.is_none()).then(begin).transpose())?;
        for shard in 0..shards.len() {
            disks.copy(&**storage, from, (&newest.name, &shard_file(shard)), draft.as_ref())?;
        }
        let own = name.clone();
        name = Some(disks.by_keeper(|| {
            let Some(draft) = draft else { return Ok(own.unwrap_or_default()) };
            write_manifest(&**storage, &draft, Ok(Manifest::renamed(&manifest, &newest.name, &draft.name)))?;
            storage.commit(writer, &draft).map(|()| draft.name)
        })?);
    }
    let (first, step) = disks.place();
    if_all_succeed(comm, Checkpoint::open(storage, name.unwrap_or_default(), first, step)).map(Some)
}
