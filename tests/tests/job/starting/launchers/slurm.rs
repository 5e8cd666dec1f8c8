//! A Slurm cluster of two nodes, from Debian's packages. All its files are in the hosts' own `/run`.

use std::io::Write;

use super::*;

const CONFIGURATION: &str = "\
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
NodeName=host[0-1] CPUs=32
PartitionName=all Nodes=ALL Default=YES State=UP";

struct Cluster {
    daemons: Vec<Process>,
    network: Network,
}

impl Cluster {
    fn new() -> Self {
        let mut cluster = Self { daemons: Vec::new(), network: Network::new(2) };
        for index in 0..2 {
            cluster.network.host(index).run(&format!(
                "mkdir /run/slurm /run/slurmd && echo '{CONFIGURATION}' > /run/slurm.conf
                 umask 077 && printf %032d 0 > /run/munge.key"
            ));
            let files =
                "--socket /run/munge.socket --key-file /run/munge.key --pid-file /run/munge.pid --seed-file /run/seed";
            let mut munge = cluster.start(index, &format!("munged --foreground --force {files}"));
            munge.wait_for("work thread");
            cluster.daemons.push(munge);
        }
        let mut controller = cluster.start(0, "slurmctld -D");
        controller.wait_for("Running as primary controller");
        cluster.daemons.extend([controller, cluster.start(0, "slurmd -D"), cluster.start(1, "slurmd -D")]);
        cluster
    }

    /// Runs a command line in which `$0` is the rank's program.
    fn start(&self, host: usize, line: &str) -> Process {
        let command = with_args(self.network.host(host).command("sh"), ["-c", &format!("exec {line}"), HELLO]);
        Process::start(command, "SLURM_CONF=/run/slurm.conf")
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_needs_no_setting_on_one_host_or_two() {
    let cluster = Cluster::new();
    let one_host = cluster.start(0, "srun --nodelist host1 --nodes 1 --ntasks 3 \"$0\"");
    assert!(!expect_job([one_host], &[0; 3], "shm").contains("dist:"));

    let jobs = [(); 4].map(|()| cluster.start(1, "srun --nodes 2 --ntasks-per-node 2 \"$0\""));
    jobs.into_iter().for_each(|job| drop(expect_job([job], &[0, 0, 1, 1], "tcp")));
    let cyclic = cluster.start(0, "srun --nodes 2 --ntasks-per-node 2 --distribution cyclic --mpi pmi2 \"$0\"");
    expect_job([cyclic], &[0, 1, 0, 1], "tcp");

    let reversed = "srun --distribution arbitrary --nodelist host1,host0,host1 --ntasks 3 \"$0\"";
    cluster.start(0, reversed).fails_with("rank 0 is not on the step's first node");
    expect_job([cluster.start(0, &format!("env MASTER_ADDR=host1 {reversed}"))], &[0, 1, 0], "tcp");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_heterogeneous_step_and_a_shell_need_no_setting() {
    let cluster = Cluster::new();
    expect_job([cluster.start(0, "srun -w host1 -n 1 \"$0\" : -w host0 -n 2 \"$0\"")], &[0, 1, 1], "tcp");

    let on_terminal = |program| cluster.start(0, &format!("script -qec \"srun -N 1 -n 2 --pty {program}\" /dev/null"));
    assert!(on_terminal("$0").finish(true).contains("rank 0 of 2"));
    let shell = on_terminal("bash --norc");
    writeln!(shell.child.stdin.as_ref().unwrap(), "{HELLO}; exit").unwrap();
    assert!(shell.finish(true).contains("rank 0 of 1"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_batch_script_runs_two_nodes_of_eight_with_threads_and_a_secret() {
    let cluster = Cluster::new();
    let batch = |arguments: &str| {
        cluster.start(0, &format!("sbatch --wait --output /run/job.log {arguments}")).finish(true);
        Process::start(with_args(cluster.network.host(0).command("cat"), ["/run/job.log"]), "")
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/two-nodes.sbatch");
    let log = batch(&format!(
        "'{script}' sh -c 'echo threads=$RAYON_NUM_THREADS secret=${{#DIST_SECRET}}; exec \"$0\"' \"$0\""
    ));
    let output = expect_job([log], &[[0; 8], [1; 8]].concat(), "tcp");
    assert!(output.matches("threads=4 secret=64").count() == 16 && !output.contains("dist:"), "{output}");

    // Without srun nothing starts the other tasks, so the program must not wait for them.
    let alone = batch("--nodelist host0 --ntasks 4 --wrap \"$0\"").finish(true);
    assert!(alone.contains("rank 0 of 1"), "{alone}");
}
