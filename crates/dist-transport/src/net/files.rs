//! The limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::StartError;

/// A control link and two data lanes.
const FILES_PER_PEER: u64 = 3;

/// Listeners, wake-up sockets and handshakes in progress.
const FILES_BESIDE: u64 = 24;

/// What a raised limit leaves for the program and for silent callers, and for each peer's handshakes if all run at once.
const HEADROOM: u64 = 256;
const HEADROOM_PER_PEER: u64 = 6;

/// Raises the soft limit if the job could come near it, and fails now if the hard limit is too low.
pub(super) fn make_room(rank: usize, ranks: usize) -> Result<(), StartError> {
    let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count) as u64;
    let peers = ranks as u64 - 1;
    let needed = open + FILES_BESIDE + FILES_PER_PEER * peers;
    let limits = getrlimit(Resource::Nofile);
    let mut limit = limits.current.unwrap_or(u64::MAX);
    let wanted = (needed + HEADROOM + HEADROOM_PER_PEER * peers).min(limits.maximum.unwrap_or(u64::MAX));
    if limit < wanted && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limits }).is_ok() {
        limit = wanted;
    }
    if limit < needed { Err(StartError::TooFewFiles { rank, needed, limit }) } else { Ok(()) }
}
