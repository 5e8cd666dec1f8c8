//! `cargo xtask integration`: the tests that start real processes, and the slower suites.

use std::num::NonZeroU32;
use std::time::Instant;

use crate::{Flags, Result, ci, gpu, scale, shell, torch, training_suites, valgrind};

const USAGE: &str = "\
Usage: cargo xtask integration [FLAGS]

With no flag, runs the multi-process tests.

  --all          every suite below, the seeded ones on all the seeds that the docs report; it takes hours, and needs root

  --chaos N      N jobs with a kill, a freeze or a mismatch at a seeded moment; --seed S gives the first job's seed,
                 and --namespaces spreads each job over hosts
  --loans N      N jobs in which a rank is killed or frozen while large pieces travel by reference; --seed S gives the
                 first job's seed
  --model        the larger jobs of the regrouping protocol's model checker
  --simulate N   N simulated jobs whose connections are reset or stall, and whose ranks are suspended, crash or exit, at
                 any moment; --seed S gives the first job's seed
  --histories N  N simulated training jobs with seeded crashes, freezes, partitions and joins; --processes runs real
                 ones, --namespaces also partitions those, and --seed S gives the first job's seed
  --training N   N seeded models and jobs, each held to one process; --seed S gives the first one's seed
  --soak MINUTES mixed work for that long, on a fifth of a core; memory, threads and open files must stay flat
  --scale        measures start-up, files, threads and memory on 4, 16 and 64 processes, and simulates 1,024 ranks
  --valgrind     some of the multi-process tests under valgrind's memcheck (needs valgrind)
  --namespaces   jobs that span hosts, which are network namespaces (needs root and iproute2)
  --launchers    jobs under torchrun, mpirun, mpiexec and srun (needs root; installs them from conda-forge and with apt)
  --large        collectives past 4 GiB, and a rank's processor time in a long wait (needs 9 GiB)
  --oracle       training against PyTorch's DDP and transformers (installs them from conda-forge and PyPI)
  --memory       FullShard's memory against DDP's, with 210 million parameters (needs 16 GiB)
  --finetune     fine-tunes SmolLM2-135M on the sample file (downloads it from the Hugging Face hub)
  --bert         trains candle-transformers' BERT with one import changed (downloads its source and MiniLM's weights)
  --burn         the tests of the Burn adapter (compiles Burn)
  --s3           checkpoints on an S3 server on loopback (installs SeaweedFS from conda-forge)
  --torch        the backend for PyTorch, on our tests and PyTorch's own (installs it from conda-forge, then PyPI)
  --nccl         our declarations against NCCL's header and library (installs NVIDIA's wheels; needs c++)
  --cuda         training through candle's CUDA path, on test doubles (needs no toolkit)";

type Suite = (&'static str, fn() -> Result);

/// The slower suites, by their flags.
const SUITES: &[Suite] = &[
    ("--model", || shell::run(&mut ci::test("--lib -- --ignored --nocapture model::"))),
    ("--namespaces", || run_ignored("namespaces::")),
    ("--launchers", || install_launchers().and_then(|()| run_ignored("launchers::"))),
    ("--large", || shell::run(&mut ci::test("--test collectives -- --ignored --test-threads 1"))),
    ("--scale", scale::measure),
    ("--valgrind", valgrind::run),
    ("--oracle", training_suites::oracle),
    ("--memory", training_suites::memory),
    ("--finetune", training_suites::finetune),
    ("--bert", training_suites::bert),
    ("--burn", training_suites::burn),
    ("--s3", training_suites::s3),
    ("--torch", torch::test),
    ("--nccl", gpu::nccl),
    ("--cuda", gpu::candle),
];

/// The suites that take a size, as `--all` runs them.
const SIZED: &[&str] = &[
    "--chaos 500",
    "--chaos 200 --namespaces",
    "--loans 500",
    "--simulate 100000",
    "--histories 10000",
    "--histories 200 --processes",
    "--histories 200 --namespaces",
    "--training 5000",
    "--soak 20",
];

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    if flags.switch("--all") {
        return flags.finish().and_then(|()| run_all());
    }
    if let Some(jobs) = flags.value("--chaos")? {
        let seed = flags.value("--seed")?.unwrap_or(0);
        let across_hosts = flags.switch("--namespaces");
        return flags.finish().and_then(|()| seeded("chaos::", jobs, seed, across_hosts));
    }
    if let Some(jobs) = flags.value("--loans")? {
        let seed = flags.value("--seed")?.unwrap_or(0);
        return flags.finish().and_then(|()| seeded("single_copy::random::", jobs, seed, false));
    }
    if let Some(jobs) = flags.value("--simulate")? {
        let seed = flags.value("--seed")?.unwrap_or(0);
        return flags.finish().and_then(|()| simulated("or_loses_a_message", jobs, seed));
    }
    if let Some(jobs) = flags.value("--histories")? {
        let seed = flags.value("--seed")?.unwrap_or(0);
        let [processes, across_hosts] = ["--processes", "--namespaces"].map(|flag| flags.switch(flag));
        flags.finish()?;
        let is_real = processes || across_hosts;
        return if is_real {
            seeded("histories::", jobs, seed, across_hosts)
        } else {
            simulated("or_loses_a_step", jobs, seed)
        };
    }
    if let Some(cases) = flags.value("--training")? {
        let seed = flags.value("--seed")?.unwrap_or(0);
        return flags.finish().and_then(|()| training_suites::properties(cases, seed));
    }
    if let Some(minutes) = flags.value("--soak")? {
        return flags.finish().and_then(|()| scale::soak(minutes));
    }
    let chosen: Vec<_> = SUITES.iter().filter(|(flag, _)| flags.switch(flag)).collect();
    flags.finish()?;
    if !chosen.is_empty() {
        return chosen.into_iter().try_for_each(|(_, suite)| suite());
    }
    shell::run(&mut ci::test("--test job --test faults --test scale --test distrun --test train --test gpu"))
}

/// Goes on after a failure, and lists the outcomes at the end.
fn run_all() -> Result {
    let (mut summary, mut failures) = (String::new(), 0);
    for suite in SUITES.iter().map(|(flag, _)| flag).chain(SIZED) {
        eprintln!("\n== {suite}");
        let start = Instant::now();
        let outcome = run(Flags::new(suite.split(' ').map(Into::into)));
        failures += usize::from(outcome.is_err());
        let outcome = outcome.err().unwrap_or_else(|| format!("passed in {:.0} s", start.elapsed().as_secs_f64()));
        summary += &format!("\n{suite:<30}{outcome}");
    }
    eprintln!("{summary}");
    if failures == 0 { Ok(()) } else { Err(format!("{failures} suites failed")) }
}

/// Runs the seeded jobs of real processes whose tests' path has `filter` in it.
fn seeded(filter: &str, jobs: NonZeroU32, first_seed: u32, across_hosts: bool) -> Result {
    let mut test = ci::test(&format!("--test faults -- --nocapture {filter}"));
    test.args(across_hosts.then_some("--ignored"));
    shell::run(test.env("FAULTS_JOBS", jobs.to_string()).env("FAULTS_SEED", first_seed.to_string()))
}

/// Runs the seeded histories of simulated jobs whose test has `filter` in its name.
fn simulated(filter: &str, jobs: NonZeroU32, first_seed: u32) -> Result {
    let mut test = ci::test(&format!("--test histories -- --nocapture {filter}"));
    shell::run(test.env("HISTORIES", jobs.to_string()).env("HISTORIES_SEED", first_seed.to_string()))
}

/// Runs the ignored tests whose path has `filter` in it.
fn run_ignored(filter: &str) -> Result {
    shell::run(&mut ci::test(&format!("--test job --test faults -- --ignored {filter}")))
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
