//! What a rank finds when it starts: its variables, and its share of the cores.

use std::process::Command;

use dist_core::config::{Variables, join_address, unsized_thread_pools};
use dist_transport::Config;

use crate::error::{Context, Result};
use crate::messages::Place;
use crate::options::Options;

/// This node's place in the job.
pub(crate) struct NodeAssignment {
    pub(crate) first_rank: u32,
    pub(crate) world_size: u32,
    /// By node, if there are several.
    pub(crate) places: Vec<Place>,
    pub(crate) master_addr: String,
    pub(crate) master_port: u16,
    /// The first attempt's run id.
    pub(crate) job_id: String,
}

/// What tells one attempt from the next.
pub(crate) struct Run {
    id: String,
    pub(crate) restarts: u32,
}

impl Run {
    pub(crate) fn new(job_id: &str, restarts: u32) -> Self {
        Self { id: if restarts == 0 { job_id.to_owned() } else { format!("{job_id}-{restarts}") }, restarts }
    }
}

/// What stays the same from one attempt to the next.
pub(crate) struct Environment {
    variables: Vec<(&'static str, String)>,
    /// The master's address and port, as `DIST_JOIN` spells them.
    master: String,
    first_rank: u32,
    ranks: usize,
    /// Empty unless ranks are bound.
    cpus: Vec<usize>,
}

impl Environment {
    pub(crate) fn new(options: &Options, settings: &Config, assignment: &NodeAssignment) -> Result<Self> {
        let ranks = options.nproc_per_node as usize;
        let mut variables = vec![
            ("WORLD_SIZE", assignment.world_size.to_string()),
            ("LOCAL_WORLD_SIZE", ranks.to_string()),
            ("GROUP_RANK", options.node_rank.to_string()),
            ("GROUP_WORLD_SIZE", options.nnodes.to_string()),
            ("MASTER_ADDR", assignment.master_addr.clone()),
            ("MASTER_PORT", assignment.master_port.to_string()),
        ];
        variables.extend(options.min_ranks.map(|min_ranks| ("DIST_MIN_RANKS", min_ranks.to_string())));
        variables.extend(options.elastic.then(|| ("DIST_ELASTIC", "1".to_owned())));
        // Several nodes could share a fresh secret only by sending it in the clear, so their ranks use the key file.
        if options.nnodes == 1 && settings.secret.is_none() {
            variables.push(("DIST_SECRET", random_hex::<32>()?));
        }
        let threads = (std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1);
        variables.extend(unsized_thread_pools().iter().map(|&name| (name, threads.to_string())));
        let cpus = if options.bind_cores { cpus_by_core()? } else { Vec::new() };
        let master = join_address(&assignment.master_addr, assignment.master_port);
        Ok(Self { variables, master, first_rank: assignment.first_rank, ranks, cpus })
    }

    pub(crate) fn rank(&self, local_rank: u32) -> u32 {
        self.first_rank + local_rank
    }

    /// A replacement gets the members' addresses to `join` at, which may be none.
    pub(crate) fn apply(&self, command: &mut Command, run: &Run, local_rank: u32, join: Option<&str>) {
        command.envs(self.variables.iter().cloned());
        command.env("RANK", self.rank(local_rank).to_string()).env("LOCAL_RANK", local_rank.to_string());
        command.env("DIST_RUN_ID", &run.id).env("DIST_RESTART_COUNT", run.restarts.to_string());
        match join {
            Some("") => command.env("DIST_JOIN", &self.master),
            Some(members) => command.env("DIST_JOIN", format!("{members},{}", self.master)),
            None => command.env_remove("DIST_JOIN"),
        };
        // Left by an outer torchrun, it would send ranks to a store that is not on our port.
        command.env_remove("TORCHELASTIC_USE_AGENT_STORE");
    }

    /// The CPUs to bind a rank to, or none.
    pub(crate) fn cpus(&self, local_rank: u32) -> &[usize] {
        share(&self.cpus, local_rank as usize, self.ranks)
    }
}

/// Equal runs of `cpus`, since a job goes at the pace of its slowest rank. With too few, neighbours share one.
fn share(cpus: &[usize], rank: usize, ranks: usize) -> &[usize] {
    let each = cpus.len() / ranks;
    let start = if each > 0 { rank * each } else { rank * cpus.len() / ranks };
    cpus.get(start..start + each.max(1)).unwrap_or_default()
}

#[cfg(target_os = "linux")]
fn cpus_by_core() -> Result<Vec<usize>> {
    crate::linux::cpus_by_core().doing("list the cores for --bind-cores")
}

#[cfg(not(target_os = "linux"))]
fn cpus_by_core() -> Result<Vec<usize>> {
    Err(crate::error::Error::Setting("--bind-cores works only on Linux".to_owned()))
}

/// The user's `DIST_RUN_ID`, which a process needs to join from outside, or else a fresh one.
pub(crate) fn job_id() -> Result<String> {
    Variables::of_process().text("DIST_RUN_ID")?.map_or_else(random_hex::<16>, Ok)
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string())).doing("get random bytes")?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(cpus: &[usize], ranks: usize) -> Vec<&[usize]> {
        (0..ranks).map(|rank| share(cpus, rank, ranks)).collect()
    }

    #[test]
    fn ranks_get_equal_runs_of_cores() {
        assert_eq!(shares(&[0, 4, 1, 5, 2, 6, 3, 7], 3), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(shares(&[2, 3], 4), [[2], [2], [3], [3]]);
        assert_eq!(shares(&[], 2), [[0; 0]; 2]);
    }
}
