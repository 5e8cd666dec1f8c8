//! The addresses of this host's network interfaces.

use std::net::IpAddr;

use dist_core::config::invalid;
use dist_core::error::{Result, TransportError};

/// The addresses that `DIST_INTERFACE` stands for, IPv4 first.
pub(crate) fn addresses_of(interface: &str) -> Result<Vec<IpAddr>> {
    let all = if_addrs::get_if_addrs().map_err(|error| TransportError::io("list the network interfaces", error))?;
    let mut all = Vec::from_iter(all.iter().filter(|one| one.is_oper_up()).map(|one| (one.name.as_str(), one.ip())));
    // A link-local address means nothing without an interface's number, which differs from host to host.
    all.retain(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(|(_, ip)| ip.is_ipv6());
    let named = all.iter().filter(|(name, ip)| *name == interface || interface.parse() == Ok(*ip));
    let addresses: Vec<IpAddr> = named.map(|&(_, ip)| ip).collect();
    if addresses.is_empty() {
        let choices: Vec<String> = all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        let reason = format!("no interface {interface:?} is up with an address; this host has {}", choices.join(", "));
        return Err(invalid("DIST_INTERFACE", reason));
    }
    Ok(addresses)
}
