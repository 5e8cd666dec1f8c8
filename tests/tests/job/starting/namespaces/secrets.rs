//! Who gets into a job that has no `DIST_SECRET`. Each host has a `/run` of its own, and so can have its own home.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use super::*;
use crate::process::{distrun, ranks_run};

const CURES: &str = "copy ~/.dist-secret from one host to the others, or give all the same DIST_SECRET";
const OWN_HOME: &str = "MASTER_ADDR=host0 HOME=/run";

#[test]
#[ignore = "needs root"]
fn hosts_that_share_a_home_folder_need_no_setting() {
    let (network, home) = (Network::new(3), concat!(env!("CARGO_TARGET_TMPDIR"), "/first-use"));
    network.host(0).run(&format!("rm -rf '{home}' && mkdir '{home}'"));
    let hosts = [0, 1, 2, 0, 1, 2];
    let output = expect_job(start(&network, &hosts, &format!("MASTER_ADDR=host0 HOME={home}")), &hosts, "tcp");
    assert!(!output.contains("dist:"), "{output}");
    assert_eq!(network.host(0).run(&format!("find '{home}' -type f -printf '%f %m'")), ".dist-secret 600");
}

#[test]
#[ignore = "needs root"]
fn a_host_with_another_key_is_refused_until_either_cure_is_applied() {
    let network = Network::new(4);
    let rank = |rank, more: &str| rank_on(network.host(rank), rank, 3, &format!("{OWN_HOME} {more}"));
    let mut master = rank(0, "");
    rank(1, "").fails_with(&format!("rank 1 and the master at host0:29500 do not have the same secret; {CURES}"));
    assert!(master.wait_for_line("refused a connection from 10.77.0.2").ends_with(CURES));
    rank(1, "HOME=/dev/null").fails_with("the key file \"/dev/null/.dist-secret\" cannot be used");

    let secret = network.host(0).run("cat /run/.dist-secret");
    network.host(1).run(&format!("printf '{secret}' > /run/.dist-secret && chmod 644 /run/.dist-secret"));
    rank(1, "").fails_with("is open to other users");
    network.host(1).run("chmod 600 /run/.dist-secret");
    let mut ranks = [master, rank(1, ""), rank(2, &format!("DIST_SECRET={secret}"))];
    ranks[0].wait_for(": hosts");
    let joiner = Process::start(network.host(3).command(HELLO), "DIST_JOIN=host0:29500 HOME=/run");
    joiner.fails_with(&format!("its key file is not the job's; {CURES}"));
    assert!(!expect_job(ranks, &[0, 1, 2], "tcp").contains(secret.trim()));
}

#[test]
#[ignore = "needs root"]
fn a_host_with_another_key_ends_the_start_up_on_all_hosts_within_seconds() {
    let network = Network::new(2);
    let waiting = [0, 1].map(|rank| rank_on(network.host(0), rank, 3, OWN_HOME));
    rank_on(network.host(1), 2, 3, OWN_HOME).fails_with(CURES);
    for rank in waiting {
        let error = rank.finish(false);
        let error = error.split_once("a process on 10.77.0.2 has another secret").expect(&error).1;
        assert!(error.contains(CURES), "{error}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_nodes_of_distrun_need_the_same_key_too() {
    ranks_run(|backend| Ok(backend.barrier()?));
    let network = Network::new(2);
    let node =
        |node: usize| distrun(&network.host(node).prefix(), &format!("-n 2 --nnodes 2 --node-rank {node}"), OWN_HOME);
    let first = node(0);
    node(1).fails_with(&format!("cannot join node 0: it has another secret; {CURES}"));
    let secret = network.host(0).run("cat /run/.dist-secret");
    network.host(1).run(&format!("printf '{secret}' > /run/.dist-secret"));
    for node in [node(1), first] {
        node.finish(true);
    }
}

/// Tries each of the `sockets`, which are TCP addresses or abstract names, and checks that it tells nothing.
fn probe(sockets: &str) {
    let mut answer = Vec::new();
    for socket in sockets.split(',') {
        answer.clear();
        if let Some(name) = socket.strip_prefix('@') {
            let address = SocketAddr::from_abstract_name(name).unwrap();
            UnixStream::connect_addr(&address).unwrap().read_to_end(&mut answer).unwrap();
            assert_eq!(answer, b"");
        } else {
            let mut stream = TcpStream::connect(socket).unwrap();
            stream.write_all(&[&b"dist-r3\n"[..], &[7; 80]].concat()).unwrap();
            stream.read_to_end(&mut answer).unwrap();
            // The protocol's name, 32 random bytes, and zeros in place of a proof.
            assert_eq!((&answer[..8], &answer[40..]), (&b"dist-r3\n"[..], &[0; 32][..]));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_and_another_host_are_refused_and_learn_nothing() {
    if let Ok(sockets) = std::env::var("SOCKETS") {
        return probe(&sockets);
    }
    let network = Network::new(3);
    let (here, outside) = (network.host(0), network.host(2));
    let [program, arguments @ ..] = this_test();
    let probes = |mut command: Command, listing: &str| {
        command.args(&arguments);
        let sockets = here.run(&format!("{listing} | paste -sd,"));
        Process::start(command, &format!("SOCKETS={sockets}")).finish(true);
    };
    let tcp = "ss -Hltn | awk '{ print $4 }' | grep -vF '[::]' | sed s/0.0.0.0/10.77.0.1/";
    for (master, hosts) in [("localhost", [0, 0]), ("host0", [0, 1])] {
        let variables = format!("MASTER_ADDR={master} DIST_RUN_ID=confidential");
        let refuses = |command: &dyn Fn() -> Command| {
            for role in ["RANK=1 WORLD_SIZE=2".to_owned(), format!("DIST_JOIN={master}:29500")] {
                let output = Process::start(command(), &format!("MASTER_ADDR={master} HOME=/run {role}")).finish(false);
                assert!(output.to_lowercase().contains("secret") && !output.contains("confidential"), "{output}");
            }
        };
        let first = rank_on(here, 0, 2, &variables);
        refuses(&|| as_other_user(here, HELLO));
        let mut ranks = [first, rank_on(network.host(hosts[1]), 1, 2, &variables)];
        ranks.iter_mut().for_each(|rank| rank.wait_for(": hosts"));
        refuses(&|| as_other_user(here, HELLO));
        probes(as_other_user(here, &program), &format!("({tcp}; ss -Hlx | grep -oE '@dist-[0-9a-f]{{32}}')"));
        if master == "host0" {
            refuses(&|| outside.command(HELLO));
            probes(outside.command(&program), tcp);
        }
        expect_job(ranks, &hosts, if master == "host0" { "tcp" } else { "shm" });
    }
}

#[test]
#[ignore = "needs root"]
fn the_containers_of_a_pod_share_neither_process_ids_nor_a_home_and_still_meet() {
    let network = Network::new(1);
    for (variables, home) in [
        ("MASTER_ADDR=localhost", "rw"),
        ("MASTER_ADDR=host0", "rw"),
        ("MASTER_ADDR=host0", "ro"),
        ("LOCAL_WORLD_SIZE=3 DIST_RUN_ID=portless", "ro"),
    ] {
        let script = format!("mount -t tmpfs -o {home} none /run && exec \"$0\"");
        let container = |rank| {
            let words = ["--pid", "--kill-child", "--mount-proc", "sh", "-c", &script, HELLO];
            let variables = format!("RANK={rank} WORLD_SIZE=3 HOME=/run {variables}");
            Process::start(with_args(network.host(0).command("unshare"), words), &variables)
        };
        assert!(!expect_job([0, 1, 2].map(container), &[0; 3], "shm").contains("dist:"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_user_namespace_that_shows_all_users_as_one_vouches_for_none() {
    let network = Network::new(1);
    let host = network.host(0);
    let master = with_args(host.command("unshare"), ["--user", HELLO]);
    let _master = Process::start(master, "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost");
    let mut stranger = as_other_user(host, "/usr/bin/unshare");
    host.run(&format!("install '{HELLO}' /run/hello"));
    stranger.args(["--user", "/run/hello"]);
    Process::start(stranger, "RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost").fails_with("do not have the same secret");
}
