//! The limits that a large job meets, each checked before the first link is opened.

use std::fs;
use std::path::Path;
use std::time::Duration;

use dist_core::config::{BEATS, Config, invalid};
use dist_core::error::{Result, StartError};
use dist_core::topology::{link_bytes, max_piece};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::messages::RankAddress;

/// A control link and two data lanes.
const FILES_PER_PEER: u64 = 3;

/// Listeners, wake-up sockets and handshakes in progress.
const FILES_BESIDE: u64 = 24;

/// What a raised limit leaves for the program, silent callers and the further streams of busy links, and for each peer's
/// handshakes if all run at once.
const HEADROOM: u64 = 256;
const HEADROOM_PER_PEER: u64 = 6;

/// The most heartbeats that a rank may have to send in a second. It receives as many.
const MOST_BEATS: u32 = 5000;

/// Connections to different listeners can share a port, so a host needs only those of one listener: for each of its
/// ranks the three links and one that confirms a data link. Each rank's own listener takes one more.
const PORTS_PER_RANK: u64 = FILES_PER_PEER + 2;

/// Raises the soft limit if the job could come near it, and fails now if the hard limit is too low.
pub(crate) fn make_room(rank: usize, ranks: usize) -> Result<(), StartError> {
    let open = fs::read_dir("/dev/fd").map_or(0, Iterator::count) as u64;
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

/// Ranks that cannot keep up with the heartbeats would take each other for lost.
pub(crate) fn check_heartbeats(config: &Config) -> Result<()> {
    let Config { world_size, heartbeat_timeout, .. } = *config;
    let least = Duration::from_secs(world_size as u64 - 1) * BEATS / MOST_BEATS;
    if heartbeat_timeout >= least {
        return Ok(());
    }
    let reason = format!(
        "with {world_size} ranks it must be at least {} seconds, or each would send over {MOST_BEATS} heartbeats a second",
        least.as_secs_f64()
    );
    Err(invalid("DIST_HEARTBEAT_TIMEOUT", reason))
}

/// Fails if the ranks at this one's address need more than their kernel gives. A limit that cannot be read, as on other
/// systems than Linux, is not checked.
pub(crate) fn check_host(rank: usize, entries: &[RankAddress]) -> Result<(), StartError> {
    check_host_at(Path::new("/"), rank, entries)
}

fn check_host_at(root: &Path, rank: usize, entries: &[RankAddress]) -> Result<(), StartError> {
    let neighbours = entries.iter().filter(|entry| entry.ip == entries[rank].ip);
    let sharing = neighbours.clone().filter(|entry| entry.shares).count();
    let link_bytes = link_bytes(max_piece(sharing)) as u64;
    let (here, sharing) = (neighbours.count() as u64, sharing as u64);
    let (sockets, partners) = (here * FILES_PER_PEER * (entries.len() as u64 - 1), sharing.saturating_sub(1));

    let read = |file: &str| fs::read_to_string(root.join(file)).unwrap_or_default();
    let numbers = |file: &str| read(file).split_whitespace().filter_map(|word| word.parse().ok()).collect::<Vec<u64>>();
    let setting = |name: &str| match numbers(&format!("proc/sys/{}", name.replace('.', "/")))[..] {
        [limit] => Some(limit),
        [first, last] => Some((last + 1).saturating_sub(first)),
        _ => None,
    };
    let check = |needed, what: &str, name: &str, limit: Option<u64>| match limit {
        Some(limit) if needed > limit => {
            Err(StartError::OverLimit { rank, needed, what: what.to_owned(), name: name.to_owned(), limit })
        }
        _ => Ok(()),
    };
    let mappings = read("proc/self/maps").lines().count() as u64;
    for (needed, what, name) in [
        (sockets, "open files", "fs.file-max"),
        (sockets, "watched sockets", "fs.epoll.max_user_watches"),
        (here * PORTS_PER_RANK, "ports", "net.ipv4.ip_local_port_range"),
        (mappings + 2 * partners, "mappings a rank", "vm.max_map_count"),
    ] {
        check(needed, what, name, setting(name))?;
    }
    // One large collective uses every link of its lane. The first number in the file is `MemTotal`, in KiB.
    let memory = numbers("proc/meminfo").first().map(|kibibytes| kibibytes >> 10);
    check((sharing * partners / 2 * link_bytes) >> 20, "MiB of shared memory", "its memory", memory)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_default_heartbeat_timeout_serves_18751_ranks() {
        let check = |world_size| check_heartbeats(&Config { world_size, ..Config::default() });
        assert!(check(18_751).is_ok());
        assert!(check(18_752).unwrap_err().to_string().contains("must be at least 30.0016 seconds"));
    }

    #[test]
    fn each_limit_of_a_host_is_named_as_soon_as_it_is_passed() {
        // 4 hosts of 256 ranks, of which one on each shares no memory.
        let entry = |rank: u32| RankAddress {
            ip: Ipv4Addr::from(rank / 256).into(),
            shares: !rank.is_multiple_of(256),
            ..RankAddress::NOWHERE
        };
        let entries: Vec<_> = (0..1024).map(entry).collect();
        let meminfo = |mebibytes: u64| format!("MemTotal: {} kB\nMemFree: 1 kB\n", mebibytes << 10);
        let limits = [
            ("sys/fs/file-max", ["785664", "785663"], "785664 open files, but fs.file-max allows 785663"),
            ("sys/fs/epoll/max_user_watches", ["785664", "785663"], "785664 watched sockets"),
            ("sys/net/ipv4/ip_local_port_range", ["2001\t3280\n", "2001\t3279\n"], "1280 ports"),
            ("sys/vm/max_map_count", ["508", "507"], "508 mappings a rank"),
            ("meminfo", [&meminfo(18_343), &meminfo(18_342)], "18343 MiB of shared memory"),
        ];
        let root = std::env::temp_dir().join(format!("dist-limits-{}", std::process::id()));
        for (file, texts, message) in limits {
            let file = root.join("proc").join(file);
            let [enough, too_little] = texts.map(|text| {
                fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, text)).unwrap();
                let outcome = check_host_at(&root, 300, &entries);
                fs::remove_dir_all(&root).unwrap();
                outcome
            });
            let error = too_little.unwrap_err();
            assert_eq!((enough, error.rank()), (Ok(()), Some(300)));
            assert!(error.to_string().contains(message), "{error}");
        }
    }
}
