//! Start-up: how ranks find each other, prove who they are, and open links.
//!
//! Rank 0 runs a `master` on a thread. Every rank, rank 0 too, is a `member` that goes through three rounds:
//!
//! ```text
//! member                                   master
//!   Hello: rank, settings, addresses   -->  checks it against rank 0's
//!                                     <--  Listen: on this address
//!   Listening: port                   -->
//!                                     <--  Directory: where everyone listens
//!   opens a control link to every rank, tries shared memory
//!   Linked: who shares its host       -->
//!                                     <--  Done: the topology
//! ```
//!
//! A failure in any round goes to the master, which tells everyone the first that it hears of. After that, links
//! open directly between ranks, through each one's [`LinkService`]. A process that comes later is a `joiner`.
//!
//! Where the launcher says that the job is to start without a lost rank, the others make another `attempt`.
//!
//! This crate is internal to `dist`, and may change in any release. Programs use `dist-transport`.
#![allow(missing_docs, reason = "only the crates of this workspace use what `dist-transport` does not export")]

mod address;
mod attempt;
mod connector;
mod control_links;
mod cores;
mod dial;
mod encryption;
mod exits;
pub mod handshake;
mod heartbeat;
mod hosts;
mod interface;
mod job_key;
mod join_queue;
mod joiner;
mod limits;
mod link_service;
mod listener;
mod master;
mod master_address;
mod master_client;
mod member;
mod message_socket;
mod messages;
mod negotiation;
mod poll;
mod proof;
mod secret;
mod store;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;
#[cfg(test)]
mod tests;
mod tls;

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::error::{Result, StartError};
use dist_core::membership::View;
use dist_core::process::clock;
use dist_core::topology::Topology;
use sha2::{Digest, Sha256};

use self::attempt::Attempt;
pub use self::connector::CONTROL_LANE;
pub use self::encryption::Encryption;
pub use self::exits::ExitReports;
use self::job_key::JobKey;
pub use self::join_queue::JoinHandler;
pub use self::joiner::join;
pub use self::link_service::{LinkService, Redialler};

/// What a rank has once its job has met.
pub struct Rendezvous {
    pub topology: Topology,
    pub view: View,
    /// A non-blocking link to each rank, and `None` for this one. A rank that joins gets them from the link service.
    pub control: Vec<Option<TcpLink>>,
    pub link_service: LinkService,
    pub exits: ExitReports,
}

/// A link to a rank: proven, non-blocking, and with nothing read past the handshake.
pub enum LinkSocket {
    Tcp(TcpLink),
    Shared { memory: OwnedFd, doorbell: UnixStream },
}

pub struct TcpLink {
    pub socket: TcpStream,
    pub encryption: Encryption,
    /// Both ends have agreed that another connection may take this one's place.
    pub is_resumable: bool,
}

/// Meets the job's other ranks. Every rank gets the same topology, or the same error.
pub fn rendezvous(config: &Config) -> Result<Rendezvous> {
    let started = clock::now();
    config.validate()?;
    limits::check_heartbeats(config)?;
    let exits = ExitReports::open(config);
    limits::make_room(config.rank, config.world_size)
        .inspect_err(|error| _ = report_to_master(config, &exits, error))?;
    loop {
        let attempt = Attempt::new(config, &exits, started);
        match reach_master(&attempt)
            .and_then(|(connection, key, master)| member::run_rounds(&attempt, connection, key, master))
        {
            Err(error) if attempt.can_be_repeated_after(&error) => {}
            outcome => return outcome,
        }
    }
}

/// The connection to the master, which the lowest rank first starts, and the job's key.
fn reach_master(attempt: &Attempt) -> Result<(message_socket::MessageSocket, JobKey, Option<Arc<master::Master>>)> {
    let (join, secret) = (member::rank_info(&attempt.config)?, master_address::secret_for(&attempt.config)?);
    if attempt.config.rank != attempt.master {
        return master_client::find_master(attempt, &secret, join).map(|(connection, key)| (connection, key, None));
    }
    master::Master::start(attempt, secret, join).map(|(master, connection, key)| (connection, key, Some(master)))
}

/// Tells the ranks that come at about the same time why this one cannot start. They would wait for it otherwise.
fn report_to_master(config: &Config, exits: &ExitReports, error: &StartError) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let attempt = Attempt::new(&Config { timeout: TIMEOUT, ..config.clone() }, exits, clock::now());
    let (mut connection, _, master) = reach_master(&attempt)?;
    connection.send(&messages::ToMaster::Failed { failure: error.clone().into() });
    // To hang up on the master's unread answer would reset the connection, and might lose the message.
    connection.await_end(clock::now() + TIMEOUT);
    drop(master);
    Ok(())
}

/// A name that nothing else has.
type Token = [u8; 16];

fn fresh_token() -> std::io::Result<Token> {
    let mut token = Token::default();
    getrandom::fill(&mut token).map_err(std::io::Error::other)?;
    Ok(token)
}

/// A name that others can work out from the same `parts`.
fn digest_name(parts: &[&[u8]]) -> Token {
    let add = |digest: Sha256, part: &&[u8]| digest.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    let digest = parts.iter().fold(Sha256::new(), add).finalize();
    std::array::from_fn(|index| digest[index])
}

/// Settings for a property test that does the same on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
