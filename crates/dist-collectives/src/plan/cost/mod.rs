//! What a call would cost on a cluster: the selector's own choice of plan, run step by step against clocks.
//!
//! Each rank has one processor, and a link of its own to the network. Folding is free, credit never runs out, and the
//! network is never congested.

mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;

use dist_transport::testing::Simulation;

use super::{Outcome, Place, Plan, Shares, Source, Steps, Task};
use crate::layout::Layout;
use crate::select::{Choice, Facts, Selector};
use crate::{Algorithm, Operation};

/// The bytes in an element.
const ELEMENT: usize = size_of::<f32>();

/// Times are in microseconds.
struct Medium {
    latency: f64,
    /// What a message takes of the processor at each end.
    overhead: f64,
    bytes_a_microsecond: f64,
}

const NETWORK: Medium = Medium { latency: 20.0, overhead: 3.0, bytes_a_microsecond: 25_000.0 / 8.0 };
/// Here the processor also moves the bytes, at each end.
const MEMORY: Medium = Medium { latency: 0.5, overhead: 0.5, bytes_a_microsecond: 10_000.0 };

/// Hosts that each have as many ranks, numbered host by host.
struct Cluster {
    ranks: usize,
    per_host: usize,
    layout: Layout,
    selector: Selector,
}

/// Each is that of the rank which has the most.
#[derive(Debug, Default)]
struct Cost {
    microseconds: f64,
    /// Sent or received, whichever is more.
    messages: usize,
    network_bytes: usize,
    /// The ranks that it exchanges messages with.
    peers: usize,
}

#[derive(Clone, Copy)]
struct Message {
    peer: u32,
    bytes: u32,
    is_sent: bool,
}

#[derive(Default)]
struct Messages(VecDeque<Message>);

impl Messages {
    fn add(&mut self, peer: usize, len: usize, is_sent: bool) -> Outcome<Self> {
        self.0.push_back(Message { peer: peer as u32, bytes: (len * ELEMENT) as u32, is_sent });
        Ok(())
    }
}

impl Steps for Messages {
    type Error = Infallible;

    fn send(&mut self, to: usize, _: Place, len: usize) -> Outcome<Self> {
        self.add(to, len, true)
    }

    fn send_copy(&mut self, to: usize, _: Place, len: usize) -> Outcome<Self> {
        self.add(to, len, true)
    }

    fn send_partial(&mut self, to: usize, _: Place, len: usize) -> Outcome<Self> {
        self.add(to, len, true)
    }

    fn set(&mut self, _: Place, from: Source, len: usize) -> Outcome<Self> {
        if let Source::Peer(peer) | Source::PeerPartial(peer) = from { self.add(peer, len, false) } else { Ok(()) }
    }

    fn fold(&mut self, into: Place, left: Source, right: Source, len: usize) -> Outcome<Self> {
        [left, right].into_iter().try_for_each(|from| self.set(into, from, len))
    }
}

/// Pairs are for receiving and for sending.
#[derive(Default)]
struct Rank {
    /// What it has yet to do, once it has begun.
    plan: Option<Messages>,
    /// For each peer, when the messages that it has sent will be here.
    arrivals: BTreeMap<usize, VecDeque<f64>>,
    waits_for: Option<usize>,
    clock: f64,
    link_free_at: [f64; 2],
    messages: [usize; 2],
    network_bytes: [usize; 2],
}

impl Rank {
    /// Does one step. A receive passes when its message arrives, and a send gives that.
    fn handle(&mut self, Message { bytes, is_sent, .. }: Message, is_local: bool, arrival: f64) -> f64 {
        let (side, medium) = (usize::from(is_sent), if is_local { MEMORY } else { NETWORK });
        let moving = f64::from(bytes) / medium.bytes_a_microsecond;
        self.messages[side] += 1;
        if is_local {
            self.clock = self.clock.max(arrival) + medium.overhead + moving;
            return self.clock + medium.latency;
        }
        self.network_bytes[side] += bytes as usize;
        let link = &mut self.link_free_at[side];
        if is_sent {
            self.clock += medium.overhead;
            *link = link.max(self.clock) + moving;
        } else {
            *link = arrival.max(*link + moving);
            self.clock = self.clock.max(*link) + medium.overhead;
        }
        *link + medium.latency
    }
}

impl Cluster {
    fn new(ranks: usize, per_host: usize) -> Self {
        let layout = Layout::new(&(0..ranks).map(|rank| rank / per_host).collect::<Vec<_>>());
        let max_piece = Simulation::new(per_host).run(|backend| backend.group().max_piece())[0];
        let selector =
            Selector::new(Facts { ranks, layout: &layout, all_shared_memory: false, oversubscribed: false, max_piece });
        Self { ranks, per_host, layout, selector }
    }

    fn choose(&self, operation: Operation, bytes: usize) -> Choice {
        *self.selector.choose(operation, bytes, None, false).unwrap()
    }

    /// The cost of a call on a whole buffer of `bytes`.
    fn cost(&self, operation: Operation, bytes: usize, choice: Choice) -> Cost {
        use {Algorithm::*, Operation::*};
        // In these plans all hosts do alike, so one can stand for the others. That saves a billion steps.
        let is_alike = matches!(operation, Allreduce | AllGather | ReduceScatter | AllToAll)
            && matches!(choice.algorithm, Direct | ScatterGather | TwoLevel);
        self.run(&self.task(operation, bytes), choice, if is_alike { self.per_host } else { self.ranks })
    }

    fn task(&self, operation: Operation, bytes: usize) -> Task<'static> {
        let (len, root) = (bytes / ELEMENT, 0);
        let shares = Shares::Even(len / self.ranks);
        match operation {
            Operation::Allreduce => Task::Allreduce { len },
            Operation::Reduce => Task::Reduce { len, root },
            Operation::Broadcast => Task::Broadcast { len, root },
            Operation::AllGather => Task::AllGather { shares, in_place: false },
            Operation::Gather => Task::Gather { shares, root },
            Operation::Scatter => Task::Scatter { shares, root },
            Operation::ReduceScatter => Task::ReduceScatter { shares },
            Operation::AllToAll => Task::AllToAll { send: shares, recv: shares },
            Operation::Scan | Operation::ExclusiveScan => Task::Scan { len, exclusive: operation != Operation::Scan },
            Operation::Barrier => unreachable!("a barrier has no plan"),
        }
    }

    /// Runs the first `count` ranks. What one sends to a rank `k * count` further on comes to them from as far back.
    fn run(&self, task: &Task<'_>, Choice { algorithm, piece_bytes, depth, .. }: Choice, count: usize) -> Cost {
        let plan_of = |rank| {
            let (mut messages, layout, piece) = (Messages::default(), &self.layout, piece_bytes / ELEMENT);
            let Ok(()) = Plan { algorithm, layout, rank, ranks: self.ranks, piece, depth }.run(task, &mut messages);
            messages
        };
        let mut ranks: Vec<_> = (0..count).map(|_| Rank::default()).collect();
        let (mut runnable, mut cost): (VecDeque<_>, _) = ((0..count).collect(), Cost::default());
        while let Some(number) = runnable.pop_front() {
            let mut plan = ranks[number].plan.take().unwrap_or_else(|| plan_of(number));
            while let Some(&message) = plan.0.front() {
                let (peer, rank) = (message.peer as usize, &mut ranks[number]);
                let is_local = peer / self.per_host == number / self.per_host;
                let waiting = rank.arrivals.entry(peer).or_default();
                if message.is_sent {
                    let arrival = rank.handle(message, is_local, 0.0);
                    let (to, from) = (peer % count, (number + self.ranks - peer / count * count) % self.ranks);
                    ranks[to].arrivals.entry(from).or_default().push_back(arrival);
                    runnable.extend(ranks[to].waits_for.take_if(|awaited| *awaited == from).map(|_| to));
                } else if let Some(arrival) = waiting.pop_front() {
                    rank.handle(message, is_local, arrival);
                } else {
                    rank.waits_for = Some(peer);
                    break;
                }
                plan.0.pop_front();
            }
            if plan.0.is_empty() {
                cost.include(&std::mem::take(&mut ranks[number]));
            } else {
                ranks[number].plan = Some(plan);
            }
        }
        assert!(
            ranks.iter().all(|rank| rank.plan.is_none() && rank.arrivals.is_empty()),
            "the messages do not pair up"
        );
        cost
    }
}

impl Cost {
    fn include(&mut self, rank: &Rank) {
        self.microseconds = self.microseconds.max(rank.clock);
        self.messages = rank.messages.into_iter().fold(self.messages, usize::max);
        self.network_bytes = rank.network_bytes.into_iter().fold(self.network_bytes, usize::max);
        self.peers = self.peers.max(rank.arrivals.len());
    }
}
