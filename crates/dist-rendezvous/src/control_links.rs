//! A member's last round: a control link to every rank, and the search for ranks that share its host and memory.

use std::io::ErrorKind;

use crate::address::start_connecting;
use crate::connector::{CONTROL_LANE, Connector, Outcome, TRIAL_LANE};
use crate::messages::{Neighbours, StartFailure};
use crate::poll::Ready;
use crate::{LinkSocket, TcpLink};

/// The size of the memory that two ranks pass to see whether they can.
pub(crate) const TRIAL_BYTES: usize = 4096;

pub(crate) struct ControlLinks {
    rank: usize,
    pub(crate) connector: Connector,
    pub(crate) control: Vec<Option<TcpLink>>,
    /// Data lanes that ranks which have heard the topology already have opened.
    pub(crate) early: Vec<Outcome>,
    missing: usize,
    /// The lower rank with which shared memory is being tried.
    trying: Option<usize>,
    found: Neighbours,
}

impl ControlLinks {
    /// Dials the lower ranks. `obstacle` says why this rank cannot share memory at all, if it wants to.
    pub(crate) fn start(rank: usize, mut connector: Connector, obstacle: Option<String>) -> Self {
        let ranks = connector.directory.entries.len();
        let present = Vec::from_iter((0..ranks).filter(|&peer| !connector.directory.entries[peer].is_absent()));
        present.iter().filter(|&&peer| peer < rank).for_each(|&peer| connector.dial(peer, CONTROL_LANE, None));
        let host = (0..rank).find(|&peer| is_here(&connector, peer)).unwrap_or(rank);
        let found = Neighbours { host, shares_with: None, obstacle };
        let control = (0..ranks).map(|_| None).collect();
        let mut control_links =
            Self { rank, connector, control, early: Vec::new(), missing: present.len() - 1, trying: None, found };
        if control_links.connector.directory.entries[rank].shares {
            control_links.try_sharing_from(host);
        }
        control_links
    }

    fn try_sharing_from(&mut self, lowest: usize) {
        let entries = &self.connector.directory.entries;
        self.trying = (lowest..self.rank).find(|&peer| entries[peer].shares && is_here(&self.connector, peer));
        match self.trying {
            Some(peer) => self.connector.dial(peer, TRIAL_LANE, Some(TRIAL_BYTES)),
            None => self.found.shares_with = Some(self.rank),
        }
    }

    /// Takes the handshakes further, and says whether any has ended.
    pub(crate) fn advance(&mut self, ready: &Ready) -> Result<bool, StartFailure> {
        let mut outcomes = Vec::new();
        self.connector.advance(ready, &mut |outcome| outcomes.push(outcome));
        let progress = !outcomes.is_empty();
        for Outcome { peer, lane, link } in outcomes {
            match (lane, link) {
                (CONTROL_LANE, Ok(LinkSocket::Tcp(link))) => {
                    self.missing -= usize::from(self.control[peer].replace(link).is_none());
                }
                (CONTROL_LANE, Ok(_)) => return Err(self.unreachable(peer, "the link is not TCP")),
                (CONTROL_LANE, Err(error)) => return Err(self.unreachable(peer, &error.to_string())),
                (TRIAL_LANE, _) if self.trying != Some(peer) => {}
                (TRIAL_LANE, Ok(_)) => {
                    self.trying = None;
                    self.found.shares_with = Some(peer);
                }
                (TRIAL_LANE, Err(error)) => {
                    self.found.obstacle.get_or_insert_with(|| format!("trying it with rank {peer} failed: {error}"));
                    self.try_sharing_from(peer + 1);
                }
                (_, link) => self.early.push(Outcome { peer, lane, link }),
            }
        }
        Ok(progress)
    }

    /// What this rank found, once it has all its links.
    pub(crate) fn finished(&self) -> Option<&Neighbours> {
        (self.missing == 0 && self.trying.is_none()).then_some(&self.found)
    }

    /// The failure to report when nothing has happened for long. A link that a higher rank dials is for it to report.
    pub(crate) fn stalled(&self) -> Option<StartFailure> {
        let is_missing =
            |&peer: &usize| self.control[peer].is_none() && !self.connector.directory.entries[peer].is_absent();
        let peer = (0..self.rank).find(is_missing).or(self.trying)?;
        Some(self.unreachable(peer, "no answer"))
    }

    fn unreachable(&self, peer: usize, why: &str) -> StartFailure {
        let (rank, address) = (self.rank, &self.connector.directory.entries[peer]);
        let reason =
            format!("rank {rank} cannot reach it at {address} ({why}); check firewalls, or set DIST_INTERFACE");
        StartFailure::NoConnection { rank: peer, reason }
    }
}

/// Only a process on this machine and in this network namespace can reach a rank's Unix socket.
fn is_here(connector: &Connector, peer: usize) -> bool {
    let connected = connector.directory.local_address(peer).and_then(|address| start_connecting(&address));
    connected.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |_| true)
}
