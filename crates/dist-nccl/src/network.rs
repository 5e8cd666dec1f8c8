//! NCCL makes connections of its own. This passes the job's settings on to them, and warns where it cannot.
//!
//! NCCL takes settings from the environment alone, which a process can change soundly only while it has one thread. So
//! that happens as the program is loaded, before `main`.

#![allow(unsafe_code)]

use std::net::IpAddr;
use std::sync::Once;

use dist_core::config::{Config, Transport, Variables, is_loopback, parse_address};
use dist_core::log::warn;
use dist_engine::Group;

const INTERFACE: &str = "NCCL_SOCKET_IFNAME";

#[used]
// SAFETY: the loader calls each pointer in this section as a C function, which may ignore its arguments.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = pass_on;

extern "C" fn pass_on() {
    // A library can also be loaded into a program that runs already.
    let is_alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    // In the shell of `srun --pty`, reading the settings prints a warning. A malformed one is reported at the start.
    let config = (is_alone && !is_set("SLURM_PTY_PORT")).then(Config::from_env).and_then(Result::ok);
    // A process that is no rank may be about to start some, on other hosts, and they would inherit these.
    let config = config.filter(|config| config.world_size > 1 || config.single_host || !config.join.is_empty());
    for (name, value) in config.iter().flat_map(variables_for).filter(|(name, _)| !is_set(name)) {
        // SAFETY: there is no other thread that could read the environment, and only this one could start one.
        unsafe { std::env::set_var(name, value) };
    }
}

fn is_set(name: &str) -> bool {
    !matches!(Variables::of_process().text(name), Ok(None))
}

/// NCCL's words for what `config` asks.
fn variables_for(config: &Config) -> Vec<(&'static str, String)> {
    let is_here = |address: &String| parse_address(address).is_some_and(|(host, _)| is_loopback(host));
    let is_on_loopback = match config.join.is_empty() {
        // torchrun's store listens on every address, so its nodes may each call it `localhost`.
        true => config.single_host || is_loopback(config.master_host()) && !config.torchrun_store,
        false => config.join.iter().all(is_here),
    };
    let interface = match &config.interface {
        Some(interface) if !config.single_host => interface.parse().map_or(Some(interface.clone()), interface_with),
        _ => is_on_loopback.then(|| "lo".to_owned()),
    };
    // Without the `=`, NCCL would take the name for a prefix.
    let interface = interface.map(|name| (INTERFACE, format!("={name}")));
    interface
        .into_iter()
        .chain((config.transport == Transport::Tcp).then(|| ("NCCL_SHM_DISABLE", "1".into())))
        .collect()
}

fn interface_with(address: IpAddr) -> Option<String> {
    if_addrs::get_if_addrs().ok()?.into_iter().find(|one| one.ip() == address).map(|one| one.name)
}

/// Whether the group's own traffic between hosts is encrypted, which NCCL's would not be.
pub(crate) fn encrypts_between_hosts(group: &Group) -> bool {
    group.hosts().iter().any(|&host| host > 0) && group.config().encrypt != Some(false)
}

/// Says once where NCCL's connections are less than the host's.
pub(crate) fn warn_of_gaps(group: &Group) {
    static WARNED: Once = Once::new();
    if group.rank() == 0 && group.size() > 1 {
        let encrypts = encrypts_between_hosts(group);
        WARNED.call_once(|| gaps(group.config(), encrypts, is_set).iter().for_each(|gap| warn(gap)));
    }
}

fn gaps(config: &Config, encrypts: bool, is_set: impl Fn(&str) -> bool) -> Vec<String> {
    let missing = variables_for(config).into_iter().filter(|(name, _)| !is_set(name));
    let missing = missing.map(|(name, value)| {
        format!("settings that the program makes do not reach NCCL's own connections: start it with {name}={value}")
    });
    let is_open = encrypts.then(|| {
        "NCCL's own connections between hosts are not encrypted, and do not prove the job's secret: set DIST_ENCRYPT=0 \
         if the network is trusted, and otherwise do not ask for NCCL"
            .to_owned()
    });
    missing.chain(is_open).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_two_hosts() -> Config {
        Config { world_size: 2, master_addr: "node0".into(), ..Config::default() }
    }

    #[test]
    fn nccl_listens_where_the_ranks_do() {
        let named = |interface: &str| Config { interface: Some(interface.into()), ..on_two_hosts() };
        let joining = |address: &str| Config { join: vec![address.into()], ..Config::default() };
        for (config, expected) in [
            (on_two_hosts(), None),
            (named("eth1"), Some("=eth1")),
            (named("127.0.0.1"), Some("=lo")),
            (Config { single_host: true, ..named("eth1") }, Some("=lo")),
            (Config { master_addr: "127.0.0.1".into(), ..on_two_hosts() }, Some("=lo")),
            (Config { master_addr: "localhost".into(), torchrun_store: true, ..on_two_hosts() }, None),
            (joining("localhost:1"), Some("=lo")),
            (joining("node0:1"), None),
        ] {
            let expected = Vec::from_iter(expected.map(|value| (INTERFACE, value.to_owned())));
            assert_eq!(variables_for(&config), expected, "{config:?}");
        }
    }

    #[test]
    fn what_does_not_reach_nccl_is_said() {
        let trusting = Config { encrypt: Some(false), interface: Some("eth1".into()), ..on_two_hosts() };
        assert!(gaps(&on_two_hosts(), true, |_| false).concat().contains("not encrypted"));
        assert!(gaps(&trusting, false, |_| false).concat().ends_with("start it with NCCL_SOCKET_IFNAME==eth1"));
        assert!(gaps(&trusting, false, |_| true).is_empty() && gaps(&on_two_hosts(), false, |_| false).is_empty());
    }
}
