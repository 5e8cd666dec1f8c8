//! Tagged pieces on the RPC lane, with no blocking and no fate shared between peers.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use dist_core::error::{Result, TransportError};
use dist_core::process::clock;

use super::Channel;
use crate::backoff::{Backoff, Effort};
use crate::carrier::{Outgoing, Payload};
use crate::endpoint::waits::MAILBOXES;
use crate::failure::Scope;
use crate::link::flow::WINDOW;
use crate::link::matching::{Received, Sent, Sink};

thread_local! {
    /// How far the `wait` that this thread is polling for has come.
    static EFFORT: Cell<Effort> = const { Cell::new(Effort::Poll) };
}

/// A channel on the RPC lane, which any number of threads may use at once. A rank that is lost or has left fails only
/// the operations on that rank; an abort fails all.
pub struct Mailbox(Channel, Reach);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// The members of the channel's group, by their ranks there.
    Group,
    /// Every rank that the job has had so far, by job rank.
    Job,
}

struct AnyPiece<F>(Option<F>);

impl<F: FnOnce(u64, &[u8])> Sink for AnyPiece<F> {
    fn accepts(&self, _: u64, _: usize) -> bool {
        true
    }

    fn take(&mut self, tag: u64, bytes: Payload<'_>) {
        if let Some(take) = self.0.take() {
            take(tag, &bytes);
        }
    }
}

impl Mailbox {
    pub(crate) fn new(channel: Channel, reach: Reach) -> Self {
        MAILBOXES.fetch_add(1, Relaxed);
        Self(channel, reach)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        if self.1 == Reach::Job { self.0.endpoint.rank() } else { self.0.members.rank }
    }

    /// How many ranks it can address. If that grows, every `wait` polls again.
    #[inline]
    pub fn size(&self) -> usize {
        if self.1 == Reach::Job { self.0.endpoint.ranks().end } else { self.0.members.job_ranks().len() }
    }

    pub fn job_rank(&self, rank: usize) -> usize {
        if self.1 == Reach::Job { rank } else { self.0.members.job_ranks()[rank] }
    }

    /// Whether it follows the job, and that has regrouped without the rank.
    pub fn has_gone_on_without(&self, rank: usize) -> bool {
        self.1 == Reach::Job && rank < self.size() && self.0.endpoint.is_retired(rank)
    }

    #[inline]
    fn peer(&self, rank: usize) -> Result<usize> {
        match self.1 {
            Reach::Group => self.0.members.peer(rank),
            Reach::Job if rank >= self.size() => Err(TransportError::InvalidRank { rank, world_size: self.size() }),
            Reach::Job if rank == self.rank() => Err(TransportError::SelfSend { rank }),
            Reach::Job => Ok(rank),
        }
    }

    /// Sends one piece, or gives `false` if there is no credit or no room yet.
    pub fn try_send(&self, to: usize, tag: u64, parts: &[&[u8]]) -> Result<bool> {
        let (channel, peer) = (&self.0, self.peer(to)?);
        channel.endpoint.check_process()?;
        self.check(peer, true)?;
        // The caller may not be receiving, so credit has to be dug out from behind the peer's pieces.
        let effort = EFFORT.get().max(Effort::Drain);
        let sent = channel.try_send(peer, tag, Outgoing::Parts(parts), WINDOW, effort);
        if sent == Sent::Unflushed {
            channel.endpoint.link(peer, channel.lane).wake_monitor();
        }
        Ok(matches!(sent, Sent::Whole | Sent::Unflushed))
    }

    /// Lends the next piece and its tag to `take`, which must not call the engine, or gives `false` if there is none.
    /// Fails once `from` is gone and its pieces have been taken. Opens no link.
    #[inline]
    pub fn try_recv(&self, from: usize, take: impl FnOnce(u64, &[u8])) -> Result<bool> {
        let (channel, peer) = (&self.0, self.peer(from)?);
        channel.endpoint.check_process()?;
        if !channel.is_closed() && channel.try_recv(peer, &mut AnyPiece(Some(take)), EFFORT.get()) == Received::Taken {
            return Ok(true);
        }
        self.check(peer, false).map(|()| false)
    }

    /// Calls `poll` until it gives a value or the deadline passes. In between it spins, then yields, then sleeps until
    /// an operation that failed in the last `poll` may succeed, a peer fails, or `wake` is called. The deadline is a
    /// moment of [`clock::now`].
    pub fn wait<T>(&self, deadline: Option<Instant>, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        /// Resets the effort even if `poll` panics.
        struct Restore(Effort);
        impl Drop for Restore {
            fn drop(&mut self) {
                EFFORT.set(self.0);
            }
        }
        let _restore = Restore(EFFORT.get());
        let endpoint = &self.0.endpoint;
        let mut backoff = Backoff::new(endpoint.signal(self.0.lane), endpoint.spin_policy.for_idling());
        loop {
            EFFORT.set(backoff.effort());
            if let Some(value) = poll() {
                return Some(value);
            }
            // The system's clock is never behind, and has been read already.
            if backoff.clock().zip(deadline).is_some_and(|((_, now), end)| now >= end && clock::now() >= end) {
                return None;
            }
            backoff.pause(deadline.filter(|_| backoff.effort() == Effort::Arm).map(clock::wake_time));
        }
    }

    /// Makes every `wait` on this rank poll again. Costs no system call if none sleeps.
    pub fn wake(&self) {
        if !self.0.endpoint.is_forked_child() {
            self.0.endpoint.signal(self.0.lane).notify();
        }
    }

    /// Ends the mailbox, as dropping it does. Its peers get `ChannelClosed` once they have taken what was sent.
    pub fn close(&self) {
        let endpoint = &self.0.endpoint;
        if self.1 == Reach::Group || endpoint.is_forked_child() {
            self.0.close(true);
        } else {
            // A joiner hears of it either now or when it is admitted.
            let _no_admission = endpoint.job_mailboxes.lock();
            self.0.close_among(&Vec::from_iter(endpoint.ranks()), true);
        }
        self.wake();
    }

    #[inline]
    fn check(&self, peer: usize, sending: bool) -> Result<()> {
        let (channel, endpoint) = (&self.0, &self.0.endpoint);
        if endpoint.is_lost(peer) || endpoint.is_lost(endpoint.rank()) || endpoint.is_aborted.load(Acquire) {
            Err(self.loss(peer))
        } else if channel.is_closed() {
            Err(TransportError::ChannelClosed { rank: endpoint.rank() })
        } else if channel.is_gone(peer, sending) {
            Err(TransportError::ChannelClosed { rank: peer })
        } else {
            Ok(())
        }
    }

    #[cold]
    fn loss(&self, peer: usize) -> TransportError {
        let endpoint = &self.0.endpoint;
        endpoint.has_reported_failure.store(true, Relaxed);
        let scopes = [Scope::Job, Scope::Rank { rank: peer }, Scope::Rank { rank: endpoint.rank() }];
        let failure =
            endpoint.failure_log.lock().failures.iter().find(|failure| scopes.contains(&failure.scope)).cloned();
        let Some(failure) = failure else { return TransportError::ChannelClosed { rank: peer } };
        match (failure.scope, TransportError::from(failure.cause)) {
            // The caller wants to know about this peer, not about the rank whose failure it ended on.
            (Scope::Rank { rank }, error) if error.rank() != Some(rank) => {
                TransportError::RankLost { rank, reason: format!("it panicked after this: {error}") }
            }
            (_, error) => error,
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.close();
        MAILBOXES.fetch_sub(1, Relaxed);
    }
}
