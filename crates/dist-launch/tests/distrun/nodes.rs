//! Several launchers, one job.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::process::Signal;
use socket2::Socket;

use crate::harness::{Running, all_ended, bare, distrun, eventually, folder, free_port, start};

const SLEEP: &str = "echo pids $$; sleep 60";

struct Cluster {
    nodes: u32,
    port: (Socket, u16),
}

impl Cluster {
    fn of(nodes: u32) -> Self {
        Self { nodes, port: free_port() }
    }

    fn flags(&self, node: u32, more: &str) -> String {
        format!("--nnodes {} --node-rank {node} --master-port {} {more}", self.nodes, self.port.1)
    }

    fn command(&self, node: u32, flags: &str, script: &str) -> Command {
        let mut command = distrun(&self.flags(node, flags), script);
        command.env("DIST_SECRET", "shared");
        command
    }

    fn node(&self, node: u32, flags: &str, script: &str) -> Running {
        start(&mut self.command(node, flags, script))
    }

    fn all(&self, flags: &str, script: &str) -> Vec<Running> {
        (0..self.nodes).map(|node| self.node(node, flags, script)).collect()
    }
}

#[test]
fn nodes_of_different_sizes_number_their_ranks_in_order_whoever_starts_first() {
    let cluster = Cluster::of(3);
    let script = "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $WORLD_SIZE $DIST_SECRET";
    let (last, middle) = (cluster.node(2, "-n 2", script), cluster.node(1, "-n 1", script));
    last.wait_for(1, "waiting for node 0 at 127.0.0.1");
    let first = cluster.node(0, "-n 2", script).finish().expect(0, &[]);
    assert_eq!(first.lines(), ["[rank 0] 0/2 0/3 5 shared", "[rank 1] 1/2 0/3 5 shared"]);
    assert_eq!(middle.finish().expect(0, &[]).lines(), ["[rank 2] 0/1 1/3 5 shared"]);
    assert_eq!(last.finish().expect(0, &[]).lines(), ["[rank 3] 0/2 2/3 5 shared", "[rank 4] 1/2 2/3 5 shared"]);
}

#[test]
fn the_master_can_be_given_with_its_port_or_in_variables() {
    let (_kept, port) = free_port();
    let address = format!("LOCALHOST:{port}");
    let ways = [
        (format!("--master-addr {address}"), vec![("MASTER_PORT", "1".to_owned())]),
        (String::new(), vec![("MASTER_ADDR", "localhost\r".to_owned()), ("MASTER_PORT", port.to_string())]),
        (String::new(), vec![("MASTER_ADDR", address)]),
    ];
    for (flags, variables) in ways {
        let node = |node| distrun(&format!("--nnodes 2 --node-rank {node} {flags}"), "echo $MASTER_ADDR $MASTER_PORT");
        for node in [0, 1].map(|number| start(node(number).envs(variables.clone()))) {
            assert_eq!(node.finish().expect(0, &[]).distinct(), [&*format!("localhost {port}")].into());
        }
    }
    for flags in ["--master-addr tcp://localhost", "--master-addr localhost:1 --master-port 2"] {
        start(&mut distrun(&format!("--nnodes 2 {flags}"), "")).finish().expect(2, &["--master-addr"]);
    }
}

#[test]
fn rank_0_can_have_the_port_on_which_the_launchers_met() {
    let cluster = Cluster::of(2);
    let nodes = cluster.all("", SLEEP);
    nodes[0].pids(1);
    TcpListener::bind(("127.0.0.1", cluster.port.1)).unwrap();
}

#[test]
fn every_node_names_the_real_cause_and_exits_with_its_status() {
    let script = "case $RANK in 2) blame 5; exit 1;; 5) sleep 2; echo out of luck; exit 9;; esac; sleep 60";
    for node in Cluster::of(3).all("-n 2", script) {
        node.finish().expect(9, &["because of rank 5", "on node 2", "last output of rank 5:\n    out of luck"]);
    }
}

#[test]
fn all_nodes_restart_together_even_one_that_had_finished() {
    let script = "echo $DIST_RESTART_COUNT $DIST_RUN_ID; [ $RANK$DIST_RESTART_COUNT != 10 ]";
    let nodes = Cluster::of(3).all("--max-restarts 1", script);
    let jobs: Vec<_> = nodes.into_iter().map(|node| node.finish().expect(0, &["restart 1 of 1"])).collect();
    assert!(jobs.iter().all(|job| job.lines().len() == 2 && job.distinct() == jobs[0].distinct()));
}

#[test]
fn a_signal_to_one_node_stops_all() {
    let nodes = Cluster::of(3).all("--max-restarts 1", SLEEP);
    let pids: Vec<_> = nodes.iter().flat_map(|node| node.pids(1)).collect();
    nodes[2].signal(Signal::INT);
    for node in nodes {
        node.finish().expect(130, &["stopped by SIGINT on node 2"]);
    }
    assert!(all_ended(&pids));
}

#[test]
fn a_killed_or_frozen_launcher_ends_the_other_nodes() {
    for (lost, signal, reason) in
        [(0, Signal::KILL, "closed"), (2, Signal::KILL, "closed"), (1, Signal::STOP, "silent")]
    {
        let cluster = Cluster::of(3);
        let node = |node| start(cluster.command(node, "", SLEEP).env("DIST_HEARTBEAT_TIMEOUT", "3"));
        let mut nodes: Vec<_> = (0..3).map(node).collect();
        nodes.iter().for_each(|node| drop(node.pids(1)));
        let victim = nodes.remove(lost);
        victim.signal(signal);
        for node in nodes {
            node.finish().expect(1, &[&format!("the launcher of node {lost} was lost"), reason]);
        }
    }
}

#[test]
fn with_a_minimum_the_other_nodes_outlive_any_launcher() {
    let cases = [(0, Signal::KILL), (2, Signal::KILL), (0, Signal::STOP), (0, Signal::TERM), (1, Signal::TERM)];
    let jobs = cases.map(|(lost, signal)| {
        let (cluster, folder) = (Cluster::of(3), folder(&format!("outlive-{lost}-{}", signal.as_raw())));
        let node = |node| {
            let mut command = cluster.command(node, "--min-ranks 2", "echo pids $$; await end");
            start(command.current_dir(&folder).env("DIST_HEARTBEAT_TIMEOUT", "3"))
        };
        let mut nodes: Vec<_> = (0..3).map(node).collect();
        nodes.iter().for_each(|node| drop(node.pids(1)));
        let victim = nodes.remove(lost);
        victim.signal(signal);
        (lost, victim, nodes, folder)
    });
    for (lost, _victim, nodes, folder) in jobs {
        nodes[0].wait_for(1, &format!("the launcher of node {lost} was lost"));
        std::fs::write(folder.join("end"), "").unwrap();
        nodes.into_iter().for_each(|node| drop(node.finish().expect(0, &[])));
    }
}

#[test]
fn exits_and_addresses_reach_every_node_and_a_node_without_ranks_gets_a_replacement() {
    let script = r#"[ "$DIST_JOIN" ] && RANK=3; report member $RANK
                    case $RANK in
                    1) await told; sleep 1.5; exit 1;;
                    2) report votes 1; report contacts a:1; touch told;;
                    3) echo ${DIST_JOIN%%,*}; touch end; exit;;
                    esac
                    read line </dev/fd/$DIST_EXITS_FD; echo $line; await end"#;
    let (cluster, folder) = (Cluster::of(3), folder("relay"));
    let nodes = [0, 1, 2].map(|node| start(cluster.command(node, "--elastic", script).current_dir(&folder)));
    for (node, line) in nodes.into_iter().zip(["[rank 0] exited 1 0", "[rank 3] a:1", "[rank 2] exited 1 0"]) {
        assert_eq!(node.finish().expect(0, &["rank 1 exited with status 1"]).lines(), [line]);
    }
}

#[test]
fn the_minimum_counts_the_ranks_of_all_nodes() {
    for node in Cluster::of(2).all("-n 2 --min-ranks 3", "[ $LOCAL_RANK = 1 ] && exit 6; sleep 60") {
        node.finish().expect(6, &["too few ranks were left: 2"]);
    }
}

#[test]
fn a_program_missing_on_one_node_is_named_on_the_others() {
    let cluster = Cluster::of(2);
    let (first, second) = (cluster.node(0, "", SLEEP), cluster.node(1, "./absent", ""));
    second.finish().expect(127, &[]);
    first.finish().expect(1, &["node 1 gave up: cannot start ./absent"]);
}

#[test]
fn ctrl_c_works_while_waiting_for_a_node() {
    for (node, awaited) in [(0, "waiting for node 1-2"), (1, "waiting for node 0")] {
        let cluster = Cluster::of(3);
        let node = cluster.node(node, "", "");
        assert!(node.wait_for(1, awaited)[0].ends_with("give nodes on several hosts --master-addr"));
        node.signal(Signal::INT);
        node.finish().expect(130, &["stopped by SIGINT"]);
    }
}

#[test]
fn nodes_that_never_came_are_named_on_those_that_did() {
    let cluster = Cluster::of(4);
    let (second, first) = (cluster.node(2, "", ""), start(cluster.command(0, "", "").env("DIST_TIMEOUT", "3")));
    for node in [first, second] {
        node.finish().expect(1, &["(DIST_TIMEOUT) in vain for node 1, 3"]);
    }
}

#[test]
fn time_spent_suspended_does_not_count_against_a_node() {
    let cluster = Cluster::of(2);
    let first = start(cluster.command(1, "-n 1", "true").env("DIST_TIMEOUT", "6"));
    first.wait_for(1, "waiting for node 0");
    first.signal(Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(6));
    first.signal(Signal::CONT);
    cluster.node(0, "-n 1", "true").finish().expect(0, &[]);
    first.finish().expect(0, &[]);
}

#[test]
fn launchers_that_disagree_all_say_so() {
    let mut cluster = Cluster::of(3);
    for node in [0, 1, 1].map(|node| cluster.node(node, "", "")) {
        node.finish().expect(1, &["two launchers have --node-rank 1"]);
    }
    let first = cluster.node(0, "", "");
    cluster.nodes = 2;
    for node in [cluster.node(1, "", ""), first] {
        node.finish().expect(1, &["node 1 has --nnodes 2, but node 0 has --nnodes 3"]);
    }
}

#[test]
fn check_shows_every_node_a_link_within_each_node_and_between_any_two() {
    let cluster = Cluster::of(3);
    let nodes =
        [(0, 2), (1, 1), (2, 3)].map(|(node, n)| start(&mut bare(&cluster.flags(node, &format!("--check -n {n}")))));
    for node in nodes {
        let table = node.finish().expect(0, &[]).stdout;
        assert!(table.starts_with("All 6 ranks reach each other."), "{table}");
        let links =
            table.lines().skip(2).map(|row| String::from_iter(row.split("node ").skip(1).map(|rest| &rest[..1])));
        assert_eq!(Vec::from_iter(links), ["00", "01", "02", "12", "22", ""]);
    }
}

#[test]
fn strangers_and_wrong_secrets_do_not_keep_the_job_from_starting() {
    let cluster = Cluster::of(2);
    let first = cluster.node(0, "", "");
    let connect = || TcpStream::connect(("127.0.0.1", cluster.port.1));
    assert!(eventually(|| connect().is_ok()));
    let (_silent, mut health_check) = (connect().unwrap(), connect().unwrap());
    health_check.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    start(cluster.command(1, "", "").env("DIST_SECRET", "wrong")).finish().expect(1, &["DIST_SECRET"]);
    start(cluster.command(1, "", "").env_remove("DIST_SECRET")).finish().expect(1, &["DIST_SECRET"]);
    cluster.node(1, "", "").finish().expect(0, &[]);
    first.finish().expect(0, &[]);
}
