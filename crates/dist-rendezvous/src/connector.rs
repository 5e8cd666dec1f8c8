//! Opens links between this rank and the others, so that each pair of ranks gets exactly one on each lane at a time.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::time::Instant;

use dist_core::membership::View;
use socket2::SockAddr;

use crate::dial::Dial;
use crate::job_key::JobKey;
use crate::listener::Listener;
use crate::message_socket::MessageSocket;
use crate::messages::{FirstMessage, Hello, LinkReply, LinkRequest, RankAddress};
use crate::poll::{PollSet, Ready};
use crate::{LinkSocket, address, system};

/// The lane of the links that start-up opens between all ranks.
pub const CONTROL_LANE: u8 = 0;

/// The lane on which start-up tries whether two ranks can share memory.
pub(crate) const TRIAL_LANE: u8 = u8::MAX;

/// The most processes that wait at once to join. Others are hung up on, and try again.
pub(crate) const MAX_WAITING: usize = 256;

/// Where the ranks of a job listen.
pub(crate) struct Directory {
    pub(crate) entries: Vec<RankAddress>,
    /// The interface on which link-local addresses are.
    pub(crate) scope: u32,
}

impl Directory {
    pub(crate) fn local_address(&self, rank: usize) -> io::Result<SockAddr> {
        system::local_address(self.entries[rank].local.as_ref().ok_or(ErrorKind::Unsupported)?)
    }
}

/// A link that is up, or that cannot be had.
pub(crate) struct Outcome {
    pub(crate) peer: usize,
    pub(crate) lane: u8,
    pub(crate) link: io::Result<LinkSocket>,
}

pub(crate) struct Connector {
    rank: usize,
    pub(crate) key: JobKey,
    pub(crate) directory: Directory,
    listener: Listener,
    dials: BTreeMap<(usize, u8), Dial>,
    /// The peers and lanes that have had their outcome.
    settled: HashSet<(usize, u8)>,
    /// Processes that want to join, for the join queue.
    pub(crate) hellos: Vec<(MessageSocket, Hello)>,
    /// The connections on which this rank joined. Each member takes its end for this rank's death until their link is
    /// up.
    pub(crate) held: Vec<(usize, MessageSocket)>,
}

impl Connector {
    pub(crate) fn new(rank: usize, key: JobKey, directory: Directory, listener: Listener) -> Self {
        let (dials, settled, hellos, held) = Default::default();
        Self { rank, key, directory, listener, dials, settled, hellos, held }
    }

    pub(crate) fn is_settled(&self, peer: usize, lane: u8) -> bool {
        self.settled.contains(&(peer, lane))
    }

    /// Learns where a generation's joiners listen, and gives up on the ranks that it lacks.
    pub(crate) fn install(&mut self, view: &View, joiners: Vec<RankAddress>) {
        self.directory.entries.extend(joiners);
        self.dials.retain(|link, _| view.contains(link.0) || self.settled.contains(link));
        self.held.retain(|(peer, _)| view.contains(*peer));
    }

    /// Starts to open a link, unless that has begun or is over. With `shared_bytes` it is shared memory.
    pub(crate) fn dial(&mut self, peer: usize, lane: u8, shared_bytes: Option<usize>) {
        if self.settled.contains(&(peer, lane)) || self.dials.contains_key(&(peer, lane)) {
            return;
        }
        let RankAddress { ip, port, .. } = self.directory.entries[peer];
        let local = shared_bytes.and_then(|_| self.directory.local_address(peer).ok());
        let shared_bytes = shared_bytes.filter(|_| local.is_some());
        let address = local.unwrap_or_else(|| address::scoped(ip, port, self.directory.scope));
        let request = LinkRequest { from: self.rank, to: peer, lane };
        let for_engine = !matches!(lane, CONTROL_LANE | TRIAL_LANE);
        self.dials.insert((peer, lane), Dial::new(address, request, shared_bytes, for_engine));
    }

    /// Starts to replace the connection of a resumable link.
    pub(crate) fn redial(&mut self, peer: usize, lane: u8, deadline: Instant) {
        let RankAddress { ip, port, .. } = self.directory.entries[peer];
        let (address, request) =
            (address::scoped(ip, port, self.directory.scope), LinkRequest { from: self.rank, to: peer, lane });
        self.dials.entry((peer, lane)).or_insert_with(|| Dial::new(address, request, None, false).resuming(deadline));
    }

    pub(crate) fn register<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.listener.register(poll_set);
        self.dials.values().for_each(|dial| dial.register(poll_set));
    }

    /// Takes every handshake as far as it can go now.
    pub(crate) fn advance(&mut self, ready: &Ready, deliver: &mut dyn FnMut(Outcome)) {
        self.dials.retain(|&(peer, lane), dial| {
            let Some(link) = dial.advance(&self.key, ready).transpose() else { return true };
            self.settled.insert((peer, lane));
            deliver(Outcome { peer, lane, link });
            false
        });
        self.held.retain(|(peer, _)| !self.settled.contains(&(*peer, CONTROL_LANE)));
        for (connection, caller) in self.listener.admit(ready) {
            match caller {
                FirstMessage::Link(request) => self.answer(connection, &request).into_iter().for_each(&mut *deliver),
                FirstMessage::Hello(hello) if self.hellos.len() < MAX_WAITING => self.hellos.push((connection, hello)),
                FirstMessage::Hello(_) => {}
            }
        }
    }

    fn answer(&mut self, mut connection: MessageSocket, request: &LinkRequest) -> Option<Outcome> {
        let &LinkRequest { from: peer, to, lane } = request;
        let refuse = |reason: &str| LinkReply::Refused { reason: reason.to_owned() };
        let answer = if to != self.rank || peer == self.rank {
            refuse("another process listens at its address")
        } else if self.settled.contains(&(peer, lane)) && !connection.is_resumable() {
            refuse("its own attempt to open this link has ended")
        } else if peer >= self.directory.entries.len() || self.dials.contains_key(&(peer, lane)) && self.rank < peer {
            LinkReply::Again
        } else if connection.is_local() && !connection.has_descriptor() {
            LinkReply::Busy
        } else {
            LinkReply::Welcome
        };
        connection.send(&answer);
        if answer != LinkReply::Welcome || !connection.flush() {
            return None;
        }
        self.dials.remove(&(peer, lane));
        self.settled.insert((peer, lane));
        Some(Outcome { peer, lane, link: Ok(connection.into_link(None)) })
    }
}
