//! The launchers of a job, one a node. Each has a link to node 0, which relays causes to stop and ranks' events, and
//! gives the result.
//!
//! The launchers meet on the master port. Node 0 then stops listening, so that rank 0 can have the same port.

mod link;
mod rendezvous;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use dist_transport::Config;
use socket2::{Domain, Socket, Type};

use crate::environment::{NodeAssignment, job_id};
use crate::error::{Context, Result};
use crate::event::Events;
use crate::messages::{Message, Place};
use crate::options::Options;

pub(crate) struct Nodes {
    leader: bool,
    /// On node 0, to every other node; elsewhere, to node 0.
    links: Vec<link::Link>,
    places: Vec<Place>,
    _reserved_port: Option<Socket>,
}

impl Nodes {
    /// Waits until every node's launcher is there.
    pub(crate) fn connect(options: &Options, settings: &Config, events: &Events) -> Result<(Self, NodeAssignment)> {
        let (links, assignment, reserved) = if options.nnodes > 1 {
            let (links, assignment) = rendezvous::connect(options, settings, events)?;
            (links, assignment, None)
        } else {
            let port = options.master_port.unwrap_or(0);
            let (socket, master_port) = reserve(port).doing(format!("take port {port} of {}", Ipv4Addr::LOCALHOST))?;
            let (master_addr, job_id) = (Ipv4Addr::LOCALHOST.to_string(), job_id()?);
            let assignment = NodeAssignment {
                first_rank: 0,
                world_size: options.nproc_per_node,
                places: Vec::new(),
                master_addr,
                master_port,
                job_id,
            };
            (Vec::new(), assignment, Some(socket))
        };
        Ok((
            Self { leader: options.node_rank == 0, links, places: assignment.places.clone(), _reserved_port: reserved },
            assignment,
        ))
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.leader
    }

    /// The ranks that a node began with.
    pub(crate) fn ranks_of(&self, node: u32) -> Range<u32> {
        self.places.get(node as usize).map_or(0..0, |place| place.ranks.clone())
    }

    /// Where the other hosts reach one of the job's first ranks, if there are any.
    pub(crate) fn host_of(&self, rank: u32) -> Option<IpAddr> {
        self.places.iter().find(|place| place.ranks.contains(&rank))?.host
    }

    /// On node 0, tells all others; elsewhere, tells node 0.
    pub(crate) fn tell(&self, message: &Message) {
        self.tell_all_but(None, message);
    }

    pub(crate) fn tell_all_but(&self, node: Option<u32>, message: &Message) {
        self.links.iter().filter(|link| Some(link.node) != node).for_each(|link| link.send(message));
    }

    /// Does nothing on node 0.
    pub(crate) fn tell_leader(&self, message: &Message) {
        if !self.leader {
            self.tell(message);
        }
    }
}

/// Binds a loopback port, or with 0 a free one, without listening.
///
/// The system then gives the port to nobody who asks for a free one, but rank 0 can still listen on it.
fn reserve(port: u16) -> std::io::Result<(Socket, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // Only after the bind when any port will do: with the option set, the system may pick one that is reserved.
    socket.set_reuse_address(port != 0)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
    socket.set_reuse_address(true)?;
    let port = socket.local_addr()?.as_socket().map_or(port, |address| address.port());
    // Elsewhere two sockets cannot share an address, so the port is only found, not kept.
    let kept = if cfg!(target_os = "linux") { socket } else { Socket::new(Domain::IPV4, Type::STREAM, None)? };
    Ok((kept, port))
}
