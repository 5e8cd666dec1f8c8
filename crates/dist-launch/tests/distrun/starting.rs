//! What ranks are given.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::harness::{DISTRUN, bare, distrun, folder, run, start};

#[test]
fn ranks_get_torchruns_variables() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE $MASTER_ADDR \
                  ${TORCHELASTIC_USE_AGENT_STORE-unset}";
    let outer = [("RANK", "9"), ("MASTER_ADDR", "outer"), ("TORCHELASTIC_USE_AGENT_STORE", "True")];
    let job = start(distrun("-n 2", script).envs(outer)).finish().expect(0, &[]);
    assert_eq!(job.lines(), ["[rank 0] 0 2 0 2 0 1 127.0.0.1 unset", "[rank 1] 1 2 1 2 0 1 127.0.0.1 unset"]);
    assert_eq!(job.stderr, "");
}

#[test]
fn each_job_has_one_fresh_secret_and_run_id() {
    for variable in ["DIST_SECRET", "DIST_RUN_ID"] {
        let [first, second] = [(); 2].map(|()| run("-n 3", &format!("echo ${variable}")));
        assert_eq!((first.distinct().len(), second.distinct().len()), (1, 1));
        assert!(first.distinct().iter().all(|value| value.len() >= 32));
        assert_ne!(first.distinct(), second.distinct());
    }
    assert_eq!(start(distrun("", "echo $DIST_SECRET").env("DIST_SECRET", "mine")).finish().lines(), ["[rank 0] mine"]);
    let mut command = distrun("--max-restarts 1", "echo $DIST_RUN_ID; [ $DIST_RESTART_COUNT = 1 ]");
    assert_eq!(start(command.env("DIST_RUN_ID", "mine")).finish().lines(), ["[rank 0] mine", "[rank 0] mine-1"]);
}

#[test]
fn the_secret_is_in_no_argument_list_log_or_summary() {
    let folder = folder("secret");
    let script = "echo $DIST_SECRET >secret; cat /proc/$$/cmdline /proc/$PPID/cmdline; exit 1";
    let job = start(distrun("--log-dir .", script).current_dir(&folder)).finish().expect(1, &["--log-dir"]);
    let [secret, log] = ["secret", "rank-0.log"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap());
    assert!([job.stdout, job.stderr, log].iter().all(|text| !text.contains(secret.trim())));
}

#[test]
fn ranks_share_the_threads_unless_the_user_has_chosen() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let script = "echo $RAYON_NUM_THREADS $OMP_NUM_THREADS";
    assert_eq!(run("-n 1", script).distinct(), [&*format!("{cores} {cores}")].into());
    let job = start(distrun("-n 3", script).env("OMP_NUM_THREADS", "77")).finish();
    assert_eq!(job.distinct(), [&*format!("{} 77", (cores / 3).max(1))].into());
}

#[test]
fn the_threads_that_an_outer_launcher_would_give_distrun_are_not_taken_for_the_users_choice() {
    let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1).to_string();
    let mut command = distrun("-n 2", "echo $RAYON_NUM_THREADS");
    command.envs([("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1"), ("OMP_NUM_THREADS", "77")]);
    assert_eq!(start(&mut command).finish().distinct(), [&*share].into());
}

#[test]
fn the_flags_of_torchrun_and_mpirun_are_taken() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let ranks = |flags| {
        let mut command = distrun(flags, "echo $0");
        let job = start(command.arg("-np").env("CUDA_VISIBLE_DEVICES", "")).finish().expect(0, &[]);
        assert_eq!(job.distinct(), ["-np"].into());
        job.lines().len()
    };
    assert_eq!(
        ["-np 3", "--standalone --no-python --nproc_per_node=2", "--nproc-per-node auto"].map(ranks),
        [3, 2, cores]
    );
    start(distrun("-n gpu", "").env("CUDA_VISIBLE_DEVICES", "")).finish().expect(2, &["no NVIDIA GPU"]);
}

#[test]
fn ranks_are_bound_to_cores_only_on_request() {
    let script = "grep Cpus_allowed_list /proc/self/status";
    assert_eq!(run("-n 2", script).distinct().len(), 1);
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    assert_eq!(run("-n 2 --bind-cores", script).distinct().len(), cores.min(2));
}

#[test]
fn the_port_is_kept_for_rank_0() {
    let job = start(&mut distrun("", "echo port $MASTER_PORT; sleep 60"));
    let address = SocketAddr::from(([127, 0, 0, 1], job.wait_for(1, "port ")[0].parse().unwrap()));
    let plain = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    assert_eq!(plain.bind(&address.into()).unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
    // The standard library sets SO_REUSEADDR, as rank 0 does.
    TcpListener::bind(address).unwrap();
    job.signal(Signal::TERM);
    job.finish();
}

#[test]
fn a_taken_port_is_an_error_before_any_rank_starts() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let job = run(&format!("--master-port {port}"), "echo started").expect(1, &[&format!("port {port}"), "in use"]);
    assert_eq!(job.stdout, "");
}

#[test]
fn a_malformed_setting_is_named_once_before_any_rank_starts() {
    let job = start(distrun("-n 4", "echo started").env("DIST_TIMEOUT", "soon")).finish();
    let job = job.expect(2, &["DIST_TIMEOUT", "soon"]);
    assert_eq!((&*job.stdout, job.stderr.lines().count()), ("", 1));
}

#[test]
fn a_program_that_cannot_start_is_named_once() {
    let job = start(&mut bare("-n 4 --max-restarts 2 ./absent")).finish().expect(127, &["cannot start ./absent"]);
    assert_eq!(job.stderr.lines().count(), 1);
    start(&mut bare("/dev/null")).finish().expect(126, &["cannot start /dev/null"]);
}

#[test]
fn only_rank_0_reads_standard_input() {
    let input = folder("input").join("text");
    std::fs::write(&input, "hello\n").unwrap();
    let mut command = distrun("-n 3", "[ $RANK = 0 ] && sleep 0.2; cat");
    assert_eq!(start(command.stdin(std::fs::File::open(input).unwrap())).finish().lines(), ["[rank 0] hello"]);
}

#[test]
fn check_says_what_carries_the_bytes() {
    for (transport, over, count) in [("auto", "shared memory", 4), ("tcp", "TCP", 3)] {
        let job = start(bare("--check").env("DIST_TRANSPORT", transport)).finish().expect(0, &[]);
        let lines = Vec::from_iter(job.stdout.lines());
        assert_eq!((lines[0], lines.len()), ("All 2 ranks reach each other.", count));
        assert!(lines[2].contains(over) && lines[2].ends_with("GB/s"), "{}", job.stdout);
    }
    let job = start(bare("--check").env("DIST_SINGLE_COPY", "0")).finish().expect(0, &[]);
    assert!(job.stdout.ends_with("buffers are copied twice, because DIST_SINGLE_COPY is 0.\n"), "{}", job.stdout);
}

#[test]
fn it_works_as_a_cargo_runner() {
    let folder = folder("runner");
    let manifest =
        "[package]\nname = 'hello'\nedition = '2024'\n[[bin]]\nname = 'hello'\npath = 'main.rs'\n[workspace]";
    let source = r#"fn main() { println!("{:?}", std::env::args().skip(1).collect::<Vec<_>>()) }"#;
    std::fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(folder.join("main.rs"), source).unwrap();
    let runner = format!("target.'cfg(all())'.runner = ['{DISTRUN}', '-n', '2']");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(folder).args(["run", "--offline", "--target-dir", "target", "--config", &runner]);
    let job = start(cargo.args(["--", "-n", "--help"])).finish().expect(0, &[]);
    assert_eq!(job.lines(), [r#"[rank 0] ["-n", "--help"]"#, r#"[rank 1] ["-n", "--help"]"#]);
}
