//! `cargo xtask integration`: the tests that start real processes, and the slower suites.

use crate::{Flags, Result, shell};

const USAGE: &str = "\
Usage: cargo xtask integration [FLAGS]

With no flag, runs the multi-process tests.

  --namespaces   jobs that span hosts, which are network namespaces (needs root and iproute2)
  --launchers    jobs under torchrun, mpirun, mpiexec and srun (needs root; installs them from conda-forge and with apt)";

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let namespaces = flags.switch("--namespaces");
    let launchers = flags.switch("--launchers");
    flags.finish()?;
    if namespaces {
        run_ignored("namespaces::")?;
    }
    if launchers {
        install_launchers()?;
        run_ignored("launchers::")?;
    }
    if namespaces || launchers {
        return Ok(());
    }
    shell::run(&mut shell::cargo("test --package dist-tests --package dist-launch"))
}

/// Runs the ignored tests whose path has `filter` in it.
fn run_ignored(filter: &str) -> Result {
    shell::run(&mut shell::cargo(&format!("test --package dist-tests --test job -- --ignored {filter}")))
}

fn install_launchers() -> Result {
    shell::run(&mut shell::command(shell::root().join("benches/peers/run"), "env mpich"))?;
    let installed = |program: &str| shell::command(program, "-V").output().is_ok();
    if !["ip", "munged", "slurmctld", "slurmd", "srun"].into_iter().all(installed) {
        let install = "install -y --no-install-recommends iproute2 munge slurmctld slurmd slurm-client";
        shell::run(&mut shell::command("apt-get", "update"))?;
        shell::run(shell::command("apt-get", install).env("DEBIAN_FRONTEND", "noninteractive"))?;
    }
    Ok(())
}
