//! Who has joined, and whether another may. There is no I/O here.

use std::collections::BTreeMap;

use dist_core::config::Config;
use dist_core::error::StartError;
use dist_core::wire;

use crate::messages::{Hello, RankAddress, RankInfo, ToMember, version};

/// Why a rank is not let in.
pub(super) enum Refusal {
    /// Its message makes no sense, it is this master looking for a rival, or it wants to join a job that has yet to
    /// start.
    Ignored,
    /// It belongs to another run, so this one goes on.
    OtherJob(StartError),
    /// It belongs to this job, which therefore cannot start.
    Mismatch(StartError),
}

pub(super) struct Registry {
    run_id: Option<String>,
    rank: usize,
    /// By rank. The master's own is always there, and the others must agree with it.
    pub(super) joins: BTreeMap<usize, RankInfo>,
    /// Where each rank listens, once all do.
    pub(super) entries: Vec<RankAddress>,
}

impl Registry {
    pub(super) fn new(config: &Config, own: RankInfo) -> Self {
        Self {
            run_id: config.run_id.clone(),
            rank: config.rank,
            joins: BTreeMap::from([(config.rank, own)]),
            entries: Vec::new(),
        }
    }

    pub(super) fn check(&self, hello: &Hello) -> Result<RankInfo, Refusal> {
        let rank = hello.rank;
        if hello.is_joiner() {
            return Err(Refusal::Ignored);
        }
        if hello.run_id != self.run_id {
            let show = |id: &Option<String>| id.as_ref().map_or("not set".to_owned(), |id| format!("{id:?}"));
            let error = StartError::StaleRank { rank, run_id: show(&hello.run_id), expected: show(&self.run_id) };
            return Err(Refusal::OtherJob(error));
        }
        if hello.version != version() {
            let error = StartError::VersionMismatch { rank, version: hello.version.clone(), expected: version() };
            return Err(Refusal::Mismatch(error));
        }
        let own = &self.joins[&self.rank];
        let is_own = |join: &RankInfo| rank == self.rank && join.thread == own.thread;
        let join = wire::decode::<RankInfo>(&hello.join).filter(|join| rank < join.world_size && !is_own(join));
        let join = join.ok_or(Refusal::Ignored)?;
        let differing = join.settings.iter().zip(&own.settings).find(|(theirs, ours)| theirs != ours);
        let error = if join.world_size != own.world_size {
            StartError::WorldSizeMismatch { rank, world_size: join.world_size, expected: own.world_size }
        } else if let Some(first) = self.joins.get(&rank) {
            StartError::DuplicateRank { rank, first: first.process.clone(), second: join.process }
        } else if let Some((theirs, ours)) = differing {
            let (name, value, expected) = (ours.name.clone(), theirs.value.clone(), ours.value.clone());
            StartError::SettingMismatch { rank, name, value, expected }
        } else {
            return Ok(join);
        };
        Err(Refusal::Mismatch(error))
    }

    /// A rank that comes while the job runs is a mistake, or it is early for the next job on the same port.
    pub(super) fn answer_while_running(&self, hello: &Hello) -> Option<ToMember> {
        let thread = wire::decode::<RankInfo>(&hello.join).map(|join| join.thread);
        if self.joins.get(&hello.rank).is_some_and(|first| Some(first.thread) == thread) {
            return Some(ToMember::Later);
        }
        let Err(Refusal::OtherJob(error) | Refusal::Mismatch(error)) = self.check(hello) else { return None };
        Some(match self.entries.get(hello.rank).filter(|_| hello.version == version()) {
            Some(holder) => ToMember::Taken { holder: holder.clone(), failure: error.into() },
            None => ToMember::Failed { failure: error.into() },
        })
    }
}
