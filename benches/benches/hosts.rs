//! A 64 MiB allreduce between hosts that are network namespaces, on links of 1 Gbit/s. Needs root and iproute2.
//!
//! The bound is the time that a link takes for the bytes that any allreduce must send over it, with no allowance for
//! packet headers. The bytes that did leave a host are its interface's own count, headers included.

use std::error::Error;
use std::process::Stdio;
use std::time::Instant;

use dist_collectives::{Communicator, Operation, ReduceOp};
use dist_tests::Network;
use dist_transport::Config;

const BYTES: usize = 64 << 20;
const LINK_BYTES_A_SECOND: f64 = 1e9 / 8.0;
const CALLS: usize = 3;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let config = Config::from_env()?;
    if config.world_size > 1 {
        return be_a_rank(&Communicator::new(dist_transport::connect(config)?));
    }
    println!("hosts  ranks a host  algorithm       seconds  of the bound  bytes out of a host / least possible");
    [(4, 1), (2, 2), (4, 2)].into_iter().try_for_each(|(hosts, ranks_a_host)| measure(hosts, ranks_a_host))
}

fn measure(hosts: usize, ranks_a_host: usize) -> Result {
    let network = Network::new(hosts);
    network.shape("1gbit");
    let (program, ranks) = (std::env::current_exe()?, hosts * ranks_a_host);
    let start = |rank: usize| {
        let mut command = network.host(rank / ranks_a_host).command(&program);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
        command.envs([
            ("MASTER_ADDR", "host0"),
            ("MASTER_PORT", "29500"),
            ("DIST_SECRET", "bench"),
            ("DIST_TIMEOUT", "30"),
        ]);
        command.stdout(Stdio::piped()).spawn()
    };
    let children = (0..ranks).map(start).collect::<std::io::Result<Vec<_>>>()?;
    let outputs = children.into_iter().map(|child| child.wait_with_output()).collect::<std::io::Result<Vec<_>>>()?;
    if outputs.iter().any(|output| !output.status.success()) {
        return Err("a rank failed".into());
    }
    let report = String::from_utf8_lossy(&outputs[0].stdout);
    let (algorithm, seconds) = report.trim().split_once(' ').ok_or("rank 0 gave no figure")?;
    let seconds: f64 = seconds.parse()?;

    let least = 2.0 * BYTES as f64 * (hosts - 1) as f64 / hosts as f64;
    let mut most_sent = 0.0f64;
    for host in 0..hosts {
        most_sent = most_sent.max(network.host(host).run("awk '/eth0/ { print $10 }' /proc/net/dev").trim().parse()?);
    }
    let (speed, traffic) = (100.0 * least / LINK_BYTES_A_SECOND / seconds, most_sent / (CALLS + 1) as f64 / least);
    println!("{hosts:>5}{ranks_a_host:>14}  {algorithm:<15}{seconds:>8.3}{speed:>13.1}%  {traffic:.3}");
    Ok(())
}

/// Prints the algorithm, and the median over the calls of the slowest rank's time.
fn be_a_rank(comm: &Communicator) -> Result {
    let mut data = vec![0f32; BYTES / size_of::<f32>()];
    let mut seconds = [0.0; CALLS + 1];
    for seconds in &mut seconds {
        data.fill(1.0);
        comm.barrier()?;
        let start = Instant::now();
        comm.allreduce(&mut data, ReduceOp::Sum)?;
        *seconds = start.elapsed().as_secs_f64();
        comm.barrier()?;
        if data.iter().any(|&sum| sum != comm.world_size() as f32) {
            return Err(format!("a wrong result on rank {}", comm.rank()).into());
        }
    }
    comm.allreduce(&mut seconds, ReduceOp::Max)?;
    let [_warm_up, timed @ ..] = &mut seconds;
    timed.sort_by(f64::total_cmp);
    println!("{} {}", comm.algorithm_for::<f32>(Operation::Allreduce, data.len())?, timed[CALLS / 2]);
    Ok(())
}
