//! A rank's goodbye. It ends each link with a last frame, and stays until each peer has confirmed that all has come.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use dist_core::error::{Result, TransportError};
use dist_core::log;
use dist_core::process::AtExit;

use super::Endpoint;
use crate::control::message::{CallHistory, ControlMessage, Goodbye};
use crate::failure::Failure;
use crate::lane::Lane;
use crate::link::Link;
use crate::timeline::Timeline;

impl Endpoint {
    pub fn has_left(&self) -> bool {
        self.has_left.load(SeqCst)
    }

    /// Whether a peer has all that this rank sent before its goodbye, or has left without asking for it.
    fn needs_nothing_more(&self, peer: usize) -> bool {
        let peer = &self.peers[peer];
        peer.has_confirmed_goodbye.load(SeqCst) || peer.goodbye.get().is_some_and(|goodbye| !goodbye.has_given_up)
    }

    /// Says goodbye, or that this rank has panicked, and stops the background work. Warns of what may not have arrived.
    pub fn leave(&self, panicking: bool) {
        let Err(TransportError::Undelivered { rank, mut peers }) = self.try_leave(panicking) else { return };
        // A program that has been given an error knows that nothing reaches the lost ranks.
        if self.has_reported_failure.load(Relaxed) {
            let is_out = self.is_lost(rank) || self.is_aborted.load(Acquire);
            peers.retain(|&peer| !is_out && !self.is_lost(peer));
        }
        if !peers.is_empty() {
            log::warn(&TransportError::Undelivered { rank, peers }.to_string());
        }
    }

    pub(crate) fn try_leave(&self, panicking: bool) -> Result<()> {
        // A second caller may be about to end the process, so it waits for the first.
        let _leaving = self.leaving.lock();
        if self.has_left.swap(true, SeqCst) {
            return Ok(());
        }
        self.generations.stop();
        self.flush_timeline();
        let cause = self.cause_of_last_call();
        let mut peers = Vec::new();
        if panicking {
            let failure = Failure::lost(self.rank(), "it panicked");
            self.declare(Failure { cause: cause.unwrap_or(failure.cause), ..failure });
        } else {
            let (tails, complete) = self.call_logs.lock().tails();
            let history = Arc::new(CallHistory { tails, complete, cause });
            for peer in self.others() {
                let lanes = Lane::ALL.map(|lane| self.existing_link(peer, lane).is_some_and(Link::close));
                let goodbye = Goodbye { lanes, has_given_up: self.is_lost(peer), history: Arc::clone(&history) };
                self.send_control_even_if_departed(peer, &ControlMessage::Goodbye { goodbye });
                peers.extend((lanes.contains(&true) && !self.is_retired(peer)).then_some(peer));
            }
        }
        self.monitor.stop(!panicking, self.ranks().end);
        self.timeline.iter().for_each(Timeline::finish);
        log::flush();
        peers.retain(|&peer| !self.needs_nothing_more(peer));
        if peers.is_empty() { Ok(()) } else { Err(TransportError::Undelivered { rank: self.rank(), peers }) }
    }
}

/// A rank's place in the job. Groups share it, and the last one to be dropped says goodbye.
pub struct LeaveGuard(pub Arc<Endpoint>);

impl Drop for LeaveGuard {
    fn drop(&mut self) {
        match self.0.is_forked_child() {
            // The parent's threads and its registrations with the kernel are not the child's to end.
            true => std::mem::forget(Arc::clone(&self.0)),
            false => self.0.leave(std::thread::panicking()),
        }
    }
}

/// Without this, a rank that calls `process::exit` after its last call, or keeps its group in a static, would look
/// killed to peers that are still finishing that call.
impl AtExit for Endpoint {
    fn at_exit(&self, panicked: bool) -> bool {
        self.leave(panicked);
        true
    }
}
