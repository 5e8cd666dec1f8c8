//! Ranks that are started by hand, on loopback.

use std::net::{SocketAddr, TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};

use super::*;

/// Keeps a port for one job: a master can listen there, but the kernel gives it to nothing else.
struct Job {
    socket: Socket,
    size: usize,
}

impl Job {
    fn new(size: usize) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Self { socket, size }
    }

    fn address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap().as_socket().unwrap()
    }

    fn variables(&self) -> String {
        format!("WORLD_SIZE={} MASTER_ADDR=localhost MASTER_PORT={}", self.size, self.address().port())
    }

    fn rank(&self, rank: usize, variables: &str) -> Process {
        self.rank_after(":", rank, variables)
    }

    /// Starts a rank from a shell that first runs `setup`.
    fn rank_after(&self, setup: &str, rank: usize, variables: &str) -> Process {
        let command = with_args(Command::new("sh"), ["-c", &format!("{setup} && exec \"$0\""), HELLO]);
        Process::start(command, &format!("{} RANK={rank} {variables}", self.variables()))
    }
}

#[test]
fn an_indexed_job_starts_with_rank_0_last() {
    let job = Job::new(3);
    let pod = |index| Process::start(Command::new(HELLO), &format!("{} JOB_COMPLETION_INDEX={index}", job.variables()));
    let early = [pod(2), pod(1)];
    std::thread::sleep(Duration::from_millis(300));
    let output = expect_job(early.into_iter().chain([pod(0)]), &[0; 3], "shm");
    assert!(!output.contains("dist:"), "a sound job warns:\n{output}");
}

#[test]
fn eight_jobs_without_a_port_do_not_meet() {
    let rank = |job: usize, rank: usize| {
        let (size, launcher) = (2 + job % 2, std::process::id());
        let variables = format!(
            "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} OMPI_COMM_WORLD_LOCAL_SIZE={size} \
             PMIX_NAMESPACE=prterun-{launcher}-{job}@1"
        );
        (rank < size).then(|| Process::start(Command::new(HELLO), &variables))
    };
    let mut ranks: Vec<Vec<_>> = [2, 1, 0].map(|number| (0..8).map(|job| rank(job, number)).collect()).into();
    for job in 0..8 {
        expect_job(ranks.iter_mut().filter_map(|ranks| ranks[job].take()), &vec![0; 2 + job % 2], "shm");
    }
}

#[test]
fn a_mistake_is_named_by_every_rank() {
    let mistakes = [
        ("RANK=1", "duplicate rank: both process "),
        ("WORLD_SIZE=4", "rank 2 has a world size of 4, but rank 0 has 3"),
        ("DIST_TRANSPORT=tcp", "DIST_TRANSPORT is tcp on rank 2, but auto on rank 0"),
    ];
    for (mistake, message) in mistakes {
        let job = Job::new(3);
        [job.rank(1, ""), job.rank(2, mistake), job.rank(0, "")].into_iter().for_each(|rank| rank.fails_with(message));
    }
    Job::new(2).rank(1, "MASTER_PORT=http").fails_with("MASTER_PORT: expected a port from 1 to 65535, not \"http\"");
}

#[test]
fn ranks_that_never_came_are_named() {
    let job = Job::new(4);
    for rank in [job.rank(2, ""), job.rank(0, "DIST_TIMEOUT=3")] {
        rank.fails_with("start-up timed out after 3.0s, waiting for rank 1 and rank 3");
    }
}

#[test]
fn a_taken_port_is_named() {
    let job = Job::new(2);
    let _other_program = TcpListener::bind(job.address()).unwrap();
    job.rank(0, "")
        .fails_with(&format!("cannot listen on localhost:{}: the address is already in use", job.address().port()));
}

#[test]
fn a_stale_rank_and_a_wrong_secret_are_refused_and_no_secret_is_printed() {
    let job = Job::new(2);
    let current = "DIST_RUN_ID=second DIST_SECRET=open-sesame";
    let master = job.rank(0, current);
    let stale = job.rank(1, "DIST_RUN_ID=first DIST_SECRET=open-sesame").finish(false);
    assert!(stale.contains("rank 1 is stale"), "{stale}");
    let intruder = job.rank(1, "DIST_RUN_ID=second DIST_SECRET=open-barley").finish(false);
    assert!(intruder.contains("do not have the same secret"), "{intruder}");
    let output = expect_job([master, job.rank(1, current)], &[0; 2], "shm") + &stale + &intruder;
    assert!(!output.contains("open-"), "{output}");
}

#[test]
fn a_job_on_one_host_needs_no_home_folder_and_writes_to_none() {
    let (job, home) = (Job::new(3), format!("{}/home-of-one-host", env!("CARGO_TARGET_TMPDIR")));
    std::fs::create_dir_all(&home).unwrap();
    let ranks =
        [job.rank_after(&format!("HOME='{home}'"), 0, ""), job.rank(1, "HOME=/dev/null"), job.rank(2, "HOME=x")];
    assert!(!expect_job(ranks, &[0; 3], "shm").contains("dist:"));
    std::fs::remove_dir(home).unwrap();
}

#[test]
fn whoever_holds_the_masters_port_cannot_pass_a_proof_on_to_another_job() {
    let (fooled, target, secret) = (Job::new(2), Job::new(2), "DIST_SECRET=of-both-jobs");
    let (relay, address) = (TcpListener::bind(fooled.address()).unwrap(), target.address());
    let master = target.rank(0, secret);
    std::thread::spawn(move || {
        for (near, far) in relay.incoming().filter_map(|near| near.ok().zip(TcpStream::connect(address).ok())) {
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    fooled.rank(1, secret).fails_with("is not this job's master: it passes the connection on to another address");
    expect_job([master, target.rank(1, secret)], &[0; 2], "shm");
}

#[test]
fn after_ten_seconds_a_start_up_says_whom_it_waits_for() {
    let (job, without_master, without_store) = (Job::new(4), Job::new(2), Job::new(2));
    let (mut early, mut alone) = ([job.rank(0, ""), job.rank(2, "")], without_master.rank(1, ""));
    let under_torchrun = without_store.rank(1, "LOCAL_WORLD_SIZE=1 TORCHELASTIC_USE_AGENT_STORE=True");
    under_torchrun.fails_with("MASTER_ADDR: torchrun's store is not at localhost:");
    for rank in &mut early {
        let late = rank.wait_for_line("start-up has waited 1");
        assert_eq!(&late[1..], " s for rank 1 and rank 3");
    }
    assert!(alone.wait_for_line("s for rank 0 at localhost:").contains("if rank 0 is on another host, MASTER_ADDR"));
    expect_job(early.into_iter().chain([job.rank(1, ""), job.rank(3, "")]), &[0; 4], "shm");
}

#[test]
fn a_program_that_is_typed_into_the_shell_of_srun_runs_alone() {
    let task = |task: usize, script: &str| {
        let script = format!("export SLURM_TASK_PID=$$; {script} \"$0\"; exit $?");
        let step = format!("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID={}", std::process::id());
        let variables = format!("{step} SLURM_STEP_ID=0 SLURM_PTY_PORT=1 SLURM_PROCID={task}");
        Process::start(with_args(Command::new("bash"), ["-c", &script, HELLO]), &variables)
    };
    // Job control is what sets an interactive shell apart.
    assert!(expect_job([task(0, "set -m;")], &[0], "").contains("this program runs alone"));
    expect_job([task(0, ""), task(1, "")], &[0; 2], "shm");
}

#[test]
fn a_rank_that_cannot_have_shared_memory_uses_tcp_unless_that_is_ruled_out() {
    let start = |variables| {
        let job = Job::new(3);
        ([job.rank(0, variables), job.rank_after("ulimit -f 8", 1, variables), job.rank(2, variables)], job)
    };
    let (ranks, _job) = start("");
    assert!(expect_job(ranks, &[0; 3], "tcp").contains("rank 1 uses TCP within its host"));
    let (ranks, _job) = start("DIST_TRANSPORT=shm");
    ranks
        .into_iter()
        .for_each(|rank| rank.fails_with("rank 1 cannot use shared memory with all ranks: making it failed"));
}

#[test]
fn the_limit_on_open_files_is_raised_or_reported_at_the_start() {
    let job = Job::new(12);
    expect_job((0..12).map(|rank| job.rank_after("ulimit -Sn 16", rank, "")), &[0; 12], "shm");
    job.rank_after("ulimit -n 16", 3, "").fails_with("open files, but its limit is 16");
}

#[test]
fn a_rank_with_too_few_files_tells_the_others() {
    for short in [0, 1] {
        let job = Job::new(2);
        let ranks = [job.rank(1 - short, ""), job.rank_after("ulimit -n 24", short, "")];
        ranks.into_iter().for_each(|rank| rank.fails_with(&format!("rank {short} needs up to")));
    }
}

#[test]
fn a_job_with_too_many_heartbeats_is_refused_before_it_meets() {
    let rank = Job::new(20_001).rank(7, "");
    rank.fails_with("DIST_HEARTBEAT_TIMEOUT: with 20001 ranks it must be at least 32 seconds");
}

#[test]
fn ranks_are_oversubscribed_only_if_they_share_a_core() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let cores: Vec<&str> = list.trim().split([',', '-']).collect();
    let oversubscribed = |cores: [&str; 2]| {
        let job = Job::new(2);
        let ranks = [0, 1].map(|rank| job.rank_after(&format!("taskset -pc {} $$", cores[rank]), rank, ""));
        expect_job(ranks, &[0; 2], "shm").contains("oversubscribed true")
    };
    assert!(oversubscribed([cores[0]; 2]));
    if std::thread::available_parallelism().unwrap().get() > 1 {
        assert!(!oversubscribed([cores[0], cores[1]]));
    }
}
