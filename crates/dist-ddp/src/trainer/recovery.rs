//! From a failure, or a rank that joins or leaves, to a new group in which all ranks have the same state.
//!
//! Any call here may fail because one more rank is lost. Recovery then starts again, so no rank gives up what it has
//! before a vote says that it may.

use std::time::{Duration, Instant};

use dist_collectives::{CollectiveError, Communicator, ReduceOp};
use dist_transport::engine::{name_ranks, warn};
use dist_transport::{Membership, TransportError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Ending;
use super::driver::{Change, Driver, Model, Phase};
use crate::replica::{Progress, Shares};
use crate::seat::Seat;
use crate::{Buffer, DdpError, Result, Strategy};

/// A failure that comes back this often without a rank being lost, such as ranks that wait for each other, is final.
const MAX_FRUITLESS_REGROUPS: u32 = 3;

/// What has happened to the job. Of two records, the later is the greater.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Record {
    generation: u64,
    pub(crate) steps_lost: u64,
    /// The step that the job is going back from, or 0.
    reached: u64,
    /// The job ranks that train, and those that have yet to hand their part over.
    members: Vec<usize>,
    pub(crate) ranks_lost: Vec<usize>,
}

impl Record {
    pub(super) fn first(membership: &Membership) -> Self {
        Self { generation: membership.generation, members: membership.ranks.clone(), ..Self::default() }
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
    seat: Option<Seat>,
    steps: u64,
    leaving: bool,
    setup: u32,
    saved: Option<u64>,
    record: Record,
}

/// All of the job's state but its tensors.
#[derive(Serialize, Deserialize)]
struct Counters<S> {
    progress: Progress,
    learning_rate: f64,
    optimizer_steps: Vec<u64>,
    state: S,
}

/// What a rank has been given for its place in the new group.
pub(super) struct Handover<B, S> {
    stays: bool,
    /// The job ranks that train afterwards.
    members: Vec<usize>,
    counters: Counters<S>,
    /// `None` if it keeps its seat.
    shares: Option<Shares<B>>,
}

impl<B: Buffer, S> Handover<B, S> {
    /// Tells whether this rank has a part of the model now.
    pub(super) fn apply(
        self,
        model: &mut Model<B>,
        state: &mut S,
        record: &mut Record,
        had_state: bool,
    ) -> Result<bool> {
        let Self { stays, members, counters, shares } = self;
        record.members = members;
        if let Some(shares) = shares {
            take_seat(model, shares)?;
            let states = model.optimizer.states()?.into_iter().zip(counters.optimizer_steps);
            states.for_each(|(of, steps)| model.optimizer.set_steps(of.index, steps));
        }
        model.replica.set_progress(counters.progress, !had_state);
        if !had_state {
            model.optimizer.set_learning_rate(counters.learning_rate);
            *state = counters.state;
        }
        Ok(stays)
    }
}

fn take_seat<B: Buffer>(model: &mut Model<B>, shares: Shares<B>) -> Result<()> {
    if model.replica.options().strategy == Strategy::NoShard {
        return Ok(());
    }
    let contents = model.replica.take_seat(shares);
    model.optimizer.follow(model.replica)?;
    let states = model.optimizer.states()?;
    model.replica.check_fits(&states)?;
    states.iter().flat_map(|of| &of.buffers).zip(contents).try_for_each(|((_, buffer), new)| buffer.copy_from(&new))
}

impl<B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Driver<B, S> {
    /// Gets ready to regroup if that can help, and otherwise leaves the job.
    pub(super) fn survive(&mut self, model: &mut Model<B>, error: DdpError) -> Result<()> {
        let Some(cause) = self.survivable_cause(&error).filter(|_| self.phase != Phase::Failed) else {
            self.depart(Phase::Failed);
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
        model.replica.abandon_step();
        (self.phase, self.failure) = (Phase::MustRegroup, Some(cause));
        Ok(())
    }

    fn survivable_cause(&self, error: &DdpError) -> Option<TransportError> {
        let cause = match error {
            // The user's code may have wrapped our error, and a rank that is out may find that its files are gone.
            DdpError::Framework(_) | DdpError::Io { .. } => {
                let failure = self.groups.iter().find_map(|comm| comm.backend().group().check().err());
                failure.or_else(|| self.goodbye_within(Duration::ZERO))
            }
            other => other.transport_error().cloned(),
        };
        cause.filter(|cause| cause.is_survivable() || matches!(cause, TransportError::Excluded { .. }))
    }

    /// The goodbye of a rank that trains, if there has been one or comes within `wait`.
    pub(super) fn goodbye_within(&self, wait: Duration) -> Option<TransportError> {
        let (mut changes, deadline) = (self.job.changes(), Instant::now() + wait);
        let mut news = std::iter::from_fn(|| changes.next_timeout(deadline.saturating_duration_since(Instant::now())));
        news.find_map(|change| match change {
            dist_transport::Change::Left { rank, cause: cause @ TransportError::ChannelClosed { .. } } => {
                self.record.members.contains(&rank).then_some(cause)
            }
            _ => None,
        })
    }

    pub(super) fn recover(&mut self, model: &mut Model<B>) -> Result<()> {
        if self.phase == Phase::MustRegroup {
            self.wait_for_save()?;
            self.regroup(model).inspect_err(|_| self.phase = Phase::Failed)?;
        }
        // Sub-groups pair up whatever a joiner's program has made of its first communicator.
        let all = self.job.sub_group((0..self.job.world_size()).collect())?;
        self.groups = vec![all.clone()];
        self.settle(model, &all)?;
        let reports = self.call_the_roll(model, &all)?;

        let stay = |&rank: &usize| !reports[rank].leaving;
        let closing = (0..reports.len()).filter(stay).count() < self.min_ranks();
        let members: Vec<_> = (0..reports.len()).filter(|rank| closing || stay(rank)).collect();
        self.update_record(&reports);
        if closing && all.rank() == 0 {
            warn("too few ranks would remain after those that leave, so all end the training here");
        }
        let strategy = model.replica.options().strategy;
        let seat = |rank| Some(Seat::new(strategy, members.binary_search(&rank).ok()?, members.len()));
        let (before, after): (Vec<_>, Vec<_>) = reports.iter().enumerate().map(|(r, own)| (own.seat, seat(r))).unzip();
        // Made before the vote, so that a rank which fails in that can wake those that have passed it.
        let comm = after[all.rank()].map(|_| self.job.sub_group(members)).transpose()?;
        self.groups.extend(comm.clone());

        let whole = before.iter().flatten().next().is_some_and(|one| one.group().all(|s| before.contains(&Some(s))));
        let is_usable = self.has_state && model.replica.update_shares()?;
        if comm.is_some() {
            model.replica.distrust_wholes();
        }
        if whole {
            self.hand_over(model, &all, &before, &after)?;
        } else {
            self.record.members = self.seated(&after);
            self.record.reached = reports.iter().map(|report| report.steps).fold(self.record.reached, u64::max);
        }
        let (Some(comm), Some(seat)) = (comm, after[all.rank()]) else {
            // If a failure has kept its last step from reaching all its weights, it never will.
            self.unreported.take_if(|_| !is_usable);
            self.depart(Phase::Ended(Ending::Left));
            return Ok(());
        };
        if whole {
            self.reconnect(model, &comm)?;
        } else {
            self.fall_back(model, &comm, seat)?;
        }
        model.replica.refresh_wholes()?;
        self.phase = if closing { Phase::Closing } else { Phase::Training };
        Ok(())
    }

    fn min_ranks(&self) -> usize {
        self.job.backend().group().config().min_ranks.unwrap_or(1).max(1)
    }

    fn regroup(&mut self, model: &mut Model<B>) -> Result<()> {
        let failure = self.failure.take();
        self.job = match self.job.regroup() {
            Err(out @ CollectiveError::Transport(TransportError::Excluded { .. })) => {
                self.undo(model)?;
                (self.version, self.has_state, self.unreported) = (0, false, None);
                let job = (!self.leaving).then(|| self.job.rejoin().ok()).flatten().ok_or_else(|| out.clone())?;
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
    fn settle(&mut self, model: &mut Model<B>, all: &Communicator) -> Result<()> {
        let mut newest = [self.version];
        all.allreduce(&mut newest, ReduceOp::Max)?;
        if newest == [self.version + 1] {
            self.apply(model)?;
        }
        self.has_state &= newest == [self.version];
        [self.version] = newest;
        self.undo(model)
    }

    fn call_the_roll(&mut self, model: &mut Model<B>, all: &Communicator) -> Result<Vec<Report>> {
        let saving = format!("{:?} {}", self.checkpoints.as_ref().map(|_| self.save_every), std::any::type_name::<S>());
        let setup = model.replica.checksum_of_setup(&model.optimizer.states()?) ^ crc32fast::hash(saving.as_bytes());
        let (seat, steps) = (self.has_state.then(|| model.replica.seat()), model.replica.steps());
        let (leaving, saved, record) = (self.leaving, self.saved, self.record.clone());
        let reports = all.all_gather_values(&Report { seat, steps, leaving, setup, saved, record })?;

        // A joiner that does not fit fails alone. To the others, it is one more rank that has left.
        let first = reports.iter().position(|report| report.seat.is_some()).unwrap_or(0);
        if reports[first].setup != setup {
            return Err(DdpError::Disagreement {
                what: "the model, the options, the optimizer, the state's type or the saving of checkpoints",
                rank: self.job.job_rank(),
                found: format!("the checksum {setup:08x}"),
                other_rank: self.job.membership().ranks[first],
                expected: format!("{:08x}", reports[first].setup),
            });
        }
        self.saved = reports.iter().filter(|report| report.seat.is_some()).map(|report| report.saved).min().flatten();
        Ok(reports)
    }

    fn update_record(&mut self, reports: &[Report]) {
        let Membership { generation, ranks, .. } = self.job.membership();
        let mut record = reports.iter().map(|report| &report.record).max().cloned().unwrap_or_default();
        record.ranks_lost.extend(record.members.iter().filter(|member| !ranks.contains(member)));
        self.record = Record { generation: *generation, members: ranks.clone(), ..record };
    }

    /// The job ranks that have a seat.
    fn seated(&self, seats: &[Option<Seat>]) -> Vec<usize> {
        self.job
            .membership()
            .ranks
            .iter()
            .zip(seats)
            .filter(|(_, seat)| seat.is_some())
            .map(|(rank, _)| *rank)
            .collect()
    }

    fn hand_over(
        &mut self,
        model: &mut Model<B>,
        all: &Communicator,
        before: &[Option<Seat>],
        after: &[Option<Seat>],
    ) -> Result<()> {
        let states = model.optimizer.states()?;
        let mut counters = Counters {
            progress: model.replica.progress(),
            learning_rate: model.optimizer.learning_rate(),
            optimizer_steps: states.iter().map(|of| of.steps).collect(),
            state: self.state.clone(),
        };
        all.broadcast_value(&mut counters, before.iter().position(Option::is_some).unwrap_or(0))?;
        let shares = model.replica.hand_over(all, &states, before, after)?;
        drop(states);
        let handover = Handover { stays: after[all.rank()].is_some(), members: self.seated(after), counters, shares };
        self.commit_among(all, model, Change::Handover(handover))?;
        // A rank that leaves must not be the only one to know that the vote has passed.
        Ok(all.barrier()?)
    }

    fn reconnect(&mut self, model: &mut Model<B>, comm: &Communicator) -> Result<()> {
        self.checkpoints.iter_mut().for_each(|checkpoints| checkpoints.reconnect(comm));
        model.replica.reconnect(comm)?;
        self.groups.extend_from_slice(model.replica.groups());
        // No rank may wait in one of those groups for another that has not made it, and so could not fail it.
        Ok(model.replica.host().barrier()?)
    }

    /// Goes back to the newest checkpoint.
    fn fall_back(&mut self, model: &mut Model<B>, comm: &Communicator, seat: Seat) -> Result<()> {
        let shard_lost = DdpError::ShardLost { lost: self.record.ranks_lost.clone() };
        self.has_state = false;
        if self.checkpoints.is_none() {
            return Err(shard_lost);
        }
        let shares = model.replica.empty_shares(seat, &model.optimizer.states()?)?;
        take_seat(model, shares)?;
        self.reconnect(model, comm)?;
        let state = self.load(model)?.ok_or(shard_lost)?;
        let (reached, steps) = (self.record.reached, model.replica.steps());
        if comm.rank() == 0 {
            warn(&format!(
                "a part of the model has no copy left after the loss of {}: going back from step {reached} to the \
                 checkpoint of step {steps}",
                name_ranks(&self.record.ranks_lost)
            ));
        }
        self.commit(model, Change::Loaded(state)).map(drop)
    }
}
