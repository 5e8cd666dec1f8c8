//! Moving a model and its optimizer from the ranks that have them to the ranks that train next.

use dist_collectives::Communicator;
use serde::{Deserialize, Serialize};

use super::backward::Accumulator;
use super::{OptimizerState, Replica, Role};
use crate::seat::Seat;
use crate::{Buffer, Result, Strategy};

/// A replica's counters.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    steps: u64,
    expected_weight: u64,
    local_steps: u64,
}

/// The shares of a seat that this rank has not taken yet: those of the weights, and then the optimizer's.
pub(crate) struct Shares<B> {
    seat: Seat,
    tensors: Vec<B>,
}

impl<B: Buffer> Replica<B> {
    /// Drops the step in progress. Its groups must have failed, or else it waits for the transfers under way.
    pub(crate) fn abandon_step(&mut self) {
        self.prefetch.take().into_iter().for_each(|(_, job)| drop(job.wait()));
        self.exchange.abandon();
        self.current = Accumulator::new(self.specs.len());
    }

    /// The tensors that the forward pass itself changes.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &B> {
        self.specs.iter().zip(&self.wholes).filter(|(spec, _)| spec.role == Role::Buffer).flat_map(|(_, whole)| whole)
    }

    /// Tells apart the ranks that cannot take each other's tensors, or would not take the same steps.
    pub(crate) fn checksum_of_setup(&self, optimizer: &[OptimizerState<B>]) -> u32 {
        let model: Vec<_> = self.specs.iter().map(|spec| (&spec.name, spec.describe())).collect();
        let kinds = |of: &OptimizerState<B>| of.buffers.iter().map(|(kind, b)| (*kind, b.element_type())).collect();
        let optimizer: Vec<(usize, Vec<_>)> = optimizer.iter().map(|of| (of.index, kinds(of))).collect();
        crc32fast::hash(format!("{model:?} {optimizer:?} {:?}", self.options).as_bytes())
    }

    pub(crate) fn progress(&self) -> Progress {
        let local_steps = self.local_steps.as_ref().map_or(0, |local| local.steps);
        Progress { steps: self.steps, expected_weight: self.expected_weight, local_steps }
    }

    /// Takes another rank's counters. A `newcomer` has got that rank's weights too.
    pub(crate) fn set_progress(&mut self, progress: Progress, newcomer: bool) {
        (self.steps, self.expected_weight) = (progress.steps, progress.expected_weight);
        self.local_steps.iter_mut().filter(|_| newcomer).for_each(|local| local.take_over(progress.local_steps));
    }

    /// Brings the shares up to date with the whole copies, unless they are the newer. Tells whether those are usable.
    pub(crate) fn update_shares(&mut self) -> Result<bool> {
        if !self.wholes_are_stale {
            self.follow_wholes()?;
        }
        Ok(!self.wholes_are_stale)
    }

    /// Has the next [`refresh_wholes`](Self::refresh_wholes) make the whole copies again from the shares.
    pub(crate) fn distrust_wholes(&mut self) {
        self.wholes_are_stale = true;
    }

    /// Gives each rank of `comm` what its seat in `after` needs and its seat in `before` lacks. Collective.
    ///
    /// `before` must have every seat of one group. A rank that had a seat keeps all that it had, so a failure loses
    /// nothing. Every rank goes through the same transfers in the same order, so none can wait for another in a circle.
    pub(crate) fn hand_over(
        &self,
        comm: &Communicator,
        optimizer: &[OptimizerState<B>],
        before: &[Option<Seat>],
        after: &[Option<Seat>],
    ) -> Result<Option<Shares<B>>> {
        let moves = |(rank, seat): (usize, &Option<Seat>)| seat.filter(|_| *seat != before[rank]).map(|s| (rank, s));
        let movers: Vec<_> = after.iter().enumerate().filter_map(moves).collect();
        let Some((first, old)) = before.iter().enumerate().find_map(|(rank, seat)| Some((rank, (*seat)?))) else {
            return Ok(None);
        };
        for whole in self.unsharded(optimizer) {
            let mut newcomers = movers.iter().filter(|(to, _)| before[*to].is_none());
            newcomers.try_for_each(|&(to, _)| pass(comm, (first, || whole.clone()), (to, || whole.clone())))?;
        }

        let own = movers.iter().find(|(rank, _)| *rank == comm.rank());
        let shares = own.map(|&(_, seat)| self.empty_shares(seat, optimizer)).transpose()?;
        let owners: Vec<_> =
            old.group().filter_map(|s| Some((s, before.iter().position(|b| *b == Some(s))?))).collect();
        for (number, (len, held)) in self.sharded(optimizer).into_iter().enumerate() {
            for (&(to, seat), &(old, owner)) in movers.iter().flat_map(|to| owners.iter().map(move |from| (to, from))) {
                let (has, needs) = (old.share(len), seat.share(len));
                let (start, end) = (has.start.max(needs.start), has.end.min(needs.end));
                if start < end {
                    let source = || held.slice(start - has.start..end - has.start);
                    let own = || &shares.as_ref().expect("a rank that moves has made room").tensors[number];
                    let target = || own().slice(start - needs.start..end - needs.start);
                    pass(comm, (if before[to] == Some(old) { to } else { owner }, source), (to, target))?;
                }
            }
        }
        Ok(shares)
    }

    /// Zeros for all that is sharded.
    pub(crate) fn empty_shares(&self, seat: Seat, optimizer: &[OptimizerState<B>]) -> Result<Shares<B>> {
        let zeros = |(len, like): (usize, &B)| self.zeros(like.element_type(), seat.share(len).len());
        Ok(Shares { seat, tensors: self.sharded(optimizer).into_iter().map(zeros).collect::<Result<_>>()? })
    }

    /// Takes a seat, and gives what the optimizer's buffers must then hold. [`reconnect`](Self::reconnect) must follow.
    pub(crate) fn take_seat(&mut self, Shares { seat, tensors }: Shares<B>) -> impl Iterator<Item = B> + use<B> {
        let mut tensors = tensors.into_iter();
        self.shares.iter_mut().flatten().zip(&mut tensors).for_each(|(share, new)| *share = new);
        self.seat = seat;
        tensors
    }

    /// All that every rank has whole, but for what it can make from the shares.
    fn unsharded<'a>(&'a self, optimizer: &'a [OptimizerState<B>]) -> Vec<&'a B> {
        let wholes = self.wholes.iter().zip(&self.shares).filter(|(_, share)| share.is_none()).flat_map(|pair| pair.0);
        let optimizer = optimizer.iter().filter(|_| self.options.strategy == Strategy::NoShard);
        let optimizer = optimizer.flat_map(|of| &of.buffers).map(|(_, buffer)| buffer);
        wholes.chain(optimizer).chain(self.local_steps.iter().flat_map(|local| local.outer_state())).collect()
    }

    /// This rank's share of each sharded tensor, with the length of the whole.
    fn sharded<'a>(&'a self, optimizer: &'a [OptimizerState<B>]) -> Vec<(usize, &'a B)> {
        let weights = self.shares.iter().enumerate().filter_map(|(index, share)| Some((index, share.as_ref()?)));
        let optimizer = optimizer.iter().filter(|_| self.options.strategy != Strategy::NoShard);
        let optimizer = optimizer.flat_map(|of| of.buffers.iter().map(|(_, buffer)| (of.index, buffer)));
        weights.chain(optimizer).map(|(index, share)| (self.specs[index].len(), share)).collect()
    }
}

/// Copies a buffer of one rank to one of another, or of the same. Each rank makes only its own.
fn pass<B: Buffer>(
    comm: &Communicator,
    (from, source): (usize, impl Fn() -> B),
    (to, target): (usize, impl Fn() -> B),
) -> Result<()> {
    match (comm.rank() == from, comm.rank() == to) {
        (true, true) => target().copy_from(&source()),
        (true, false) => Ok(source().read(|bytes| comm.send(bytes, to))??),
        (false, true) => Ok(target().write(|bytes| comm.recv(bytes, from))??),
        (false, false) => Ok(()),
    }
}
