//! What the variables of a Slurm step mean.

use std::collections::HashSet;

use super::variables::Variables;
use super::{MAX_RANKS, hostlist, invalid, process};
use crate::error::Result;

const ANY_ID: std::ops::RangeInclusive<usize> = 0..=u32::MAX as usize;

/// The most components in a heterogeneous job.
const MAX_COMPONENTS: usize = 128;

/// The ids of the job and the step.
fn step(variables: &Variables<'_>) -> Result<Option<(usize, usize)>> {
    Ok(variables.number("SLURM_JOB_ID", ANY_ID)?.zip(variables.number("SLURM_STEP_ID", ANY_ID)?))
}

pub(super) fn run_id(variables: &Variables<'_>) -> Result<Option<String>> {
    let restarts = variables.number("SLURM_RESTART_COUNT", ANY_ID)?.unwrap_or(0);
    Ok(step(variables)?.map(|(job, step)| format!("slurm-{job}.{step}-{restarts}")))
}

/// A port from 20000 to 28998: below the ephemeral range and torchrun's port. The modulus is prime, so neither 8,999
/// jobs in a row nor as many steps of one job share a port.
pub(super) fn port(variables: &Variables<'_>) -> Result<Option<u16>> {
    const PORTS: usize = 8999;
    Ok(step(variables)?.map(|(job, step)| 20_000 + ((job % PORTS * 97 + step % PORTS) % PORTS) as u16))
}

/// The step's first node. A heterogeneous step sorts its nodes by name, but its ranks by component, so there it is the
/// first node of the first component that takes part.
pub(super) fn master(variables: &Variables<'_>) -> Result<String> {
    let nodes = |name: &str| variables.parse(name, "a host list such as gpu[08-10,15]", hostlist::expand);
    let name = "SLURM_STEP_NODELIST";
    let step = nodes(name)?.ok_or_else(|| invalid(name, "is not set, and neither is MASTER_ADDR"))?;
    let mut by_component = Vec::new();
    for component in 0..variables.number("SLURM_HET_SIZE", 0..=MAX_COMPONENTS)?.unwrap_or(0) {
        // Which of the two is set depends on the release, and on whether `srun` made the allocation.
        for kind in ["HET", "PACK"] {
            by_component.extend(nodes(&format!("SLURM_JOB_NODELIST_{kind}_GROUP_{component}"))?.unwrap_or_default());
        }
    }
    let in_step: HashSet<&String> = step.iter().collect();
    let master = by_component.iter().find(|node| in_step.contains(node)).unwrap_or(&step[0]);

    // Where rank 0 is put elsewhere, as by `--distribution=arbitrary`, no variable says where.
    let is_first = variables.number("SLURM_NODEID", ANY_ID)?.map(|node| node == 0);
    let is_here = variables.text("SLURMD_NODENAME")?.map(|node| node == *master).or(is_first);
    if let (Some(is_here), Some(ranks)) = (is_here, variables.text("SLURM_GTIDS")?)
        && is_here != ranks.split(',').any(|rank| rank == "0")
    {
        let reason = "is not set, and rank 0 is not on the step's first node; set it to the name of rank 0's node";
        return Err(invalid("MASTER_ADDR", reason));
    }
    Ok(master.clone())
}

/// How many ranks this node has.
pub(super) fn local_ranks(variables: &Variables<'_>) -> Result<Option<usize>> {
    Ok(variables.text("SLURM_GTIDS")?.map(|ranks| ranks.split(',').count()))
}

/// The cores that Slurm gave each of this node's `ranks`. A heterogeneous step may pass on another component's
/// `--cpus-per-task`, so the node's count bounds that.
pub(super) fn cores_per_rank(variables: &Variables<'_>, ranks: usize) -> Result<Option<usize>> {
    let of_node = variables.number("SLURM_CPUS_ON_NODE", 1..=MAX_RANKS)?.map(|cores| cores / ranks);
    Ok(variables.number("SLURM_CPUS_PER_TASK", 1..=MAX_RANKS)?.into_iter().chain(of_node).min())
}

/// Whether this program was typed into the shell of `srun --pty bash`, where nothing starts its peers. Such a shell
/// gives each command a process group of its own, while a task, and what a script in it starts, share one.
pub(super) fn is_typed_into_shell(variables: &Variables<'_>) -> Result<bool> {
    if !variables.exists("SLURM_PTY_PORT") || variables.number("SLURM_PROCID", ANY_ID)? != Some(0) {
        return Ok(false);
    }
    let tasks_group = variables.number("SLURM_TASK_PID", ANY_ID)?.and_then(process::group);
    Ok(tasks_group.is_none() || tasks_group != process::group("self"))
}
