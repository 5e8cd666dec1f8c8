//! Which lost ranks have certainly ended without having helped another group to go on.
//!
//! That a process has ended proves little: it may have voted without this rank first, and its `Exclude` have gone down
//! with a connection. So a vote leaves a record that no network can lose and that outlives the voter. The launcher gets
//! one, and so does each suspect on the voter's host, through the kernel. An end counts only beside such a record.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dist_core::membership::View;

use super::Endpoint;
use crate::control::message::{ControlMessage, ExclusionAddress};

/// The longest wait for the addresses of this host's ranks. Until a rank has a peer's, its own end proves nothing
/// there.
const ADDRESS_TIME: Duration = Duration::from_secs(2);

pub(crate) enum Quorum {
    /// There is one, or no regrouping waits for one.
    Settled,
    Lacking {
        generation: u64,
        all_have_entered: bool,
    },
}

impl Endpoint {
    pub(crate) fn offer_exclusion_address(&self, peer: usize) {
        let topology = self.topology();
        if topology.hosts[peer] == topology.hosts[self.rank()] && self.is_present(peer) {
            let address = self.monitor.with_fabric(|fabric| fabric.exclusion_address(peer)).flatten();
            self.send_control(peer, &ControlMessage::ExclusionAddress { address });
        }
    }

    pub(crate) fn keep_exclusion_address(&self, peer: usize, address: Option<ExclusionAddress>) {
        if let Some(address) = address {
            self.peers[peer].exclusion_address.get_or_init(|| Box::new(address));
        }
        self.send_control(peer, &ControlMessage::ExclusionAddressKept);
    }

    /// To be called before the program gets a generation, in which a rank may end at once. A peer offers its address
    /// before it answers this rank's offer, so by then each has the other's.
    pub fn await_exclusion_addresses(&self) {
        let (mut awaited, topology) = (self.view().ranks.clone(), self.topology());
        awaited.retain(|&peer| peer != self.rank() && topology.hosts[peer] == topology.hosts[self.rank()]);
        self.control_events.wait_for(ADDRESS_TIME, || {
            awaited.retain(|&peer| self.is_present(peer) && !self.peers[peer].keeps_exclusion_address.load(SeqCst));
            awaited.is_empty() || self.is_lost(self.rank())
        });
    }

    /// Leaves the record of a `Exclude` that has been sent. If the peer's address comes only later, so does the word
    /// that it is kept, behind the `Exclude` on one pipe.
    pub(crate) fn record_exclusion(&self, peer: usize) -> std::io::Result<()> {
        let Some(address) = self.peers[peer].exclusion_address.get() else { return Ok(()) };
        self.monitor
            .with_fabric(|fabric| fabric.exclude(address))
            .unwrap_or(Err(std::io::ErrorKind::NotConnected.into()))
    }

    /// Tells the agreement which of the `lost` members of `view` have certainly ended.
    pub(crate) fn gather_exits(&self, view: &View, lost: &[usize]) {
        let mut exited = lost.to_vec();
        exited.retain(|&peer| {
            let could_exclude = self.peers[peer].keeps_exclusion_address.load(SeqCst);
            let has_ended = self.monitor.with_fabric(|fabric| {
                could_exclude && fabric.has_ended_without_excluding(peer) || fabric.has_ended_in(peer, view.generation)
            });
            has_ended == Some(true)
        });
        self.agree(|agreement| {
            // The launcher's word is good for one generation only.
            if agreement.view().generation == view.generation {
                agreement.suspect(&[], &exited);
            }
        });
    }

    pub(crate) fn seek_quorum(&self) -> Quorum {
        let (view, lost) = self.agree(|agreement| (agreement.view().clone(), Vec::from_iter(agreement.suspects())));
        self.gather_exits(&view, &lost);
        let is_regrouping = self.generations.waiter.lock().is_some();
        self.agree(|agreement| match is_regrouping && !agreement.has_quorum(&[]) {
            true => Quorum::Lacking {
                generation: agreement.view().generation,
                all_have_entered: agreement.absent().is_empty(),
            },
            false => Quorum::Settled,
        })
    }

    /// Ends the regrouping of that generation, unless it has found a quorum meanwhile.
    pub(crate) fn note_no_quorum(&self, generation: u64) {
        *self.generations.no_quorum_in.lock() = Some(generation);
        self.control_events.notify();
    }
}
