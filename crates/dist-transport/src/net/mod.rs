//! Start-up: how ranks find each other, prove who they are, and open links.
//!
//! Rank 0 runs a [`master`] on a thread. Every rank, rank 0 too, is a [`member`] that goes through three rounds:
//!
//! ```text
//! member                                   master
//!   Join: rank, settings, addresses   -->  checks it against rank 0's
//!                                     <--  Listen: on this address
//!   Listening: port                   -->
//!                                     <--  Directory: where everyone listens
//!   opens a control link to every rank, tries shared memory
//!   Linked: who shares its host       -->
//!                                     <--  Met: the roster
//! ```
//!
//! A failure in any round goes to the master, which tells everyone the first that it hears of. After that, links
//! open directly between ranks, through each one's [`Switchboard`]. A process that comes later is a [`joiner`].

mod address;
mod cores;
mod dial;
mod door;
mod error;
mod exits;
pub mod handshake;
mod interface;
mod job_key;
mod joiner;
mod limits;
mod line;
mod lobby;
mod master;
mod member;
mod mesh;
mod messages;
mod operator;
mod proof;
mod pulse;
mod roster;
mod secret;
mod seek;
mod store;
mod switchboard;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;
#[cfg(test)]
mod tests;
mod venue;
mod watch;

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

pub use self::error::StartError;
pub(crate) use self::exits::Exits;
use self::job_key::JobKey;
pub(crate) use self::joiner::join;
pub(crate) use self::lobby::Host;
pub(crate) use self::operator::CONTROL_LANE;
pub(crate) use self::roster::Roster;
pub(crate) use self::switchboard::Switchboard;
pub(crate) use self::system::{cannot_shrink, change_core};
use crate::agreement::View;
use crate::config::Config;
use crate::error::Result;
use crate::process::clock;

/// What a rank has once its job has met.
pub(crate) struct Meeting {
    pub(crate) roster: Roster,
    pub(crate) view: View,
    /// A non-blocking link to each rank, and `None` for this one. A rank that joins gets them from the switchboard.
    pub(crate) control: Vec<Option<TcpStream>>,
    pub(crate) switchboard: Switchboard,
}

/// A link to a rank: proven, non-blocking, and with nothing read past the handshake.
pub(crate) enum Connection {
    Tcp(TcpStream),
    Shared { memory: OwnedFd, doorbell: UnixStream },
}

/// Meets the other ranks of a job of two or more. Every rank gets the same roster, or the same error.
pub(crate) fn meet(config: &Config) -> Result<Meeting> {
    let started = clock::now();
    config.validate()?;
    limits::check_heartbeats(config)?;
    limits::make_room(config.rank, config.world_size).inspect_err(|error| _ = send_regrets(config, error))?;
    let (line, key, master) = reach_master(config, started)?;
    member::attend(config, started, line, key, master)
}

/// The line to the master, which rank 0 first starts, and the job's key.
fn reach_master(config: &Config, started: Instant) -> Result<(line::Line, JobKey, Option<Arc<master::Master>>)> {
    let (join, secret) = (member::introduce(config)?, venue::secret_for(config)?);
    if config.rank != 0 {
        return seek::find_master(config, &secret, started, join).map(|(line, key)| (line, key, None));
    }
    master::Master::start(config, secret, started, join).map(|(master, line, key)| (line, key, Some(master)))
}

/// Tells the ranks that come at about the same time why this one cannot start. They would wait for it otherwise.
fn send_regrets(config: &Config, error: &StartError) -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(2);
    let (mut line, _, master) = reach_master(&Config { timeout: PATIENCE, ..config.clone() }, clock::now())?;
    line.send(&messages::ToMaster::Failed { failure: error.clone().into() });
    // To hang up on the master's unread answer would reset the connection, and might lose the message.
    line.await_end(clock::now() + PATIENCE);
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
