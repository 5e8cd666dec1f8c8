//! Right results on many ranks.

use std::sync::Arc;

use dist::testing::{Processes, Simulation};
use dist::{Backend, Communicator, RpcAgent, Transport};

use crate::{heap, within_1024_files, work};

fn use_every_link(backend: Arc<dyn Backend>) {
    let (agent, comm) = (RpcAgent::new(Arc::clone(&backend)), Communicator::new(backend));
    let ranks = comm.world_size();
    // All links of a lane are asked for at once, which is when handshakes take the most files.
    work::all_to_all(&comm, 3);
    work::serve(&agent, &comm);
    work::call(&agent, 0..ranks, 100);
    work::collectives(&comm, 1, 0);
    work::collectives(&comm, 700, ranks - 1);
    work::collectives(&comm.split(comm.rank() % 3, 0).unwrap(), 5, 1);
    agent.shutdown().unwrap();
}

#[test]
fn sixty_four_processes_within_1024_files_over_shared_memory() {
    within_1024_files(64).transport(Transport::Shm).check(use_every_link);
}

#[test]
fn sixty_four_processes_within_1024_files_over_tcp() {
    within_1024_files(64).transport(Transport::Tcp).check(use_every_link);
}

/// Simulates `side` squared ranks, eight on a host.
fn simulate(side: usize) {
    let hosts: Vec<_> = (0..side * side).map(|rank| rank / 8).collect();
    Simulation::new(hosts.len()).hosts(&hosts).run(|backend| {
        let comm = Communicator::new(backend);
        work::collectives(&comm, 1, hosts.len() - 24);
        // An exchange between all would put a link for each pair into this one process.
        let mesh = comm.mesh(&[("rows", side), ("columns", side)]).unwrap();
        work::all_to_all(mesh.axis("rows").unwrap(), 2);
        work::allreduce(mesh.axis("columns").unwrap(), 1000);
    });
}

#[test]
fn simulated_ranks_on_32_hosts() {
    simulate(16);
}

#[test]
#[ignore = "its million control connections and goodbyes take gigabytes"]
fn a_thousand_simulated_ranks_on_128_hosts() {
    simulate(32);
}

/// Rank 0 takes a large message on each lane from every rank, and has to park those on the bulk lane first.
#[test]
fn in_a_large_job_links_give_their_buffers_back() {
    const RANKS: usize = 65;
    const BYTES: usize = 512 << 10;
    Processes::new(RANKS).transport(Transport::Tcp).check(|backend| {
        let (agent, comm) = (RpcAgent::new(Arc::clone(&backend)), Communicator::new(backend));
        let (other, mut message) = (comm.duplicate(), vec![7_u8; BYTES]);
        work::serve(&agent, &comm);
        if comm.rank() == 0 {
            let before = heap::in_use();
            for peer in 1..RANKS {
                other.recv(&mut [0_u8], peer).unwrap();
                comm.recv(&mut message, peer).unwrap();
                work::call(&agent, [peer; 40], 8000);
            }
            let kept = heap::in_use().saturating_sub(before) / RANKS;
            assert!(kept < 32 << 10, "{kept} bytes are kept for each peer");
        } else {
            comm.send(&message, 0).unwrap();
            other.send(&[0_u8], 0).unwrap();
        }
        agent.shutdown().unwrap();
    });
}
