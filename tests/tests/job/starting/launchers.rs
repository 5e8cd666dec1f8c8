//! One binary under the real torchrun, mpirun, mpiexec and srun, each on hosts of its own.

mod slurm;

use std::path::Path;
use std::process::Stdio;

use dist_tests::{Host, Network};

use super::*;

/// The path of a program that `benches/peers/run` installs in the environment with this name.
fn installed(environment: &str, program: &str) -> String {
    let run = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/peers/run");
    let output = Command::new(run).args(["env", environment]).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "cannot install {program}");
    format!("{}/{program}", String::from_utf8(output.stdout).unwrap().trim())
}

/// Starts `program` with the space-separated `options`, to launch `rank`.
fn launch(host: &Host, program: &str, options: &str, rank: &[&str]) -> Process {
    let mut command = host.command(program);
    command.args(options.split_whitespace()).args(rank);
    Process::start(command, "OMP_NUM_THREADS=1")
}

/// Gives each host a stand-in for ssh, which runs a command on the host that it names.
fn remote_shell(network: &Network, hosts: usize) -> &'static str {
    let case = |index| format!("host{index}) shift; exec {} sh -c \"$*\";;\n", network.host(index).prefix().join(" "));
    let cases: String = (0..hosts).map(case).collect();
    let script = format!("#!/bin/sh\nwhile [ $# != 0 ]; do case $1 in\n{cases}esac; shift; done; exit 1");
    (0..hosts).for_each(|index| {
        drop(network.host(index).run(&format!("cat > /run/rsh <<'END'\n{script}\nEND\nchmod +x /run/rsh")))
    });
    "/run/rsh"
}

/// Starts eight jobs at once. Half of the ranks run inside a wrapper script.
fn eight_jobs(launcher: &str, options: &str) {
    let network = Network::new(1);
    let job = |job: usize| {
        let rank: &[&str] = if job < 4 { &[HELLO] } else { &["sh", "-c", "\"$0\"; exit $?", HELLO] };
        launch(network.host(0), launcher, &format!("{options} -n {}", 2 + job % 2), rank)
    };
    for (index, job) in (0..8).map(job).collect::<Vec<_>>().into_iter().enumerate() {
        expect_job([job], &vec![0; 2 + index % 2], "shm");
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_starts_and_restarts_a_job_in_each_of_its_modes() {
    let (network, torchrun) = (Network::new(1), installed("main", "torchrun"));
    let host = network.host(0);
    host.set_names("127.0.1.1 host0");
    let modes = [
        ("", ""),
        ("", "--standalone"),
        ("USE_LIBUV=0", ""),
        ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "--rdzv-backend c10d --rdzv-endpoint localhost:0"),
    ];
    for (variable, mode) in modes {
        let options = format!("{mode} --nproc-per-node 3 --max-restarts 1 --no-python");
        let words: Vec<_> = options.split_whitespace().chain([HELLO, "fail-once", "/run/failed"]).collect();
        let mut command = host.command(&torchrun);
        command.args(words);
        let output = expect_job([Process::start(command, variable)], &[0; 3], "shm");
        assert!(!output.contains("dist:"), "{output}");
        host.run("rm /run/failed");
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_starts_and_restarts_a_job_across_hosts() {
    let torchrun = installed("main", "torchrun");
    for mode in ["--master-addr host0 --node-rank NODE", "--rdzv-backend c10d --rdzv-endpoint host0 --rdzv-id job"] {
        let network = Network::new(2);
        let agents = [0, 1].map(|node| {
            let options = format!("{mode} --nnodes 2 --nproc-per-node 2 --max-restarts 3 --no-python");
            let rank = [HELLO, "fail-once", "/run/failed"];
            launch(network.host(node), &torchrun, &options.replace("NODE", &node.to_string()), &rank)
        });
        expect_job(agents, &[0, 0, 1, 1], "tcp");
        assert!((0..2).any(|node| network.host(node).run("ls /run").contains("failed")), "no rank failed");
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn a_node_of_torchrun_on_the_masters_host_may_know_it_as_localhost() {
    let torchrun = installed("main", "torchrun");
    for (masters, second_host, over) in [(["localhost", "host0"], 1, "tcp"), (["10.77.0.1", "localhost"], 0, "shm")] {
        let network = Network::new(2);
        let agents = [0, 1].map(|node| {
            let options = format!("--master-addr {} --node-rank {node} --nnodes 2 --nproc-per-node 2", masters[node]);
            launch(network.host(node * second_host), &torchrun, &options, &["--no-python", HELLO])
        });
        expect_job(agents, &[0, 0, second_host, second_host], over);
    }
}

const MPIRUN: &str = "--allow-run-as-root --oversubscribe";

#[test]
#[ignore = "needs root and Open MPI"]
fn eight_jobs_of_open_mpi_need_no_setting() {
    eight_jobs(&installed("main", "mpirun"), MPIRUN);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi_across_hosts_needs_the_master_and_says_so() {
    let (network, mpirun) = (Network::new(2), installed("main", "mpirun"));
    let options =
        format!("{MPIRUN} --prtemca plm_ssh_agent {} --host host0,host1 --map-by node -n 3", remote_shell(&network, 2));
    launch(network.host(0), &mpirun, &options, &[HELLO]).fails_with("add `-x MASTER_ADDR=HOST` to mpirun");
    expect_job(
        [launch(network.host(0), &mpirun, &format!("{options} -x MASTER_ADDR=host0"), &[HELLO])],
        &[0, 1, 0],
        "tcp",
    );
}

#[test]
#[ignore = "needs root and MPICH"]
fn eight_jobs_of_mpich_need_no_setting() {
    eight_jobs(&installed("mpich", "mpiexec"), "");
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpich_across_hosts_needs_the_master_and_says_so() {
    let (network, mpiexec) = (Network::new(2), installed("mpich", "mpiexec"));
    let options = format!("-launcher ssh -launcher-exec {} -hosts host0,host1 -n 3", remote_shell(&network, 2));
    launch(network.host(0), &mpiexec, &options, &[HELLO]).fails_with("add `-genv MASTER_ADDR HOST` to mpiexec");
    expect_job(
        [launch(network.host(0), &mpiexec, &format!("{options} -genv MASTER_ADDR host0"), &[HELLO])],
        &[0, 1, 0],
        "tcp",
    );
}
