//! What each launcher tells a rank.
//!
//! Launchers nest (`srun` starts `torchrun`, `mpirun` starts its daemons with `srun`), and the outer one's variables
//! leak through. So the innermost family that is present supplies every field, and the others are not read.

use super::hostlist::first_host;
use super::variables::Variables;
use super::{Config, MAX_RANKS, invalid};
use crate::error::Result;

/// The port that torchrun uses when it is given none.
const DEFAULT_PORT: u16 = 29500;

#[derive(Clone, Copy, PartialEq)]
enum Launcher {
    /// `distrun`, `torchrun`, or variables that the user set.
    Plain,
    OpenMpi,
    /// MPICH's Hydra, or another launcher with PMI's variables.
    Pmi,
    Slurm,
    Kubernetes,
}

impl Launcher {
    fn detect(variables: &Variables<'_>) -> Option<Self> {
        let has = |name| variables.exists(name);
        let families = [
            (has("RANK"), Self::Plain),
            (has("OMPI_COMM_WORLD_RANK"), Self::OpenMpi),
            // `srun --mpi=pmi2` sets PMI_RANK too, but only Hydra sets MPI_LOCALNRANKS.
            (has("PMI_RANK") && has("MPI_LOCALNRANKS"), Self::Pmi),
            // A batch script has SLURM_PROCID as well, though nothing starts its peers.
            (has("SLURM_STEP_NUM_TASKS"), Self::Slurm),
            (has("PMI_RANK"), Self::Pmi),
            // The pods of an indexed job are often independent, so the index alone does not make a rank.
            (has("JOB_COMPLETION_INDEX") && has("WORLD_SIZE"), Self::Kubernetes),
        ];
        families.into_iter().find_map(|(present, launcher)| present.then_some(launcher))
    }

    /// The variables that hold the rank and the world size.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Plain => ("RANK", "WORLD_SIZE"),
            Self::OpenMpi => ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            Self::Pmi => ("PMI_RANK", "PMI_SIZE"),
            Self::Slurm => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
            Self::Kubernetes => ("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
        }
    }

    fn single_host(self, variables: &Variables<'_>, world_size: usize) -> Result<bool> {
        let (name, when_single) = match self {
            Self::Plain => ("LOCAL_WORLD_SIZE", world_size),
            Self::OpenMpi => ("OMPI_COMM_WORLD_LOCAL_SIZE", world_size),
            Self::Pmi => ("MPI_LOCALNRANKS", world_size),
            Self::Slurm => ("SLURM_STEP_NUM_NODES", 1),
            Self::Kubernetes => return Ok(false),
        };
        Ok(variables.number(name, 1..=MAX_RANKS)? == Some(when_single))
    }

    /// The launcher's own name for this attempt of the job.
    fn run_id(self, variables: &Variables<'_>, config: &Config) -> Result<Option<String>> {
        Ok(match self {
            Self::Plain if config.torchrun_store => variables.text("TORCHELASTIC_RUN_ID")?,
            Self::Plain | Self::Kubernetes => None,
            Self::OpenMpi => variables.text("PMIX_NAMESPACE")?,
            // Hydra names no job, but one proxy process starts all the ranks of a host. A container may hide that
            // process, so it is looked for only when there is no port to meet at.
            Self::Pmi => (config.single_host && config.master_port.is_none())
                .then(|| format!("mpiexec-{}", crate::net::ancestor_without("MPI_LOCALNRANKS"))),
            Self::Slurm => {
                let restarts = variables.number("SLURM_RESTART_COUNT", ANY_ID)?.unwrap_or(0);
                slurm_step(variables)?.map(|(job, step)| format!("slurm-{job}.{step}-{restarts}"))
            }
        })
    }

    fn how_to_name_the_master(self) -> &'static str {
        match self {
            Self::OpenMpi => "add `-x MASTER_ADDR=HOST` to mpirun, where HOST is the first host of the job",
            Self::Pmi => "add `-genv MASTER_ADDR HOST` to mpiexec, where HOST is the first host of the job",
            _ => "set it on every rank to the name or address of rank 0's host (localhost if there is only one host)",
        }
    }
}

/// Fills in who this rank is and where it finds the others.
pub(super) fn read(variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    if !config.join.is_empty() {
        return read_as_joiner(variables, config);
    }
    let Some(launcher) = Launcher::detect(variables) else {
        return match variables.number("WORLD_SIZE", 1..=MAX_RANKS)? {
            None | Some(1) => Ok(()),
            Some(size) => Err(invalid("RANK", format!("is not set, though WORLD_SIZE is {size}"))),
        };
    };
    let (rank, world_size) = launcher.names();
    let missing = |name, other| invalid(name, format!("has no value, though {other} is set"));
    config.world_size = variables.number(world_size, 1..=MAX_RANKS)?.ok_or_else(|| missing(world_size, rank))?;
    config.rank = variables.number(rank, 0..=config.world_size - 1)?.ok_or_else(|| missing(rank, world_size))?;
    config.single_host = launcher.single_host(variables, config.world_size)?;
    config.master_port = variables.port("MASTER_PORT")?;
    config.torchrun_store =
        launcher == Launcher::Plain && variables.switch("TORCHELASTIC_USE_AGENT_STORE")?.unwrap_or(false);
    config.run_id = match (launcher.run_id(variables, config)?, variables.text("DIST_RUN_ID")?) {
        (Some(launchers), Some(users)) => Some(format!("{launchers}/{users}")),
        (launchers, users) => launchers.or(users),
    };
    read_master(launcher, variables, config)
}

/// A process that joins gets its rank from the job. It needs the master's address only to take that over one day.
fn read_as_joiner(variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    config.run_id = variables.text("DIST_RUN_ID")?;
    config.master_port = variables.port("MASTER_PORT")?;
    config.master_addr = variables.text("MASTER_ADDR")?.unwrap_or(std::mem::take(&mut config.master_addr));
    Ok(())
}

fn read_master(launcher: Launcher, variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    match variables.text("MASTER_ADDR")? {
        Some(address) => config.master_addr = address,
        None if config.single_host || config.world_size == 1 => {}
        None if launcher == Launcher::Slurm => config.master_addr = slurm_master(variables)?,
        None => return Err(invalid("MASTER_ADDR", format!("is not set; {}", launcher.how_to_name_the_master()))),
    }
    // Ranks of one host that know their job's name need no port, so any number of such jobs can run at once.
    let needs_port = !(config.single_host && config.run_id.is_some());
    if config.master_port.is_none() && needs_port {
        let step = if launcher == Launcher::Slurm { slurm_step(variables)? } else { None };
        config.master_port = Some(step.map_or(DEFAULT_PORT, slurm_port));
    }
    Ok(())
}

const ANY_ID: std::ops::RangeInclusive<usize> = 0..=u32::MAX as usize;

/// The step's first node. Only `--distribution=arbitrary` puts rank 0 elsewhere, and no variable then says where.
fn slurm_master(variables: &Variables<'_>) -> Result<String> {
    if let (Some(node), Some(ranks)) = (variables.number("SLURM_NODEID", ANY_ID)?, variables.text("SLURM_GTIDS")?)
        && (node == 0) != ranks.split(',').any(|rank| rank == "0")
    {
        let reason = "is not set, and rank 0 is not on the step's first node; set it to the name of rank 0's node";
        return Err(invalid("MASTER_ADDR", reason));
    }
    let name = "SLURM_STEP_NODELIST";
    let host = variables.parse(name, "a host list such as gpu[08-10,15]", first_host)?;
    host.ok_or_else(|| invalid(name, "is not set, and neither is MASTER_ADDR"))
}

/// The ids of the job and the step.
fn slurm_step(variables: &Variables<'_>) -> Result<Option<(usize, usize)>> {
    Ok(variables.number("SLURM_JOB_ID", ANY_ID)?.zip(variables.number("SLURM_STEP_ID", ANY_ID)?))
}

/// A port from 20000 to 28998: below the ephemeral range and torchrun's port. The modulus is prime, so neither 8,999
/// jobs in a row nor as many steps of one job share a port.
fn slurm_port((job, step): (usize, usize)) -> u16 {
    const PORTS: usize = 8999;
    20_000 + ((job % PORTS * 97 + step % PORTS) % PORTS) as u16
}
