//! `distrun --check`: ranks that test the cluster, through the same library as a job's.

mod table;

use std::error::Error;
use std::time::{Duration, Instant};

use dist_core::config::Variables;
use dist_transport::{Backend, Config, Transport};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::table::{Member, Speed, table};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Unless `DIST_TIMEOUT` says otherwise. A check should not take a job's half hour to fail.
const TIMEOUT: Duration = Duration::from_secs(60);
const TIME_A_FIGURE: Duration = Duration::from_millis(100);
const LARGE: usize = 4 << 20;
const MAX_REPORT: usize = 1 << 28;

/// One rank's part. The first rank of each node prints the result.
pub(crate) fn run() -> Result<()> {
    let mut config = Config::from_env()?;
    let variables = Variables::of_process();
    if variables.text("DIST_TIMEOUT")?.is_none() {
        config.timeout = TIMEOUT;
    }
    let backend = &*dist_transport::connect(config)?;
    let (me, everyone) = (backend.rank(), Vec::from_iter(0..backend.world_size()));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let members = share(backend, Member { node: variables.text("GROUP_RANK")?.unwrap_or_default(), host })?;

    for peer in tournament(&everyone).filter_map(|round| partner(&round, me)) {
        echo(backend, peer, &mut [0; 8], 1)
            .map_err(|error| format!("the link to rank {peer} on {} does not work: {error}", members[peer].host))?;
    }

    // Speed is a matter of nodes: one pair within each, and one between any two. No node runs two tests at once.
    let nodes = Vec::from_iter(everyone.chunk_by(|&a, &b| members[a].node == members[b].node));
    let firsts = Vec::from_iter(nodes.iter().map(|ranks| ranks[0]));
    let within = Vec::from_iter(nodes.iter().filter_map(|ranks| ranks.first_chunk().copied()));
    let mut speeds = Vec::new();
    for round in std::iter::once(within).chain(tournament(&firsts)) {
        backend.barrier()?;
        if let Some(peer) = partner(&round, me) {
            let speed = measure(backend, peer)?;
            speeds.extend((me < peer).then_some(speed));
        }
    }
    let mut speeds = Vec::from_iter(share(backend, speeds)?.into_iter().flatten());
    speeds.sort_by_key(|speed| speed.ranks);
    if firsts.contains(&me) {
        print!("{}", table(&members, &speeds));
    }
    Ok(())
}

/// Rounds of pairs, in which any two players meet once and nobody plays twice in a round.
fn tournament(players: &[usize]) -> impl Iterator<Item = Vec<[usize; 2]>> {
    let count = players.len();
    // Two players meet in the round that their places add up to.
    (0..count).map(move |round| {
        let places = (0..count).map(|assignment| (assignment, (count + round - assignment) % count));
        places.filter(|(a, b)| a < b).map(|(a, b)| [players[a], players[b]]).collect()
    })
}

fn partner(round: &[[usize; 2]], me: usize) -> Option<usize> {
    round.iter().find(|pair| pair.contains(&me)).map(|[a, b]| a + b - me)
}

/// Sends `buffer` from the lower rank to the higher and back, `times` times.
fn echo(backend: &dyn Backend, peer: usize, buffer: &mut [u8], times: usize) -> Result<()> {
    for _ in 0..times {
        if backend.rank() < peer {
            backend.send(buffer, peer)?;
        }
        backend.recv(buffer, peer)?;
        if backend.rank() > peer {
            backend.send(buffer, peer)?;
        }
    }
    Ok(())
}

fn measure(backend: &dyn Backend, peer: usize) -> Result<Speed> {
    let group = backend.group();
    Ok(Speed {
        ranks: [backend.rank(), peer],
        shared_memory: group.config().transport != Transport::Tcp
            && group.hosts()[peer] == group.hosts()[backend.rank()],
        obstacle: group.obstacle_to_reading(peer),
        round_trip_seconds: round_trip(backend, peer, 8)?,
        bytes_a_second: 2.0 * LARGE as f64 / round_trip(backend, peer, LARGE)?,
    })
}

/// The best time to echo `size` bytes, from ever longer batches.
fn round_trip(backend: &dyn Backend, peer: usize, size: usize) -> Result<f64> {
    let sent = Vec::from_iter((0..size).map(|at| (at % 251) as u8));
    let mut buffer = if backend.rank() < peer { sent.clone() } else { vec![0; size] };
    let (start, mut best) = (Instant::now(), f64::INFINITY);
    for batch in 1.. {
        let batch_start = Instant::now();
        echo(backend, peer, &mut buffer, batch)?;
        best = best.min(batch_start.elapsed().as_secs_f64() / batch as f64);
        // The lower rank's clock decides for both.
        let mut enough = [u8::from(start.elapsed() > TIME_A_FIGURE && batch > 1)];
        echo(backend, peer, &mut enough, 1)?;
        if enough == [1] {
            break;
        }
    }
    if buffer == sent { Ok(best) } else { Err(format!("bytes changed on their way to or from rank {peer}").into()) }
}

/// Gives every rank the values of all, by way of rank 0.
fn share<T: Serialize + DeserializeOwned>(backend: &dyn Backend, mine: T) -> Result<Vec<T>> {
    if backend.rank() > 0 {
        send(backend, &serde_json::to_vec(&mine)?, 0)?;
        return Ok(serde_json::from_slice(&receive(backend, 0)?)?);
    }
    let mut all = vec![mine];
    for rank in 1..backend.world_size() {
        all.push(serde_json::from_slice(&receive(backend, rank)?)?);
    }
    let bytes = serde_json::to_vec(&all)?;
    (1..backend.world_size()).try_for_each(|rank| send(backend, &bytes, rank))?;
    Ok(all)
}

fn send(backend: &dyn Backend, bytes: &[u8], to: usize) -> Result<()> {
    backend.send(&(bytes.len() as u64).to_le_bytes(), to)?;
    Ok(backend.send(bytes, to)?)
}

fn receive(backend: &dyn Backend, from: usize) -> Result<Vec<u8>> {
    let mut length = [0; 8];
    backend.recv(&mut length, from)?;
    let length = usize::try_from(u64::from_le_bytes(length)).ok().filter(|&length| length <= MAX_REPORT);
    let mut bytes = vec![0; length.ok_or_else(|| format!("the report of rank {from} is too long"))?];
    backend.recv(&mut bytes, from)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_players_meet_once_and_nobody_plays_twice_in_a_round() {
        for count in 1..10 {
            let players = Vec::from_iter((0..count).map(|assignment| 3 * assignment));
            let mut pairs = Vec::new();
            for round in tournament(&players) {
                assert_eq!(std::collections::BTreeSet::from_iter(round.concat()).len(), 2 * round.len());
                pairs.extend(round);
            }
            pairs.sort_unstable();
            let all = players.iter().flat_map(|&a| players.iter().filter(move |&&b| a < b).map(move |&b| [a, b]));
            assert_eq!(pairs, Vec::from_iter(all));
        }
    }
}
