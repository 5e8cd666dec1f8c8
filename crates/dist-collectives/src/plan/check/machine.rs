//! Runs all ranks' steps on symbolic elements.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use super::values::{Expressions, Value};
use super::{Flaw, FlawKind, Sent, Step};
use crate::plan::{PARTIAL_SLOTS, Place, Source};

/// A rank's buffers.
pub(super) struct Buffers {
    pub(super) input: Vec<Value>,
    pub(super) output: Vec<Value>,
}

struct Rank {
    buffers: Buffers,
    partials: Vec<Value>,
    /// One bit for each rank that this one has heard from, directly or through others.
    heard: Rc<Vec<u64>>,
    /// The parts of the output that it has lent, by receiver, each with the number of its piece on that link.
    loans: HashMap<usize, VecDeque<(u32, Range<usize>)>>,
    /// How many of those loans hold each element of the output.
    lent: Vec<u32>,
}

impl Rank {
    fn lend(&mut self, to: usize, number: u32, elements: Range<usize>) {
        self.lent[elements.clone()].iter_mut().for_each(|loans| *loans += 1);
        self.loans.entry(to).or_default().push_back((number, elements));
    }

    /// Only a word from the receiver itself ends a loan, so the proof holds for every interleaving.
    fn end_loans(&mut self, receiver: usize, taken: u32) {
        let Some(loans) = self.loans.get_mut(&receiver) else { return };
        while let Some((_, elements)) = loans.pop_front_if(|(number, _)| *number < taken) {
            self.lent[elements].iter_mut().for_each(|loans| *loans -= 1);
        }
    }

    fn at(&mut self, place: Place, len: usize) -> Result<&mut [Value], FlawKind> {
        let (values, at) = match place {
            Place::Input(at) => (&mut self.buffers.input, at),
            Place::Output(at) => (&mut self.buffers.output, at),
            Place::Partial(at) => (&mut self.partials, at),
        };
        values.get_mut(at..at + len).ok_or(FlawKind::BadStep)
    }
}

struct Piece {
    values: Range<usize>,
    is_partial: bool,
    heard: Rc<Vec<u64>>,
    /// How many pieces its sender had taken from its receiver.
    taken: u32,
    /// The piece behind it on its link.
    next: u32,
}

/// The unreceived pieces from one rank to another.
#[derive(Clone, Copy, Default)]
struct Link {
    first: u32,
    last: u32,
    len: u32,
    taken: u32,
}

pub(super) struct Machine {
    piece: usize,
    /// How many pieces a link holds.
    in_flight: usize,
    ranks: Vec<Rank>,
    links: Vec<Link>,
    pieces: Vec<Piece>,
    /// The contents of every piece, and then those of the current step's local operands.
    values: Vec<Value>,
    pub(super) expressions: Expressions,
}

impl Machine {
    pub(super) fn new(piece: usize, in_flight: usize, buffers: Vec<Buffers>) -> Self {
        let count = buffers.len();
        let rank = |(rank, buffers): (usize, Buffers)| {
            let mut heard = vec![0; count.div_ceil(64)];
            heard[rank / 64] = 1 << (rank % 64);
            let (partials, lent) = (vec![Value::UNWRITTEN; PARTIAL_SLOTS * piece], vec![0; buffers.output.len()]);
            Rank { buffers, partials, heard: Rc::new(heard), loans: HashMap::new(), lent }
        };
        let (ranks, links) =
            (buffers.into_iter().enumerate().map(rank).collect(), vec![Link::default(); count * count]);
        Self {
            piece,
            in_flight,
            ranks,
            links,
            pieces: Vec::new(),
            values: Vec::new(),
            expressions: Expressions::new(count),
        }
    }

    pub(super) fn output(&self, rank: usize) -> &[Value] {
        &self.ranks[rank].buffers.output
    }

    pub(super) fn has_heard_from_all(&self, rank: usize) -> bool {
        self.ranks[rank].heard.iter().map(|word| word.count_ones() as usize).sum::<usize>() == self.ranks.len()
    }

    pub(super) fn run(&mut self, steps: &[Vec<Step>]) -> Result<(), Flaw> {
        let count = self.ranks.len();
        let (mut done, mut waits_for) = (vec![0; count], vec![None; count]);
        let mut ready: VecDeque<usize> = (0..count).collect();
        while let Some(rank) = ready.pop_front() {
            while let Some(&step) = steps[rank].get(done[rank]) {
                let flaw = |kind| Flaw { rank, kind };
                let peer = self.peer_of(rank, step).map_err(flaw)?;
                if let Some((peer, false)) = peer {
                    waits_for[rank] = Some(peer);
                    break;
                }
                self.perform(rank, step).map_err(flaw)?;
                done[rank] += 1;
                if let Some((peer, _)) = peer
                    && waits_for[peer].take_if(|waited| *waited == rank).is_some()
                {
                    ready.push_back(peer);
                }
            }
        }
        if let Some(rank) = waits_for.iter().position(Option::is_some) {
            return Err(Flaw { rank, kind: FlawKind::Deadlock });
        }
        match self.links.iter().position(|link| link.len > 0) {
            Some(link) => Err(Flaw { rank: link % count, kind: FlawKind::NeverReceived }),
            None => Ok(()),
        }
    }

    /// The other rank in a step, if any, and whether the step can go ahead.
    fn peer_of(&mut self, rank: usize, step: Step) -> Result<Option<(usize, bool)>, FlawKind> {
        let peer = match step {
            Step::Send { to, .. } => to,
            Step::Set { from: source, .. }
            | Step::Fold { left: Source::Local(_), right: source, .. }
            | Step::Fold { left: source, right: Source::Local(_), .. } => match source {
                Source::Local(_) => return Ok(None),
                Source::Peer(from) | Source::PeerPartial(from) => from,
            },
            Step::Fold { .. } => return Err(FlawKind::BadStep),
        };
        if peer == rank || peer >= self.ranks.len() {
            return Err(FlawKind::BadStep);
        }
        Ok(Some(match step {
            Step::Send { .. } => (peer, (self.link(rank, peer).len as usize) < self.in_flight),
            _ => (peer, self.link(peer, rank).len > 0),
        }))
    }

    fn link(&mut self, from: usize, to: usize) -> &mut Link {
        &mut self.links[from * self.ranks.len() + to]
    }

    fn perform(&mut self, rank: usize, step: Step) -> Result<(), FlawKind> {
        let kept = self.values.len();
        let (into, (first, from_partial), second, len) = match step {
            Step::Send { from: Place::Partial(_), kind: Sent::Lent | Sent::Copied, .. } => {
                return Err(FlawKind::BadStep);
            }
            Step::Send { to, from, len, kind } => {
                let (values, _) = self.read(rank, Source::Local(from), len)?;
                let number = self.pieces.len() as u32;
                let (heard, taken) = (Rc::clone(&self.ranks[rank].heard), self.link(to, rank).taken);
                self.pieces.push(Piece { values, is_partial: kind == Sent::Partial, heard, taken, next: 0 });
                if let (Sent::Lent, Place::Output(at)) = (kind, from) {
                    let Link { taken, len: unread, .. } = *self.link(rank, to);
                    self.ranks[rank].lend(to, taken + unread, at..at + len);
                }
                let link = self.link(rank, to);
                link.len += 1;
                match (std::mem::replace(&mut link.last, number), link.len) {
                    (_, 1) => link.first = number,
                    (before, _) => self.pieces[before as usize].next = number,
                }
                return Ok(());
            }
            Step::Set { into: Place::Input(_), .. } | Step::Fold { into: Place::Input(_), .. } => {
                return Err(FlawKind::BadStep);
            }
            Step::Set { into, from, len } => (into, self.read(rank, from, len)?, None, len),
            Step::Fold { into, left, right, len } => {
                (into, self.read(rank, left, len)?, Some(self.read(rank, right, len)?.0), len)
            }
        };
        if let Place::Output(at) = into
            && self.ranks[rank].lent.iter().skip(at).take(len).any(|&loans| loans > 0)
        {
            return Err(FlawKind::ChangedWhileLent);
        }
        let finishes = !into.is_partial() && (from_partial || second.is_some());
        for (index, target) in self.ranks[rank].at(into, len)?.iter_mut().enumerate() {
            let mut value = self.values[first.start + index];
            if let Some(second) = &second {
                value = self.expressions.fold(value, self.values[second.start + index])?;
            }
            if finishes && value.is_finished {
                return Err(FlawKind::RoundedTwice);
            }
            *target = Value { is_finished: value.is_finished || finishes, ..value };
        }
        self.values.truncate(kept);
        Ok(())
    }

    /// Where the elements of `source` are in `values`, and whether they have the accumulator's type.
    fn read(&mut self, rank: usize, source: Source, len: usize) -> Result<(Range<usize>, bool), FlawKind> {
        let (from, is_partial) = match source {
            _ if len > self.piece => return Err(FlawKind::BadStep),
            Source::Local(place) => {
                let values = self.ranks[rank].at(place, len)?;
                if values.contains(&Value::UNWRITTEN) {
                    return Err(FlawKind::Unwritten);
                }
                self.values.extend_from_slice(values);
                return Ok((self.values.len() - len..self.values.len(), place.is_partial()));
            }
            Source::Peer(from) => (from, false),
            Source::PeerPartial(from) => (from, true),
        };
        let link = &mut self.links[from * self.ranks.len() + rank];
        let piece = &self.pieces[link.first as usize];
        (link.first, link.len, link.taken) = (piece.next, link.len - 1, link.taken + 1);
        self.ranks[rank].end_loans(from, piece.taken);
        if piece.values.len() != len || piece.is_partial != is_partial {
            return Err(FlawKind::PieceMismatch);
        }
        let heard = &mut self.ranks[rank].heard;
        if heard.iter().zip(piece.heard.iter()).any(|(mine, theirs)| theirs & !mine != 0) {
            Rc::make_mut(heard).iter_mut().zip(piece.heard.iter()).for_each(|(mine, theirs)| *mine |= theirs);
        }
        Ok((piece.values.clone(), is_partial))
    }
}
