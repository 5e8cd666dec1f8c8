//! An allreduce between network namespaces, on short and long links, beside Open MPI and Gloo. Needs root, iproute2
//! and `/dev/net/tun`. Arguments choose the links and the sides by name.
//!
//! The share of a link is the time that it takes for the bytes that any allreduce must send over it, with no allowance for
//! headers or delay, over the call's time.

use std::error::Error;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use dist_tests::Network;

const LINK_BYTES_A_SECOND: f64 = 1e9 / 8.0;
const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/run");
const SIDES: [&str; 4] = ["dist", "dist-plain", "openmpi-tcp", "gloo-tcp"];

struct Link {
    name: &'static str,
    /// To 1 Gbit/s.
    is_limited: bool,
    round_trip: Option<Duration>,
    sizes: &'static [&'static str],
    /// Of each rank. The peers run only on two ranks.
    hosts: &'static [usize],
}

const VETH: Link =
    Link { name: "veth", is_limited: false, round_trip: None, sizes: &["64", "16777216"], hosts: &[0, 1] };
const LONG: Link =
    Link { name: "50ms", is_limited: true, round_trip: Some(Duration::from_millis(50)), sizes: &["67108864"], ..VETH };
const LINKS: [Link; 6] = [
    VETH,
    Link { name: "1gbit", is_limited: true, sizes: &["16777216"], ..VETH },
    Link { name: "0.2ms", round_trip: Some(Duration::from_micros(200)), ..LONG },
    LONG,
    Link { name: "50ms-3x1", hosts: &[0, 1, 2], ..LONG },
    Link { name: "50ms-2x2", hosts: &[0, 0, 1, 1], ..LONG },
];

impl Link {
    fn host_count(&self) -> usize {
        self.hosts.iter().max().map_or(0, |last| last + 1)
    }
}

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let words = Vec::from_iter(std::env::args());
    let is_named = |name: &str| words.iter().any(|word| word == name);
    let is_chosen = |name, all: &[&str]| is_named(name) || !all.iter().any(|name| is_named(name));
    // The namespaces have no way out, so the peers are installed from here.
    if SIDES[2..].iter().any(|side| is_chosen(side, &SIDES))
        && !output(Command::new(PEERS).arg("env"))?.status.success()
    {
        return Err("the peers could not be installed".into());
    }
    println!("link         side              bytes          µs  of the link");
    for link in LINKS.iter().filter(|link| is_chosen(link.name, &LINKS.map(|link| link.name))) {
        for side in
            SIDES.into_iter().take(if link.hosts.len() == 2 { 4 } else { 2 }).filter(|side| is_chosen(side, &SIDES))
        {
            // Each side has a network of its own, since the kernel remembers what it has learnt of a path.
            let mut network = Network::new(link.host_count());
            if link.is_limited {
                network.shape("1gbit");
            }
            link.round_trip.into_iter().for_each(|round_trip| network.delay(round_trip));
            let output =
                if side.starts_with("dist") { ours(&network, side, link) } else { peer(&network, side, link) }?;
            if !output.status.success() {
                return Err(format!("{side} failed on {}", link.name).into());
            }
            String::from_utf8(output.stdout)?.lines().try_for_each(|line| print(link, side, line))?;
        }
    }
    Ok(())
}

fn ours(network: &Network, side: &str, link: &Link) -> Result<Output> {
    let rank = |rank: usize| {
        let mut command = network.host(link.hosts[rank]).command(env!("CARGO_BIN_EXE_dist-bench"));
        command.args(["--json", "--transport", "auto", "--bytes", &link.sizes.join(",")]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", link.hosts.len().to_string());
        command.envs([("MASTER_ADDR", "host0"), ("MASTER_PORT", "29500"), ("DIST_SECRET", "bench")]);
        command.envs((side == "dist-plain").then_some(("DIST_ENCRYPT", "0")));
        command
    };
    let others = (1..link.hosts.len()).map(|other| rank(other).spawn()).collect::<std::io::Result<Vec<_>>>()?;
    let output = output(&mut rank(0));
    others.into_iter().try_for_each(|mut other| other.wait().map(drop))?;
    output
}

fn peer(network: &Network, side: &str, link: &Link) -> Result<Output> {
    // It stands in for `ssh`.
    let folder = tempfile::tempdir()?;
    let shell = folder.path().join("shell");
    fs::write(&shell, format!("#!/bin/sh\nshift\nexec '{}' sh -c \"$*\"\n", network.host(1).prefix().join("' '")))?;
    fs::set_permissions(&shell, fs::Permissions::from_mode(0o700))?;
    let mut command = network.host(0).command(PEERS);
    command.args([side, "2", "allreduce"]).args(link.sizes);
    output(command.env("PEERS_HOSTS", "host0,host1").env("PEERS_SHELL", shell))
}

fn output(command: &mut Command) -> Result<Output> {
    Ok(command.stderr(Stdio::inherit()).output()?)
}

fn print(link: &Link, side: &str, line: &str) -> Result {
    let figure: serde_json::Value = serde_json::from_str(line)?;
    let (bytes, us) = figure["bytes"].as_f64().zip(figure["us"].as_f64()).ok_or("a line lacks its figures")?;
    let least = 2.0 * bytes * (1.0 - 1.0 / link.host_count() as f64);
    let share = if link.is_limited { format!("{:.1}%", 1e8 * least / LINK_BYTES_A_SECOND / us) } else { String::new() };
    println!("{:<13}{side:<13}{bytes:>10}{us:>12.1}{share:>13}", link.name);
    Ok(())
}
