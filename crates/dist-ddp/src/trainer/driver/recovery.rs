//! From a failure, or a rank that joins or leaves, to a new group in which all ranks have the same state.
//!
//! Any call here may fail because one more rank is lost. Recovery then starts again, so no rank gives up what it has
//! before a vote says that it may.

use std::time::Duration;

use dist_collectives::{CollectiveError, Communicator, EncodedValue, ReduceOp};
use dist_core::log::{name_ranks, warn};
use dist_core::process::clock;
use dist_transport::{Membership, TransportError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Change, Driver, Parts, Phase, groups_of};
use crate::agree::{difference, difference_within};
use crate::model::Shard;
use crate::optim::check_fits;
use crate::reduce::Progress;
use crate::replica::members::{Candidate, whole_copies};
use crate::replica::set_up::{MAX_FRUITLESS_REGROUPS, Start, announce_training, everyone};
use crate::shard::{Resharding, Shares};
use crate::step::Skips;
use crate::trainer::Ending;
use crate::{Buffer, DdpError, OptimizerState, Replica, Result, Strategy};

/// How long the ranks of a copy that has lost one wait for its replacement, while other copies could go on.
const REPLACEMENT_TIME: Duration = Duration::from_secs(60);

/// What has happened to the job. Of two histories, the later is the greater.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct History {
    generation: u64,
    pub(crate) steps_lost: u64,
    /// The step that the job is going back from, or 0.
    reached: u64,
    /// The job ranks that train, and those that have yet to hand their part over.
    members: Vec<usize>,
    pub(crate) ranks_lost: Vec<usize>,
}

impl History {
    pub(super) fn first(start: &Start) -> Self {
        let ranks_lost = start.lost.iter().copied().filter(|rank| !start.members.contains(rank)).collect();
        Self { members: start.members.clone(), ranks_lost, ..Self::default() }
    }

    /// Ends going back, at a checkpoint of `steps`.
    pub(super) fn count_lost_steps(&mut self, steps: u64) {
        self.steps_lost += std::mem::take(&mut self.reached).saturating_sub(steps);
    }
}

/// What each rank tells the others.
#[derive(Serialize, Deserialize)]
struct Report {
    /// `None` unless it has the job's state.
    shard: Option<Shard>,
    part: usize,
    steps: u64,
    leaving: bool,
    must_resume: bool,
    saved: Option<u64>,
    history: History,
}

/// All of the job's state but its tensors.
#[derive(Clone, Serialize, Deserialize)]
struct Counters<S> {
    progress: Progress,
    skips: Skips,
    /// The steps since the last average, where ranks train alone.
    local_steps: u64,
    learning_rate: Option<f64>,
    optimizer_steps: Vec<u64>,
    state: S,
}

/// What a rank has been given for its place in the new group.
pub(super) struct Handover<B, S> {
    stays: bool,
    /// The job ranks that train afterwards.
    members: Vec<usize>,
    counters: Counters<S>,
    /// `None` if it keeps its shard.
    shares: Option<Shares<B>>,
}

impl<B: Buffer, S> Handover<B, S> {
    /// Tells whether this rank has a part of the model now.
    pub(super) fn apply(
        self,
        parts: &mut Parts<B>,
        state: &mut S,
        history: &mut History,
        had_state: bool,
    ) -> Result<bool> {
        let Self { stays, members, counters, shares } = self;
        history.members = members;
        if let Some(shares) = shares {
            take_shard(parts, shares)?;
            let states = parts.optimizer.states()?.into_iter().zip(counters.optimizer_steps);
            states.for_each(|(of, steps)| parts.optimizer.set_steps(of.index, steps));
        }
        parts.replica.reducer.progress = counters.progress;
        if !had_state {
            parts.replica.skips = counters.skips;
            parts.replica.local_sgd.iter_mut().for_each(|local| local.take_over(counters.local_steps));
            counters.learning_rate.into_iter().for_each(|rate| parts.optimizer.set_learning_rate(rate));
            *state = counters.state;
        }
        Ok(stays)
    }
}

/// Leaves out the shards of the ranks that have another part of the model.
fn of_part(reports: &[Report], part: usize, shards: &[Option<Shard>]) -> Vec<Option<Shard>> {
    reports.iter().zip(shards).map(|(report, shard)| shard.filter(|_| report.part == part)).collect()
}

/// For each part of the model, the first rank that has the job's state of it.
fn firsts(reports: &[Report], parts: usize) -> impl Iterator<Item = Option<usize>> {
    (0..parts).map(|part| reports.iter().position(|report| report.part == part && report.shard.is_some()))
}

fn take_shard<B: Buffer>(parts: &mut Parts<B>, shares: Shares<B>) -> Result<()> {
    if parts.replica.options.strategy == Strategy::NoShard {
        return Ok(());
    }
    let contents = shares.install(&mut parts.replica.model);
    parts.optimizer.follow(&parts.replica.groups.world, &parts.replica.model)?;
    let states = parts.optimizer.states()?;
    check_fits(&parts.replica.model, &states)?;
    states.iter().flat_map(|of| &of.buffers).zip(contents).try_for_each(|((_, buffer), new)| buffer.copy_from(&new))
}

fn resharding<'a, B: Buffer>(replica: &'a Replica<B>, optimizer: &'a [OptimizerState<B>]) -> Resharding<'a, B> {
    let outer = replica.local_sgd.iter().flat_map(|local| local.outer_state());
    Resharding::new(&replica.groups.world, &replica.model, optimizer, outer)
}

impl<B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Driver<B, S> {
    /// Gets ready to regroup if that can help, and otherwise leaves the job.
    pub(in crate::trainer) fn survive(&mut self, parts: &mut Parts<B>, error: DdpError) -> Result<()> {
        let Some(cause) = self.survivable_cause(&error).filter(|_| self.phase != Phase::Failed) else {
            self.depart(parts, Phase::Failed);
            return Err(error);
        };
        if error.transport_error().is_none() {
            warn(&format!(
                "rank {} takes an error for a result of \"{cause}\", and goes on: {error}",
                self.job.job_rank()
            ));
        }
        // A loss fails only the groups that have the lost rank. In the others, ranks would go on waiting for this one.
        self.groups.iter().for_each(|comm| drop(comm.backend().group().fail(cause.clone())));
        parts.replica.reducer.abandon_step();
        (self.phase, self.failure) = (Phase::MustRegroup, Some(cause));
        Ok(())
    }

    pub(super) fn survivable_cause(&self, error: &DdpError) -> Option<TransportError> {
        let cause = match error {
            // The user's code may have wrapped our error, and a rank that is out may find that its files are gone.
            DdpError::Framework(_) | DdpError::Io { .. } | DdpError::FolderInUse { .. } => {
                let failure = self.groups.iter().find_map(|comm| comm.backend().group().check().err());
                failure.or_else(|| self.goodbye_within(Duration::ZERO))
            }
            other => other.transport_error().cloned(),
        };
        cause.filter(|cause| cause.is_survivable() || matches!(cause, TransportError::Excluded { .. }))
    }

    /// The goodbye of a rank that trains, if there has been one or comes within `wait`.
    pub(super) fn goodbye_within(&self, wait: Duration) -> Option<TransportError> {
        let (mut changes, deadline) = (self.job.changes(), clock::now() + wait);
        let mut news = std::iter::from_fn(|| changes.next_timeout(deadline.saturating_duration_since(clock::now())));
        news.find_map(|change| match change {
            dist_transport::Change::Left { rank, cause: cause @ TransportError::ChannelClosed { .. } } => {
                self.history.members.contains(&rank).then_some(cause)
            }
            _ => None,
        })
    }

    pub(super) fn recover(&mut self, parts: &mut Parts<B>) -> Result<()> {
        self.is_first_step = false;
        let position = parts.replica.model.position;
        if self.phase == Phase::MustRegroup {
            self.wait_for_save()?;
            self.regroup(parts).inspect_err(|_| self.phase = Phase::Failed)?;
            // A rank that has just been admitted did this when it made its model.
            announce_training(&self.job, position)?;
        }
        let all = everyone(&self.job)?;
        self.groups = vec![all.clone()];
        self.settle(parts, &all)?;
        let reports = self.exchange_reports(parts, &all)?;

        self.update_history(&reports);
        let count = position.layout.parts();
        let Some((members, closing)) = self.choose_members(&all, &reports, count)? else {
            self.phase = Phase::MustRegroup;
            return Ok(());
        };
        let (before, mut after) =
            (Vec::from_iter(reports.iter().map(|report| report.shard)), vec![None; reports.len()]);
        for (place, &rank) in members.iter().enumerate() {
            after[rank] = Some(Shard::new(parts.replica.options.strategy, place / count, members.len() / count));
        }
        // Made before the vote, so that a rank which fails in that can wake those that have passed it.
        let comm = after[all.rank()].map(|_| self.job.sub_group(members)).transpose()?;
        self.groups.extend(comm.clone());

        let whole = (0..count).map(|part| of_part(&reports, part, &before)).all(|before| {
            before.iter().flatten().next().is_some_and(|one| one.all().all(|shard| before.contains(&Some(shard))))
        });
        let model = &mut parts.replica.model;
        let is_usable = self.has_state && !model.wholes_are_stale;
        if is_usable {
            model.follow_wholes()?;
        }
        // A rank that stays makes its whole copies again from the shares.
        model.wholes_are_stale |= comm.is_some();
        if whole {
            self.hand_over(parts, &all, &reports, &before, &after)?;
        } else {
            self.history.members = self.with_shards(&after);
            self.history.reached = reports.iter().map(|report| report.steps).fold(self.history.reached, u64::max);
        }
        let (Some(comm), Some(shard)) = (comm, after[all.rank()]) else {
            // If a failure has kept its last step from reaching all its weights, it never will.
            self.unreported.take_if(|_| !is_usable);
            self.depart(parts, Phase::Ended(Ending::Left));
            return Ok(());
        };
        if whole {
            self.reconnect(parts, &comm)?;
        } else {
            self.fall_back(parts, &comm, shard)?;
        }
        parts.replica.refresh_wholes()?;
        if self.must_resume {
            self.load_first(parts)?;
        }
        self.phase = if closing { Phase::Closing } else { Phase::Training };
        Ok(())
    }

    /// The ranks that train next, and whether they only end the training. `None` if a replacement has come, to regroup for.
    fn choose_members(
        &self,
        all: &Communicator,
        reports: &[Report],
        parts: usize,
    ) -> Result<Option<(Vec<usize>, bool)>> {
        let among = |stays: fn(&Report) -> bool| {
            let candidate =
                |it: &Report| Candidate { part: it.part % parts, has_state: it.shard.is_some(), stays: stays(it) };
            whole_copies(&Vec::from_iter(reports.iter().map(candidate)), parts)
        };
        let (staying, present) = (among(|report| !report.leaving), among(|_| true));
        if present.len() < reports.len() && self.replacement_comes(all, present.is_empty())? {
            return Ok(None);
        } else if present.is_empty() {
            return Err(DdpError::PartLost { lost: self.history.ranks_lost.clone() });
        }
        let closing = staying.len() < self.min_ranks();
        let spare =
            Vec::from_iter((0..reports.len()).filter(|rank| !reports[*rank].leaving && !staying.contains(rank)));
        if closing && all.rank() == 0 {
            warn("too few ranks would remain after those that leave, so all end the training here");
        } else if !spare.is_empty() && all.rank() == 0 {
            let spare = Vec::from_iter(spare.iter().map(|&rank| self.job.membership().ranks[rank]));
            warn(&format!("the training goes on without {}, whose copy of the model lacks a part", name_ranks(&spare)));
        }
        Ok(Some((if closing { present } else { staying }, closing)))
    }

    /// Waits for a process to ask to join, if the launcher replaces ranks. Collective.
    fn replacement_comes(&self, all: &Communicator, is_needed: bool) -> Result<bool> {
        let config = self.job.backend().group().config();
        let deadline = clock::after(if is_needed { config.timeout } else { config.timeout.min(REPLACEMENT_TIME) });
        if !config.elastic {
            return Ok(false);
        }
        loop {
            let mut news = [self.job.regroup_due(Duration::from_millis(50)), clock::now() >= deadline].map(u8::from);
            all.allreduce(&mut news, ReduceOp::Max)?;
            if news != [0, 0] {
                return Ok(news[0] == 1);
            }
        }
    }

    fn min_ranks(&self) -> usize {
        self.job.backend().group().config().min_ranks.unwrap_or(1).max(1)
    }

    fn regroup(&mut self, parts: &mut Parts<B>) -> Result<()> {
        let failure = self.failure.take();
        self.job = match self.job.regroup() {
            Err(out @ CollectiveError::Transport(TransportError::Excluded { .. })) => {
                self.undo(parts)?;
                parts.replica.locks.release();
                (self.version, self.has_state, self.unreported) = (0, false, None);
                let job = (!self.leaving && !self.is_dropped)
                    .then(|| self.job.rejoin().ok())
                    .flatten()
                    .ok_or_else(|| out.clone())?;
                warn(&format!("{out}; it has joined again as rank {}", job.job_rank()));
                job
            }
            other => other?,
        };
        if let Some(failure) = failure.filter(|_| self.job.membership().left.is_empty()) {
            self.fruitless_regroups += 1;
            if self.fruitless_regroups >= MAX_FRUITLESS_REGROUPS {
                return Err(CollectiveError::from(failure).into());
            }
        }
        Ok(())
    }

    /// Applies the prepared change if any rank has, and otherwise drops it.
    fn settle(&mut self, parts: &mut Parts<B>, all: &Communicator) -> Result<()> {
        let mut newest = [self.version];
        all.allreduce(&mut newest, ReduceOp::Max)?;
        if newest == [self.version + 1] {
            self.apply(parts)?;
            parts.replica.verifier.finish_alone()?;
        }
        self.has_state &= newest == [self.version];
        [self.version] = newest;
        self.undo(parts)
    }

    fn exchange_reports(&mut self, parts: &mut Parts<B>, all: &Communicator) -> Result<Vec<Report>> {
        let (shard, steps) = (self.has_state.then_some(parts.replica.model.shard), parts.replica.steps());
        let (leaving, saved, history) = (self.leaving, self.saved, self.history.clone());
        let reports = all.all_gather_values(&Report {
            shard,
            part: parts.replica.model.position.part,
            steps,
            leaving,
            must_resume: self.must_resume && self.has_state,
            saved,
            history,
        })?;
        let first = reports.iter().position(|report| report.shard.is_some()).unwrap_or(0);
        if !self.job.membership().joined.is_empty() || reports.iter().any(|report| report.shard.is_none()) {
            self.check_like(parts, all, &reports, first)?;
        }
        self.must_resume = reports.iter().any(|report| report.must_resume);
        self.saved = reports.iter().filter(|report| report.shard.is_some()).map(|report| report.saved).min().flatten();
        Ok(reports)
    }

    /// A joiner that is not like rank `first` fails alone. To the others, it is one more rank that has left.
    fn check_like(&self, parts: &Parts<B>, all: &Communicator, reports: &[Report], first: usize) -> Result<()> {
        let ([of_part, mut settings], position) = (self.settings(parts)?, parts.replica.model.position);
        settings.extend(parts.replica.options.settings());
        settings.extend(parts.replica.model.specs.iter().map(|spec| (format!("`{}`", spec.name), spec.describe())));
        let difference = difference(all, &settings, first)?;
        let difference =
            difference.or(difference_within(all, &of_part, firsts(reports, position.layout.parts()), position.part)?);

        // Encoded, so that a state of another type spoils no call for the others.
        let mut state = if all.rank() == first { all.encode_value(&self.state)? } else { EncodedValue::default() };
        all.broadcast_value(&mut state, first)?;
        let of_type = all.decode_value::<S>(&state, first).err();
        let of_type = of_type.map(|_| ["the type of the Trainer's state", "one", "another"].map(String::from));

        difference.or(of_type).map_or(Ok(()), |[what, found, expected]| {
            let (rank, other_rank) = (self.job.job_rank(), self.job.membership().ranks[first]);
            Err(DdpError::Disagreement { what, rank, found, other_rank, expected })
        })
    }

    fn update_history(&mut self, reports: &[Report]) {
        let Membership { generation, ranks, .. } = self.job.membership();
        let mut history = reports.iter().map(|report| &report.history).max().cloned().unwrap_or_default();
        history.ranks_lost.extend(history.members.iter().filter(|member| !ranks.contains(member)));
        self.history = History { generation: *generation, members: ranks.clone(), ..history };
    }

    /// The job ranks that have a shard.
    fn with_shards(&self, shards: &[Option<Shard>]) -> Vec<usize> {
        self.job
            .membership()
            .ranks
            .iter()
            .zip(shards)
            .filter(|(_, shard)| shard.is_some())
            .map(|(rank, _)| *rank)
            .collect()
    }

    fn hand_over(
        &mut self,
        parts: &mut Parts<B>,
        all: &Communicator,
        reports: &[Report],
        before: &[Option<Shard>],
        after: &[Option<Shard>],
    ) -> Result<()> {
        let states = parts.optimizer.states()?;
        let mut counters = Counters {
            progress: parts.replica.reducer.progress,
            skips: parts.replica.skips,
            local_steps: parts.replica.local_sgd.as_ref().map_or(0, |local| local.steps),
            learning_rate: parts.optimizer.learning_rate(),
            optimizer_steps: states.iter().map(|of| of.steps).collect(),
            state: self.state.clone(),
        };
        let position = parts.replica.model.position;
        for (part, first) in firsts(reports, position.layout.parts()).enumerate() {
            let mut theirs = counters.clone();
            all.broadcast_value(if part == position.part { &mut counters } else { &mut theirs }, first.unwrap_or(0))?;
        }
        let [from, to] = [before, after].map(|shards| of_part(reports, position.part, shards));
        let shares = resharding(parts.replica, &states).run(all, &from, &to)?;
        drop(states);
        let handover =
            Handover { stays: after[all.rank()].is_some(), members: self.with_shards(after), counters, shares };
        self.commit_among(all, parts, Change::Handover(handover))?;
        // A rank that leaves must not be the only one to know that the vote has passed.
        Ok(all.barrier()?)
    }

    fn reconnect(&mut self, parts: &mut Parts<B>, comm: &Communicator) -> Result<()> {
        parts.replica.reconnect(comm)?;
        self.groups.extend(groups_of(parts.replica));
        if let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| comm.rank() == 0) {
            // The folder's holder may be gone. If this fails, the next save says so to all ranks.
            let _ = checkpoints.lock(&parts.replica.writer());
        }
        // No rank may wait in one of those groups for another that has not made it, and so could not fail it.
        Ok(parts.replica.groups.host().barrier()?)
    }

    /// Goes back to the newest checkpoint.
    fn fall_back(&mut self, parts: &mut Parts<B>, comm: &Communicator, shard: Shard) -> Result<()> {
        let shard_lost = DdpError::ShardLost { lost: self.history.ranks_lost.clone() };
        self.has_state = false;
        if self.checkpoints.is_none() {
            return Err(shard_lost);
        }
        let shares = resharding(parts.replica, &parts.optimizer.states()?).zeros(shard)?;
        take_shard(parts, shares)?;
        self.reconnect(parts, comm)?;
        let state = self.load(parts)?.ok_or(shard_lost)?;
        let (reached, steps) = (self.history.reached, parts.replica.steps());
        if !std::mem::take(&mut self.must_resume) && comm.rank() == 0 {
            warn(&format!(
                "a part of the model has no copy left after the loss of {}: going back from step {reached} to the \
                 checkpoint of step {steps}",
                name_ranks(&self.history.ranks_lost)
            ));
        }
        self.commit(parts, Change::Loaded(state)).map(drop)
    }
}
