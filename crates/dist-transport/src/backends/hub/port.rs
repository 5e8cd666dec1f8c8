//! One simulated rank's fabric.

use std::io;
use std::sync::Arc;

use super::Hub;
use super::connection::{Connection, Key};
use crate::agreement::View;
use crate::carrier::{Carrier, Stream};
use crate::config::Config;
use crate::engine::{Application, Fabric, Lane, ShunAddress};
use crate::net::Roster;

pub(super) struct Port {
    pub hub: Arc<Hub>,
    pub rank: usize,
}

impl Fabric for Port {
    fn open(&self, peer: usize, lane: Lane) {
        let connection = match lane {
            Lane::Bulk => Connection::Bulk,
            Lane::Rpc => Connection::Rpc,
        };
        let mut opened = self.hub.opened.lock();
        if !opened.insert(Key::new(self.rank, peer, connection)) {
            return;
        }
        // The peer's end first, so that it is there for whatever this end sends.
        for (from, to) in [(peer, self.rank), (self.rank, peer)] {
            let pipe = self.hub.pipe(from, to, connection);
            if let Some(endpoint) = self.hub.endpoint(from) {
                endpoint.attach(to, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
        }
    }

    fn install(&mut self, view: &Arc<View>, roster: &Arc<Roster>) {
        self.hub.admit(self.rank, view, roster);
    }

    fn contacts(&self) -> Vec<String> {
        Vec::new()
    }

    fn reapply(&self, _: &Config) -> Option<Application> {
        let (hub, beside) = (Arc::clone(&self.hub), self.hub.beside(self.rank));
        (!hub.has_ended(self.rank)).then(|| Box::new(move || hub.await_admission(hub.apply(beside))) as Application)
    }

    fn stand_down(&mut self) {}

    /// There is no launcher.
    fn has_ended_in(&mut self, _: usize, _: u64) -> bool {
        false
    }

    fn has_ended_without_shun(&mut self, peer: usize) -> bool {
        let hub = &self.hub;
        hub.has_ended(peer)
            && !hub.are_apart(hub.beside(self.rank), hub.beside(peer))
            && !hub.ranks[self.rank].shunned_by.lock().contains(&peer)
    }

    fn shun_address(&mut self, _: usize) -> Option<ShunAddress> {
        Some(ShunAddress { listener: (self.rank as u128).to_le_bytes(), sender: [0; 16] })
    }

    fn shun(&self, address: &ShunAddress) -> io::Result<()> {
        self.hub.ranks[u128::from_le_bytes(address.listener) as usize].shunned_by.lock().push(self.rank);
        // Its closure runs on after its end, and must decide nothing.
        if self.hub.has_ended(self.rank) { Err(io::ErrorKind::NotConnected.into()) } else { Ok(()) }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.hub.end_process(self.rank);
    }
}
