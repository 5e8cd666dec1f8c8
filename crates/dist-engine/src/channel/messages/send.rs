//! Sends. Those to one rank leave one after the other, in the order in which they began.
#![allow(unsafe_code)]

use super::state::{Slot, Stage, State};
use super::transfer::{Buffer, Envelope, Label, Wish};
use crate::backoff::Effort;
use crate::carrier::{Loan, Outgoing};
use crate::channel::Channel;
use crate::link::flow::{WINDOW, message_window};
use crate::link::matching::Sent;

/// The most bytes in a small message.
const SMALL: usize = 4096;
/// A blocking send up to this size is always copied, so that it waits for no receiver, not even one that is reading it.
const EAGER: usize = 1 << 20;
/// Any other is always copied up to this size, which is faster.
const COPIED: usize = 16 << 10;

fn envelope(wish: &Wish, to: usize) -> Envelope {
    Envelope { rank: to, tag: wish.tag.unwrap_or(0), kind: wish.kind, len: wish.len() }
}

impl State {
    /// Sends a small message at once if nothing is before it, which needs no slot.
    #[inline]
    pub(super) fn send_now(&mut self, channel: &Channel, wish: &Wish) -> Option<Envelope> {
        let (Buffer::Send(data), Some(to)) = (wish.buffer, wish.rank) else { return None };
        if data.len() > COPIED
            || to == channel.members.rank
            || self.known_peer(to).is_some_and(|it| !it.sends.is_empty())
        {
            return None;
        }
        let (envelope @ Envelope { tag, kind, len, .. }, peer) = (envelope(wish, to), channel.members.job_ranks()[to]);
        let (label, _) = Label::next(tag, kind, len, channel.endpoint.max_piece);
        // SAFETY: the caller has the transfer, which borrows the message.
        match channel.try_send(peer, label, Outgoing::Parts(&[unsafe { &*data }]), WINDOW, Effort::Poll) {
            Sent::Whole => Some(envelope),
            Sent::Unflushed => {
                // The link has a copy, and the monitor writes the rest.
                channel.endpoint.link(peer, channel.lane).wake_monitor();
                Some(envelope)
            }
            Sent::NoRoom | Sent::NotYet | Sent::NoCarrier => None,
        }
    }

    pub(super) fn post_send(&mut self, channel: &Channel, slot: usize, to: usize, is_blocking: bool) {
        let wish = self.slots[slot].wish;
        if let (Buffer::Send(data), true) = (wish.buffer, to == channel.members.rank) {
            // SAFETY: the transfer is not done, so its buffer is valid.
            let outcome = self.deliver(channel, envelope(&wish, to), unsafe { &*data });
            return self.finish(slot, outcome.map(|()| envelope(&wish, to)).map_err(Box::new));
        }
        self.activate(to);
        if wish.len() > if is_blocking { EAGER } else { COPIED } {
            self.choose_path(channel, slot, channel.members.job_ranks()[to], is_blocking);
        }
        self.peer(to).sends.push_back(slot);
    }

    /// Decides whether a large message is lent. Sends that are under way together are timed as one.
    fn choose_path(&mut self, channel: &Channel, slot: usize, peer: usize, is_blocking: bool) {
        let (endpoint, topology, own) = (&channel.endpoint, channel.endpoint.topology(), &mut self.slots[slot]);
        let Buffer::Send(data) = own.wish.buffer else { return };
        if !endpoint.arena.is_enabled() || topology.shared[peer] != topology.shared[endpoint.rank()] {
            return;
        }
        if self.timed.0 == 0 {
            let is_shared = endpoint.arena.contains(data.addr());
            let option = self.tuner.choose(u8::from(is_shared) | u8::from(is_blocking) << 1, data.len(), 2);
            self.timed.1 = endpoint.config.single_copy.unwrap_or(is_shared == (option == 0));
        }
        (own.lends, own.is_timed, self.timed.0) = (self.timed.1, true, self.timed.0 + 1);
    }

    /// Ends the sends to a rank that have left, and moves the next ones, up to one piece of a long message.
    #[inline]
    pub(super) fn send_to(&mut self, channel: &Channel, rank: usize, effort: Effort) {
        let peer = channel.members.job_ranks()[rank];
        let mut at = 0;
        while let Some(&slot) = self.peer(rank).flushing.get(at) {
            let is_settled = settle(channel, peer, (slot, &self.slots[slot]), effort);
            if channel.try_flush(peer, effort) && is_settled {
                self.peer(rank).flushing.remove(at);
                self.finish(slot, Ok(envelope(&self.slots[slot].wish, rank)));
            } else {
                at += 1;
            }
        }
        while let Some(&slot) = self.peer(rank).sends.front() {
            let own = &mut self.slots[slot];
            let before = own.moved;
            let stage = send_piece(channel, peer, (slot, own), effort);
            self.moves += u64::from(own.moved != before);
            let Some(stage) = stage else { return };
            self.peer(rank).sends.pop_front();
            if let Stage::Flushing = stage {
                (self.slots[slot].stage, self.moves) = (stage, self.moves + 1);
                self.peer(rank).flushing.push(slot);
            } else {
                self.finish(slot, Ok(envelope(&self.slots[slot].wish, rank)));
            }
        }
    }
}

/// Whether a send has no loan open. Only the sender can help a receiver that has refused one.
fn settle(channel: &Channel, peer: usize, (slot, own): (usize, &Slot), effort: Effort) -> bool {
    !own.lends || channel.endpoint.link(peer, channel.lane).try_settle((channel.id, slot + 1), effort)
}

/// Gives the send's next stage once the link has taken its last piece.
fn send_piece(channel: &Channel, peer: usize, (slot, own): (usize, &mut Slot), effort: Effort) -> Option<Stage> {
    let Buffer::Send(data) = own.wish.buffer else { unreachable!("it is a send") };
    // SAFETY: the transfer is not done, so its buffer is valid.
    let rest = unsafe { &(&*data)[own.moved..] };
    let (label, len) = Label::next(own.wish.tag.unwrap_or(0), own.wish.kind, rest.len(), channel.endpoint.max_piece);
    let is_moving = matches!(own.stage, Stage::Moving);
    if is_moving && effort > Effort::Poll {
        settle(channel, peer, (slot, own), effort);
    }
    let window = message_window(own.moved, len, channel.wide_window);
    let sent = if own.lends {
        // SAFETY: the transfer is not done before its loans are settled or revoked.
        let loan = unsafe { Loan::new(&rest[..len], (channel.id, slot + 1), None) };
        channel.try_send(peer, label, Outgoing::Loan(&loan), window, effort)
    } else {
        channel.try_send(peer, label, Outgoing::Parts(&[&rest[..len]]), window, effort)
    };
    match sent {
        Sent::Whole if len == rest.len() && !own.lends => return Some(Stage::Done(Ok(Envelope::default()))),
        Sent::Whole | Sent::Unflushed if len == rest.len() => return Some(Stage::Flushing),
        Sent::Whole | Sent::Unflushed => (own.stage, own.moved) = (Stage::Moving, own.moved + len),
        // The end of the piece before may be what the receiver needs before it can give credit.
        Sent::NotYet if is_moving => drop(channel.try_flush(peer, effort)),
        // Few small messages fill a carrier, so a run of them would otherwise stop for a sleep again and again.
        Sent::NoRoom if effort == Effort::Drain && data.len() <= SMALL && !own.has_asked_to_drain => {
            own.has_asked_to_drain = true;
            channel.ask_to_drain(peer);
        }
        Sent::NotYet | Sent::NoRoom | Sent::NoCarrier => {}
    }
    None
}
