//! One simulated rank's fabric.

use std::io;
use std::sync::Arc;

use dist_core::config::Config;
use dist_core::membership::View;
use dist_core::topology::Topology;
use dist_engine::carrier::{Carrier, Stream};
use dist_engine::{ExclusionAddress, Fabric, Lane, Rejoin};

use super::Network;
use super::connection::{Connection, Key};

pub(super) struct SimulatedFabric {
    pub network: Arc<Network>,
    pub rank: usize,
}

impl Fabric for SimulatedFabric {
    fn open(&self, peer: usize, lane: Lane) {
        let connection = match lane {
            Lane::Bulk => Connection::Bulk,
            Lane::Rpc => Connection::Rpc,
        };
        let mut opened = self.network.opened.lock();
        if !opened.insert(Key::new(self.rank, peer, connection)) {
            return;
        }
        // The peer's end first, so that it is there for whatever this end sends.
        for (from, to) in [(peer, self.rank), (self.rank, peer)] {
            let pipe = self.network.pipe(from, to, connection);
            if let Some(endpoint) = self.network.endpoint(from) {
                endpoint.attach(to, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
        }
    }

    fn install(&mut self, view: &Arc<View>, topology: &Arc<Topology>) {
        self.network.admit(self.rank, view, topology);
    }

    fn contacts(&self) -> Vec<String> {
        Vec::new()
    }

    fn rejoin(&self, _: &Config) -> Option<Rejoin> {
        let (network, beside) = (Arc::clone(&self.network), self.network.beside(self.rank));
        (!network.has_ended(self.rank))
            .then(|| Box::new(move || network.await_admission(network.apply(beside))) as Rejoin)
    }

    fn stop_admitting(&mut self) {}

    /// There is no launcher.
    fn has_ended_in(&mut self, _: usize, _: u64) -> bool {
        false
    }

    fn has_ended_without_excluding(&mut self, peer: usize) -> bool {
        let network = &self.network;
        network.has_ended(peer)
            && !network.are_apart(network.beside(self.rank), network.beside(peer))
            && !network.ranks[self.rank].excluded_by.lock().contains(&peer)
    }

    fn exclusion_address(&mut self, _: usize) -> Option<ExclusionAddress> {
        Some(ExclusionAddress { listener: (self.rank as u128).to_le_bytes(), sender: [0; 16] })
    }

    fn exclude(&self, address: &ExclusionAddress) -> io::Result<()> {
        self.network.ranks[u128::from_le_bytes(address.listener) as usize].excluded_by.lock().push(self.rank);
        // Its closure runs on after its end, and must decide nothing.
        if self.network.has_ended(self.rank) { Err(io::ErrorKind::NotConnected.into()) } else { Ok(()) }
    }
}

impl Drop for SimulatedFabric {
    fn drop(&mut self) {
        self.network.end_process(self.rank);
    }
}
