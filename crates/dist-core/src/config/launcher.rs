//! What each launcher tells a rank.
//!
//! Launchers nest (`srun` starts `torchrun`, `mpirun` starts its daemons with `srun`), and the outer one's variables
//! leak through. So the innermost family that is present supplies every field, and the others are not read.

use super::variables::Variables;
use super::{Config, MAX_RANKS, invalid, is_loopback, process, slurm};
use crate::error::Result;
use crate::log::warn;

/// The port that torchrun uses when it is given none.
pub const DEFAULT_PORT: u16 = 29500;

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

    /// How many ranks this host has, if the launcher says.
    fn local_ranks(self, variables: &Variables<'_>) -> Result<Option<usize>> {
        let name = match self {
            Self::Plain => "LOCAL_WORLD_SIZE",
            Self::OpenMpi => "OMPI_COMM_WORLD_LOCAL_SIZE",
            Self::Pmi => "MPI_LOCALNRANKS",
            Self::Slurm => return slurm::local_ranks(variables),
            Self::Kubernetes => return Ok(None),
        };
        variables.number(name, 1..=MAX_RANKS)
    }

    /// Whether all ranks are on one host, if the launcher says.
    fn single_host(self, variables: &Variables<'_>, world_size: usize) -> Result<Option<bool>> {
        Ok(match self {
            Self::Slurm => variables.number("SLURM_STEP_NUM_NODES", 1..=MAX_RANKS)?.map(|nodes| nodes == 1),
            _ => self.local_ranks(variables)?.map(|ranks| ranks == world_size),
        })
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
                .then(|| format!("mpiexec-{}", process::ancestor_without("MPI_LOCALNRANKS"))),
            Self::Slurm => slurm::run_id(variables)?,
        })
    }

    fn how_to_name_the_master(self) -> &'static str {
        match self {
            Self::OpenMpi => "add `-x MASTER_ADDR=HOST` to mpirun, where HOST is the first host of the job",
            Self::Pmi => "add `-genv MASTER_ADDR HOST` to mpiexec, where HOST is the first host of the job",
            Self::Slurm => "unset it, and the step's first node is taken",
            _ => "set it on every rank to the name or address of rank 0's host (localhost if there is only one host)",
        }
    }
}

/// Fills in who this rank is and where it finds the others.
pub(super) fn read(variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    if !config.join.is_empty() {
        return read_without_rank(variables, config);
    }
    let Some(launcher) = Launcher::detect(variables) else {
        return match variables.number("WORLD_SIZE", 1..=MAX_RANKS)? {
            None | Some(1) if config.is_meant_to_change() => read_without_rank(variables, config),
            None | Some(1) => Ok(()),
            Some(size) => Err(invalid("RANK", format!("is not set, though WORLD_SIZE is {size}"))),
        };
    };
    let (rank, world_size) = launcher.names();
    let missing = |name, other| invalid(name, format!("has no value, though {other} is set"));
    config.world_size = variables.number(world_size, 1..=MAX_RANKS)?.ok_or_else(|| missing(world_size, rank))?;
    if launcher == Launcher::Slurm && config.world_size > 1 && slurm::is_typed_into_shell(variables)? {
        let tasks = std::mem::replace(&mut config.world_size, 1);
        warn(&format!(
            "this program runs alone: it was started in the shell of `srun --pty`, not as one of {tasks} tasks"
        ));
        return Ok(());
    }
    config.rank = variables.number(rank, 0..=config.world_size - 1)?.ok_or_else(|| missing(rank, world_size))?;
    config.single_host = launcher.single_host(variables, config.world_size)? == Some(true);
    config.master_port = variables.port("MASTER_PORT")?;
    config.torchrun_store =
        launcher == Launcher::Plain && variables.switch("TORCHELASTIC_USE_AGENT_STORE")?.unwrap_or(false);
    config.run_id = match (launcher.run_id(variables, config)?, variables.text("DIST_RUN_ID")?) {
        (Some(launchers), Some(users)) => Some(format!("{launchers}/{users}")),
        (launchers, users) => launchers.or(users),
    };
    read_master(launcher, variables, config)
}

/// For a process that joins, and may take the master's address over one day, or a world of one that others may join.
fn read_without_rank(variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    config.run_id = variables.text("DIST_RUN_ID")?;
    config.master_port = variables.port("MASTER_PORT")?;
    config.master_addr = variables.text("MASTER_ADDR")?.unwrap_or(std::mem::take(&mut config.master_addr));
    Ok(())
}

fn read_master(launcher: Launcher, variables: &Variables<'_>, config: &mut Config) -> Result<()> {
    match variables.text("MASTER_ADDR")? {
        // The nodes of distrun and torchrun may all be on one host, but those of the other launchers are hosts.
        Some(address)
            if is_loopback(&address)
                && launcher != Launcher::Plain
                && launcher.single_host(variables, config.world_size)? == Some(false) =>
        {
            let cure = launcher.how_to_name_the_master();
            return Err(invalid(
                "MASTER_ADDR",
                format!("is {address}, which the job's other hosts cannot reach; {cure}"),
            ));
        }
        Some(address) => config.master_addr = address,
        None if config.single_host || config.world_size == 1 => {}
        None if launcher == Launcher::Slurm => config.master_addr = slurm::master(variables)?,
        None => return Err(invalid("MASTER_ADDR", format!("is not set; {}", launcher.how_to_name_the_master()))),
    }
    // Ranks of one host that know their job's name need no port, so any number of such jobs can run at once.
    let needs_port = !(config.single_host && config.run_id.is_some());
    if config.master_port.is_none() && needs_port {
        let port = if launcher == Launcher::Slurm { slurm::port(variables)? } else { None };
        config.master_port = Some(port.unwrap_or(DEFAULT_PORT));
    }
    Ok(())
}

/// This rank's share of its host's cores, at least 1, or `None` for a program that no launcher started.
pub(super) fn core_share(variables: &Variables<'_>) -> Result<Option<usize>> {
    let Some(launcher) = Launcher::detect(variables) else { return Ok(None) };
    let (rank, world_size) = launcher.names();
    let ranks = match launcher.local_ranks(variables)? {
        None if variables.text("MASTER_ADDR")?.is_some_and(|host| is_loopback(&host)) => {
            variables.number(world_size, 1..=MAX_RANKS)?
        }
        ranks => ranks,
    };
    let ranks = ranks.unwrap_or(1);
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    // A launcher that pins its ranks has divided its own cores among them. A quota, the ranks still share.
    let has_quota = process::allowed_cores("self").is_some_and(|allowed| usable < allowed);
    let of_launcher = process::allowed_cores(process::ancestor_without(rank)).filter(|_| !has_quota);
    let given = if launcher == Launcher::Slurm { slurm::cores_per_rank(variables, ranks)? } else { None };
    Ok(Some(given.unwrap_or(of_launcher.unwrap_or(usable) / ranks).clamp(1, usable)))
}
