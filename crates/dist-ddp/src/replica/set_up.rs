//! Distributing a fault-tolerant model, which the survivors of a loss do again.
//!
//! An attempt ends with a vote, so once any rank is past it, all have their shares. After each regroup the ranks say
//! how far they are. If one is past the vote, the others keep their shares and meet it in the trainer's recovery.

use dist_collectives::{CollectiveError, Collectives, Communicator};
use dist_core::log::{name_ranks, warn};
use dist_transport::TransportError;
use serde::{Deserialize, Serialize};

use super::members::{Candidate, assign_parts, is_joiner, whole_copies};
use crate::layout::Position;
use crate::model::{Groups, Loader, Model};
use crate::{Buffer, DdpError, Options, Parameter, Result};

/// A failure that comes back this often without a rank being lost, such as ranks that wait for each other, is final.
pub(crate) const MAX_FRUITLESS_REGROUPS: u32 = 3;

/// How a rank comes to its trainer.
#[derive(Default)]
pub(crate) struct Start {
    /// The job ranks that have got the first values together. Empty if this one is not among them.
    pub(crate) members: Vec<usize>,
    /// The job ranks that have been lost so far.
    pub(crate) lost: Vec<usize>,
    /// Not all ranks have come alike, so they begin with a recovery.
    pub(crate) must_recover: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Stage {
    /// The job may have trained already, so ranks like this never begin it by themselves.
    Joining,
    SettingUp,
    Training,
}

#[derive(Serialize, Deserialize)]
struct Report {
    stage: Stage,
    part: usize,
    lost: Vec<usize>,
}

/// A trainer's first calls in a new generation, which ranks that still make the model make too. Collective.
pub(crate) fn announce_training(job: &Communicator, position: Position) -> Result<()> {
    assign_parts(job, position.layout, Some(position.part))?;
    let own = Report { stage: Stage::Training, part: position.part, lost: Vec::new() };
    Ok(everyone(job)?.all_gather_values(&own).map(drop)?)
}

/// Sub-groups pair up whatever a joiner's program has made of its first communicator.
pub(crate) fn everyone(job: &Communicator) -> Result<Communicator> {
    Ok(job.sub_group((0..job.world_size()).collect())?)
}

type Distributed<B> = (Model<B>, Groups<<B as Buffer>::Comm>);

/// Gives the generation in which the trainer begins, and this rank's model. `device` need join no other rank.
pub(super) fn distribute<B: Buffer>(
    comm: &Communicator,
    device: &B::Comm,
    parameters: Vec<Parameter<B>>,
    (options, position): (&Options, Position),
    load: &Loader<B>,
) -> Result<(Communicator, Distributed<B>, Start)> {
    let stage = if is_joiner(comm) { Stage::Joining } else { Stage::SettingUp };
    let (job, start) = (comm.clone(), Start::default());
    let mut set_up =
        SetUp { first: comm, job, stage, device, parameters, options, position, load, shares: None, start };
    let (mut has_regrouped, mut fruitless_regroups) = (false, 0);
    while let Err(error) = set_up.attempt(has_regrouped) {
        let can_help =
            |cause: &&TransportError| cause.is_survivable() || matches!(cause, TransportError::Excluded { .. });
        let may_regroup = comm.backend().group().is_whole_job();
        let is_replaced = matches!(error, DdpError::PartLost { .. }) && set_up.replacement_comes();
        if !may_regroup || error.transport_error().filter(can_help).is_none() && !is_replaced {
            return Err(error);
        }
        set_up.regroup()?;
        has_regrouped = true;
        fruitless_regroups += u32::from(!is_replaced && set_up.job.membership().left.is_empty());
        if fruitless_regroups >= MAX_FRUITLESS_REGROUPS {
            return Err(error);
        }
    }
    let SetUp { job, parameters, shares, start, .. } = set_up;
    let without_values = || {
        let alone = (device.host().world_size() > 1).then(|| B::reconnect(device, &job.sub_group(vec![job.rank()])?));
        Model::distribute(alone.transpose()?.as_ref().unwrap_or(device), parameters, (options, position), None)
    };
    let shares = shares.map_or_else(without_values, Ok)?;
    Ok((job, shares, start))
}

struct SetUp<'a, B: Buffer> {
    /// The group that the program has given, and the job's current one.
    first: &'a Communicator,
    job: Communicator,
    stage: Stage,
    device: &'a B::Comm,
    parameters: Vec<Parameter<B>>,
    options: &'a Options,
    position: Position,
    load: &'a Loader<'a, B>,
    /// What this rank has voted for, or is about to.
    shares: Option<Distributed<B>>,
    start: Start,
}

impl<B: Buffer> SetUp<'_, B> {
    fn attempt(&mut self, has_regrouped: bool) -> Result<()> {
        let (Position { layout, part }, job) = (self.position, self.job.clone());
        let is_new_group = has_regrouped || !job.membership().joined.is_empty();
        // A process that has just been admitted did this before it made its part.
        if has_regrouped || is_new_group && self.stage == Stage::SettingUp {
            assign_parts(&job, layout, Some(part))?;
        }
        let (all, parts) = (everyone(&job)?, layout.parts());
        let mut held = Vec::from_iter((0..all.world_size()).map(|rank| rank % parts));
        if is_new_group {
            let reports = all.all_gather_values(&Report { stage: self.stage, part, lost: self.start.lost.clone() })?;
            if reports.iter().map(|report| report.stage).max() != Some(Stage::SettingUp) {
                self.start.must_recover = true;
                return Ok(());
            }
            held = reports.iter().map(|report| report.part % parts).collect();
            self.start.lost = reports.into_iter().map(|report| report.lost).max_by_key(Vec::len).unwrap_or_default();
        }
        (self.shares, self.start.members) = (None, Vec::new());
        let candidates = held.into_iter().map(|part| Candidate { part, has_state: true, stays: true });
        let members = whole_copies(&Vec::from_iter(candidates), parts);
        if members.is_empty() {
            return Err(DdpError::PartLost { lost: self.start.lost.clone() });
        }
        self.start.must_recover = !members.iter().copied().eq(0..all.world_size());
        if members.contains(&all.rank()) {
            self.share_among(members)?;
        }
        Ok(all.barrier()?)
    }

    fn share_among(&mut self, members: Vec<usize>) -> Result<()> {
        let (among, parts) = (self.job.sub_group(members)?, self.position.layout.parts());
        let (parameters, place) = (self.parameters.clone(), (self.options, self.position));
        self.shares = Some(Model::distribute(&B::reconnect(self.device, &among)?, parameters, place, Some(self.load))?);
        self.start.members.clone_from(&among.membership().ranks);
        if among.rank() < parts && (self.stage == Stage::Joining || self.first.rank() >= parts) {
            let (own, lost) = (among.job_rank(), name_ranks(&self.start.lost));
            warn(&format!("the model starts from the values of rank {own}, as {lost} was lost while it was made"));
        }
        Ok(())
    }

    fn replacement_comes(&self) -> bool {
        let config = self.job.backend().group().config();
        config.elastic && self.job.regroup_due(config.timeout)
    }

    fn regroup(&mut self) -> Result<()> {
        self.job = match self.job.regroup() {
            Err(out @ CollectiveError::Transport(TransportError::Excluded { .. })) => {
                (self.stage, self.shares, self.start) = (Stage::Joining, None, Start::default());
                let job = self.job.rejoin().map_err(|_| out.clone())?;
                warn(&format!("{out}; it has joined again as rank {}", job.job_rank()));
                job
            }
            other => other?,
        };
        self.start.lost.extend(&self.job.membership().left);
        Ok(())
    }
}
