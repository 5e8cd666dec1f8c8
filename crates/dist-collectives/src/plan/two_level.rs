//! Reduce-scatter and all-gather that fold and fan out within each host, so that a piece crosses between two hosts
//! once. Allreduce is one after the other.
//!
//! Each piece has an *owner*, and on every host a *relay*: the owner itself on its own host. The hosts work in *turns*.
//! In turn `k` of a round, host `h` deals with the pieces that host `h + k` owns, one in each *lane*; there are as many
//! lanes as the smallest host has ranks, and larger hosts' further owners wait for a later *pass*. A turn has six
//! stages, and different turns are in different stages at once:
//!
//! ```text
//! reduce-scatter:  ranks --offer--> relay --condense--> owner, which merges
//! all-gather:      owner --publish--> relay --spread--> ranks, which collect
//! ```
//!
//! An owner folds each host's ranks in order, and then the hosts, from its own downward. Partial results travel
//! unrounded. It takes three slots of scratch, however many hosts there are.

use super::Place::{Input, Output, Partial};
use super::Source::{Local, Peer, PeerPartial};
use super::shares::BlockCyclic;
use super::{ACCUMULATOR, Outcome, Place, Plan, Shares, Span, Steps, wrap};

impl Plan<'_> {
    /// Only the first ranks of each host own pieces, so that all hosts own as many.
    pub(super) fn two_level_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let lanes = self.layout.smallest_host();
        let blocks = BlockCyclic::new(len, self.piece, self.layout.hosts() * lanes);
        let pieces = Pieces::Cyclic(blocks);
        Schedule::new(self, pieces, blocks.rounds, 1).run(steps, Halves::Both)
    }

    pub(super) fn two_level_reduce_scatter<S: Steps>(&self, steps: &mut S, shares: Shares<'_>) -> Outcome<S> {
        self.schedule_of(shares).run(steps, Halves::Reduce)
    }

    pub(super) fn two_level_all_gather<S: Steps>(
        &self,
        steps: &mut S,
        shares: Shares<'_>,
        in_place: bool,
    ) -> Outcome<S> {
        self.schedule_of(shares).run(steps, Halves::Gather { in_place })
    }

    fn schedule_of<'a>(&'a self, shares: Shares<'a>) -> Schedule<'a> {
        let passes = self.layout.largest_host().div_ceil(self.layout.smallest_host());
        Schedule::new(self, Pieces::Shared(shares), self.rounds(shares.longest()), passes)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Halves {
    Reduce,
    Gather { in_place: bool },
    Both,
}

#[derive(Clone, Copy)]
enum Pieces<'a> {
    Cyclic(BlockCyclic),
    Shared(Shares<'a>),
}

#[derive(Clone, Copy)]
struct Turn {
    round: usize,
    pass: usize,
    /// How many hosts ahead the owners are.
    distance: usize,
}

/// A piece, as one host sees it.
struct Job {
    owner: usize,
    relay: usize,
    span: Span,
}

struct Schedule<'a> {
    plan: &'a Plan<'a>,
    pieces: Pieces<'a>,
    rounds: usize,
    passes: usize,
    lanes: usize,
    hosts: usize,
    host: usize,
    local_rank: usize,
}

impl<'a> Schedule<'a> {
    fn new(plan: &'a Plan<'a>, pieces: Pieces<'a>, rounds: usize, passes: usize) -> Self {
        let (host, local_rank) = plan.layout.local_rank(plan.rank);
        Self {
            plan,
            pieces,
            rounds,
            passes,
            lanes: plan.layout.smallest_host(),
            hosts: plan.layout.hosts(),
            host,
            local_rank,
        }
    }

    /// A piece is taken one tick after it is sent within a host, and `flight` ticks after between hosts. Every tick
    /// takes pieces in the order in which it sends them, which keeps the two streams on each link apart.
    fn run<S: Steps>(&self, steps: &mut S, halves: Halves) -> Outcome<S> {
        let turns = self.rounds * self.passes * self.hosts;
        let flight = self.plan.depth.clamp(1, turns.max(self.hosts));
        // An owner's total takes a slot until the other hosts' pieces have come. So it starts that many laps late.
        let lag = (flight - 1) / self.hosts * self.hosts;
        let gather_start = if halves == Halves::Both { self.hosts - 1 + flight } else { 0 };
        for tick in 0..turns + gather_start + flight + 1 {
            let turn = |delay: usize| {
                let number = tick.checked_sub(delay).filter(|&number| number < turns)?;
                let (lap, distance) = (number / self.hosts, number % self.hosts);
                Some(Turn { round: lap / self.passes, pass: lap % self.passes, distance })
            };
            let lagging = |delay: usize| {
                let is_own = |turn: &Turn| turn.distance == 0;
                turn(delay).filter(|turn| !is_own(turn)).or_else(|| turn(delay + lag).filter(is_own))
            };
            if !matches!(halves, Halves::Gather { .. }) {
                lagging(0).map_or(Ok(()), |turn| self.offer(steps, turn))?;
                lagging(1).map_or(Ok(()), |turn| self.condense(steps, turn))?;
                turn(1 + flight).map_or(Ok(()), |turn| self.merge(steps, turn))?;
            }
            if halves != Halves::Reduce {
                let copy_in = halves == Halves::Gather { in_place: false };
                turn(gather_start).map_or(Ok(()), |turn| self.publish(steps, turn, copy_in))?;
                turn(gather_start + flight).map_or(Ok(()), |turn| self.spread(steps, turn))?;
                turn(gather_start + flight + 1).map_or(Ok(()), |turn| self.collect(steps, turn))?;
            }
        }
        Ok(())
    }

    fn offer<S: Steps>(&self, steps: &mut S, turn: Turn) -> Outcome<S> {
        self.relayed_by_others(turn)
            .try_for_each(|job| steps.send(job.relay, self.contribution(job.span), job.span.len))
    }

    fn condense<S: Steps>(&self, steps: &mut S, turn: Turn) -> Outcome<S> {
        let Some(Job { owner, span, .. }) = self.relayed_here(turn) else { return Ok(()) };
        let into = if turn.distance == 0 { self.total(turn, span) } else { ACCUMULATOR };
        self.plan.fold_in_order(steps, self.neighbours(), self.contribution(span), into, span.len)?;
        if turn.distance == 0 { Ok(()) } else { steps.send_partial(owner, into, span.len) }
    }

    fn merge<S: Steps>(&self, steps: &mut S, turn: Turn) -> Outcome<S> {
        match self.owned_here(turn) {
            Some(Job { relay, span, .. }) if turn.distance > 0 => {
                let so_far = self.total(Turn { distance: 0, ..turn }, span);
                steps.fold(self.total(turn, span), Local(so_far), PeerPartial(relay), span.len)
            }
            _ => Ok(()),
        }
    }

    fn publish<S: Steps>(&self, steps: &mut S, turn: Turn, copy_in: bool) -> Outcome<S> {
        let Some(Job { relay, span: Span { at, len }, .. }) = self.owned_here(turn) else { return Ok(()) };
        match turn.distance {
            0 if copy_in => steps.set(Output(at), Local(Input(turn.round * self.plan.piece)), len),
            0 => Ok(()),
            _ => steps.send(relay, Output(at), len),
        }
    }

    fn spread<S: Steps>(&self, steps: &mut S, turn: Turn) -> Outcome<S> {
        let Some(Job { owner, relay, span: Span { at, len } }) = self.relayed_here(turn) else { return Ok(()) };
        if owner != relay {
            steps.set(Output(at), Peer(owner), len)?;
        }
        self.neighbours().filter(|&rank| rank != relay).try_for_each(|rank| steps.send(rank, Output(at), len))
    }

    fn collect<S: Steps>(&self, steps: &mut S, turn: Turn) -> Outcome<S> {
        self.relayed_by_others(turn).try_for_each(|job| steps.set(Output(job.span.at), Peer(job.relay), job.span.len))
    }

    fn neighbours(&self) -> impl ExactSizeIterator<Item = usize> {
        self.plan.layout.members(self.host).iter().copied()
    }

    /// What `host` deals with in one lane of a turn, if anything.
    fn job(&self, host: usize, turn: Turn, lane: usize) -> Option<Job> {
        let (layout, owner_host) = (self.plan.layout, wrap(host + turn.distance, self.hosts));
        let owner = *layout.members(owner_host).get(turn.pass * self.lanes + lane)?;
        let span = match self.pieces {
            Pieces::Cyclic(blocks) => blocks.piece(owner_host * self.lanes + lane, turn.round),
            Pieces::Shared(shares) => self.plan.piece_of(shares.of(owner), turn.round)?,
        };
        Some(Job { owner, relay: if turn.distance == 0 { owner } else { layout.members(host)[lane] }, span })
    }

    fn relayed_by_others(&self, turn: Turn) -> impl Iterator<Item = Job> {
        (0..self.lanes)
            .filter_map(move |lane| self.job(self.host, turn, lane))
            .filter(|job| job.relay != self.plan.rank)
    }

    fn relayed_here(&self, turn: Turn) -> Option<Job> {
        self.job(self.host, turn, self.local_rank % self.lanes).filter(|job| job.relay == self.plan.rank)
    }

    fn owned_here(&self, turn: Turn) -> Option<Job> {
        let behind = wrap(self.host + self.hosts - turn.distance, self.hosts);
        self.job(behind, turn, self.local_rank % self.lanes).filter(|job| job.owner == self.plan.rank)
    }

    fn contribution(&self, span: Span) -> Place {
        match self.pieces {
            Pieces::Cyclic(_) => Output(span.at),
            Pieces::Shared(_) => Input(span.at),
        }
    }

    /// Where an owner has its piece after `turn`. A round starts before the last one ends, so they alternate slots.
    fn total(&self, turn: Turn, span: Span) -> Place {
        match self.pieces {
            _ if turn.distance + 1 < self.hosts => Partial((1 + turn.round % 2) * self.plan.piece),
            Pieces::Cyclic(_) => Output(span.at),
            Pieces::Shared(_) => Output(turn.round * self.plan.piece),
        }
    }
}
