//! Ranks on several hosts, with the networks that clusters and containers really have.

mod secrets;

use dist_tests::{Host, Network};

use super::*;

const SECRET: &str = "DIST_SECRET=swordfish";

fn rank_on(host: &Host, rank: usize, size: usize, variables: &str) -> Process {
    Process::start(with_args(host.command(HELLO), ["hold"]), &format!("RANK={rank} WORLD_SIZE={size} {variables}"))
}

/// A command that runs a copy of `program`, which may lie where only root can reach it.
fn as_other_user(host: &Host, program: &str) -> Command {
    let copy = host.run(&format!("copy=$(mktemp -p /run) && install '{program}' $copy && printf $copy"));
    with_args(host.command("setpriv"), ["--reuid=65534", "--regid=65534", "--clear-groups", &copy])
}

/// Starts a rank on each of `hosts`, rank 0 last.
fn start(network: &Network, hosts: &[usize], variables: &str) -> Vec<Process> {
    let ranks = hosts.iter().enumerate().rev();
    ranks.map(|(rank, &host)| rank_on(network.host(host), rank, hosts.len(), variables)).collect()
}

/// Starts a job, and gives the addresses on which each host listens while it runs, and its output.
fn listeners(network: &Network, hosts: &[usize], variables: &str) -> (Vec<String>, String) {
    let mut ranks = start(network, hosts, variables);
    ranks.iter_mut().for_each(|rank| rank.wait_for(": hosts"));
    let list = "ss -Hltn | awk '{ sub(/:[0-9]+$/, \"\", $4); print $4 }' | LC_ALL=C sort -u | xargs";
    let count = hosts.iter().max().unwrap() + 1;
    let addresses = (0..count).map(|host| network.host(host).run(list).trim().to_owned()).collect();
    (addresses, expect_job(ranks, hosts, if count == 1 { "shm" } else { "tcp" }))
}

#[test]
#[ignore = "needs root"]
fn a_host_name_that_resolves_to_loopback_and_a_bridge_on_every_host_do_no_harm() {
    let network = Network::new(3);
    for index in 0..3 {
        let master = if index == 0 { "" } else { "10.77.0.1 host0" };
        network.host(index).set_names(&format!("127.0.1.1 host{index}\n{master}"));
        network.host(index).run(
            "ip link add docker0 index 3000 type bridge && ip addr add 172.17.0.1/16 dev docker0 && ip link set docker0 up",
        );
    }
    let (addresses, _) = listeners(&network, &[0, 1, 0, 2, 1], &format!("MASTER_ADDR=host0 {SECRET}"));
    assert_eq!(addresses, ["0.0.0.0 10.77.0.1 [::]", "10.77.0.2", "10.77.0.3"]);
}

#[test]
#[ignore = "needs root"]
fn ipv6_alone_works_by_address_by_name_and_link_local() {
    let network = Network::new(3);
    for index in 0..3 {
        network.host(index).set_names("fd77::1 host0");
        network.host(index).run(&format!(
            "ip -4 addr flush dev eth0 && ip addr flush dev eth0 scope link && ip addr add fe80::{}/64 dev eth0 nodad",
            index + 1
        ));
    }
    for master in ["fd77::1", "[fd77::1]", "host0", "fe80::1%eth0"] {
        expect_job(start(&network, &[0, 0, 1, 2], &format!("MASTER_ADDR={master}")), &[0, 0, 1, 2], "tcp");
    }
    assert_eq!(listeners(&network, &[0, 0], "MASTER_ADDR=::1").0, ["[::1]"]);
}

#[test]
#[ignore = "needs root"]
fn dual_stack_hosts_use_the_family_that_all_of_them_have() {
    for (lacking, expected) in [("-4", "[fd77::2]"), ("-6", "10.77.0.2")] {
        let network = Network::new(3);
        (0..3).for_each(|index| network.host(index).set_names("10.77.0.1 host0\nfd77::1 host0"));
        network.host(2).run(&format!("ip {lacking} addr flush dev eth0"));
        assert_eq!(listeners(&network, &[0, 1, 2], "MASTER_ADDR=host0").0[1], expected);
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_that_resolves_late_or_also_to_a_dead_address_is_found() {
    let network = Network::new(2);
    let ranks = start(&network, &[0, 1], "MASTER_ADDR=job-0.service");
    std::thread::sleep(Duration::from_secs(3));
    network.host(1).run("ip neigh add 10.77.0.99 lladdr 02:00:00:00:00:99 dev eth0");
    network.host(1).set_names("10.77.0.99 job-0.service\nfd77::1 job-0.service");
    expect_job(ranks, &[0, 1], "tcp");

    rank_on(network.host(1), 1, 2, "MASTER_ADDR=typo DIST_TIMEOUT=1")
        .fails_with("typo:29500 (its name does not resolve");
}

#[test]
#[ignore = "needs root"]
fn a_job_on_one_host_listens_on_loopback_only() {
    let network = Network::new(1);
    network.host(0).set_names("127.0.1.1 host0");
    let masters = [
        ("MASTER_ADDR=localhost", "127.0.0.1 [::1]"),
        ("MASTER_ADDR=LOCALHOST.", "127.0.0.1 [::1]"),
        ("MASTER_ADDR=10.77.0.1 LOCAL_WORLD_SIZE=2 DIST_INTERFACE=eth0", "127.0.0.1 [::1]"),
        ("LOCAL_WORLD_SIZE=2 DIST_RUN_ID=portless", "127.0.0.1"),
        ("MASTER_ADDR=host0 DIST_SECRET=swordfish", "127.0.0.1 127.0.1.1"),
    ];
    for (variables, expected) in masters {
        let (addresses, output) = listeners(&network, &[0, 0], variables);
        assert!(addresses == [expected] && !output.contains("dist:"), "{variables}: {addresses:?}\n{output}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_interface_can_be_chosen() {
    let network = Network::new(2);
    for index in 0..2 {
        network.host(index).run(&format!("ip addr add 10.88.0.{}/24 dev eth0 label eth0:fast", index + 1));
    }
    let (addresses, _) = listeners(&network, &[0, 1], "MASTER_ADDR=10.77.0.1 DIST_INTERFACE=eth0:fast");
    assert_eq!(addresses, ["10.77.0.1 10.88.0.1", "10.88.0.2"]);
}

#[test]
#[ignore = "needs root"]
fn two_ranks_that_cannot_reach_each_other_are_named_by_all() {
    let network = Network::new(3);
    network.host(2).run("ip neigh add 10.77.0.2 lladdr 02:00:00:00:00:99 dev eth0");
    for rank in start(&network, &[0, 1, 2], "MASTER_ADDR=host0 DIST_HEARTBEAT_TIMEOUT=2") {
        rank.fails_with("no connection to rank 1: rank 2 cannot reach it at 10.77.0.2:");
    }
}

#[test]
#[ignore = "needs root"]
fn rank_0_on_two_hosts_is_a_duplicate() {
    let network = Network::new(2);
    for rank in [0, 1].map(|host| rank_on(network.host(host), 0, 2, "MASTER_ADDR=host0")) {
        rank.fails_with("on host1 are rank 0");
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_of_one_host_share_memory_in_a_job_that_spans_hosts() {
    let (network, hosts) = (Network::new(3), [0, 1, 0, 2, 1]);
    let mut ranks = start(&network, &hosts, "MASTER_ADDR=host0");
    let shares = ranks.iter_mut().rev().map(|rank| {
        rank.wait_for(": hosts");
        std::fs::read_to_string(format!("/proc/{}/maps", rank.child.id())).unwrap().contains("/memfd:dist")
    });
    assert_eq!(shares.collect::<Vec<_>>(), [true, true, true, false, true]);
    expect_job(ranks, &hosts, "tcp");
}

#[test]
#[ignore = "needs root"]
fn demanding_shared_memory_across_hosts_is_an_error() {
    let network = Network::new(2);
    for rank in start(&network, &[0, 0, 1], "MASTER_ADDR=host0 DIST_TRANSPORT=shm") {
        rank.fails_with("rank 2 cannot use shared memory with all ranks: it is on another host");
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_of_different_users_share_no_memory() {
    let network = Network::new(1);
    let host = network.host(0);
    let variables = format!("MASTER_ADDR=localhost {SECRET}");
    let other = Process::start(as_other_user(host, HELLO), &format!("RANK=1 WORLD_SIZE=2 {variables}"));
    let output = expect_job([rank_on(host, 0, 2, &variables), other], &[0, 0], "tcp");
    assert!(output.contains("it runs as user 0, not 65534"), "{output}");
}

#[test]
#[ignore = "needs root"]
fn a_tiny_or_read_only_dev_shm_changes_nothing() {
    let network = Network::new(1);
    for options in ["size=4k", "ro"] {
        network.host(0).run(&format!("mount -t tmpfs -o {options} none /dev/shm"));
        expect_job(start(&network, &[0; 3], "MASTER_ADDR=localhost"), &[0; 3], "shm");
    }
}

#[test]
#[ignore = "needs root"]
fn a_job_that_is_killed_at_any_moment_leaves_no_file() {
    let network = Network::new(1);
    let host = network.host(0);
    host.run(&format!("cp '{HELLO}' /run/hello && for at in /dev/shm /tmp /var/tmp; do mount -t tmpfs none $at; done"));
    // The tests' own folder may just have been covered, so the ranks are started by hand.
    let on_host = |words: &[&str]| {
        let prefix = host.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..prefix.len() - 1]).arg("/tmp").args(words);
        command
    };
    for moment in (0..40).map(|step| Some(Duration::from_micros(500 * step))).chain([None]) {
        let variables = |rank| format!("RANK={rank} WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 DIST_RUN_ID=killed");
        let mut ranks = [0, 1, 2].map(|rank| Process::start(on_host(&["/run/hello", "hold"]), &variables(rank)));
        match moment {
            Some(moment) => std::thread::sleep(moment),
            None => ranks.iter_mut().for_each(|rank| rank.wait_for("over shm")),
        }
    }
    let files =
        Process::start(on_host(&["find", "/dev/shm", "/tmp", "/var/tmp", "/run", "!", "-type", "d"]), "").finish(true);
    let mut files: Vec<_> = files.lines().collect();
    files.sort_unstable();
    assert_eq!(files, ["/run/hello", "/run/hosts", "/run/resolv.conf"]);
}

#[test]
#[ignore = "needs root"]
fn links_share_ports_and_a_host_with_too_few_is_named_by_all() {
    let network = Network::new(2);
    let job = |last_port: usize| {
        network.host(1).run(&format!("echo 40001 {last_port} > /proc/sys/net/ipv4/ip_local_port_range"));
        start(&network, &[[0; 12], [1; 12]].concat(), &format!("MASTER_ADDR=host0 DIST_TRANSPORT=tcp {SECRET}"))
    };
    let ranks = job(40_059);
    ranks
        .into_iter()
        .for_each(|rank| rank.fails_with("need up to 60 ports, but net.ipv4.ip_local_port_range allows 59"));
    // Host 1 dials 210 control links alone.
    expect_job(job(40_060), &[[0; 12], [1; 12]].concat(), "tcp");
}
