//! Hosts that each have a folder of their own. Every such disk gets the whole checkpoint, so any one of them is enough.

use std::io;

use dist_collectives::Communicator;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::storage::{Draft, Source, Storage};
use crate::agree::{all_succeed, if_all_succeed};
use crate::random::unpredictable;
use crate::{DdpError, Result};

const CHUNK_BYTES: u64 = 4 << 20;

/// For each rank, its disk's *keeper*: the lowest rank that sees the same folder. It alone adds and removes checkpoints.
pub(super) struct Disks<'a> {
    comm: &'a Communicator,
    keepers: Vec<usize>,
}

/// The lowest rank of each host.
pub(super) fn first_ranks(comm: &Communicator) -> Vec<usize> {
    let (hosts, mut seen) = (comm.backend().group().hosts(), std::collections::HashSet::new());
    (0..hosts.len()).filter(|&rank| seen.insert(hosts[rank])).collect()
}

impl<'a> Disks<'a> {
    /// Each host leaves a mark in its folder, and looks for those of the hosts before it. Collective.
    pub(super) fn find(comm: &'a Communicator, storage: &dyn Storage) -> Result<Self> {
        let (firsts, hosts, rank) = (first_ranks(comm), comm.backend().group().hosts(), comm.rank());
        if firsts.len() == 1 || storage.is_shared() {
            return Ok(Self { comm, keepers: vec![0; comm.world_size()] });
        }
        let mark = firsts.contains(&rank).then(|| storage.mark(unpredictable())).flatten();
        let marks = comm.all_gather_values(&mark.as_ref().map(|mark| mark.token))?;
        let is_seen =
            |&first: &usize| hosts[first] == hosts[rank] || marks[first].is_some_and(|it| storage.has_mark(it));
        let keepers = comm.all_gather_values(&firsts.into_iter().find(is_seen).unwrap_or(rank))?;
        Ok(Self { comm, keepers })
    }

    pub(super) fn are_several(&self) -> bool {
        self.keepers.iter().any(|&keeper| keeper != 0)
    }

    pub(super) fn keeper(&self) -> usize {
        self.keepers[self.comm.rank()]
    }

    pub(super) fn is_keeper(&self) -> bool {
        self.keeper() == self.comm.rank()
    }

    pub(super) fn shares_disk_with(&self, rank: usize) -> bool {
        self.keepers[rank] == self.keeper()
    }

    /// This rank's number among those of its disk, and how many they are.
    pub(super) fn place(&self) -> (usize, usize) {
        let count = |ranks| (0..ranks).filter(|&rank| self.shares_disk_with(rank)).count();
        (count(self.comm.rank()), count(self.keepers.len()))
    }

    /// Runs `work` on each keeper, and gives every rank the outcome of its own. One failure is that of all.
    pub(super) fn by_keeper<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let own = self.is_keeper().then(work).into_iter().collect::<Result<Vec<T>>>();
        let outcome = all_succeed(self.comm, own)?.swap_remove(self.keeper()).pop();
        outcome.ok_or_else(|| DdpError::invalid(format!("rank {} is in another call", self.keeper())))
    }

    /// Copies a file that rank `from` has under `name` into the `draft` of each rank that passes one. Collective.
    pub(super) fn copy(
        &self,
        storage: &dyn Storage,
        from: usize,
        (name, file): (&str, &str),
        draft: Option<&Draft>,
    ) -> Result<()> {
        let path = storage.path(draft.map_or(name, |draft| &draft.working_name)).join(file);
        let open = || storage.open(name, file).and_then(|source| Ok((source.len()?, source)));
        let source: Option<(u64, Box<dyn Source>)> = if_all_succeed(
            self.comm,
            (self.comm.rank() == from).then(open).transpose().map_err(DdpError::io("read", &path)),
        )?;
        let mut len = [source.as_ref().map_or(0, |(len, _)| *len)];
        self.comm.broadcast(&mut len, from)?;
        // A rank whose disk fails stays in step with the others until all can be told.
        let mut sink = draft.map(|draft| storage.create(draft, file)).transpose();
        let mut chunk = Vec::new();
        for offset in (0..len[0]).step_by(CHUNK_BYTES as usize) {
            chunk.resize(CHUNK_BYTES.min(len[0] - offset) as usize, 0);
            let read = source.as_ref().map_or(Ok(()), |(_, source)| source.read_at(&mut chunk, offset));
            self.comm.broadcast(&mut chunk, from)?;
            sink = read
                .and(sink)
                .and_then(|mut sink| sink.iter_mut().try_for_each(|it| it.write_all(&chunk)).map(|()| sink));
        }
        let copied: io::Result<()> = sink.and_then(|sink| sink.map_or(Ok(()), |sink| sink.finish()));
        if_all_succeed(self.comm, copied.map_err(DdpError::io("copy", &path)))
    }
}
