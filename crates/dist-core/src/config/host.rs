//! Hosts and `host:port` as people type them.

use std::net::IpAddr;

use super::{MAX_NAME, invalid};
use crate::error::Result;

/// Other names that resolvers and the usual `/etc/hosts` give to loopback.
const LOOPBACK_NAMES: [&str; 6] =
    ["localhost", "localhost.localdomain", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"];

/// A host without the brackets of an IPv6 address, and `localhost` for every name of loopback.
pub(crate) fn canonical(host: &str) -> &str {
    let name = host.trim_end_matches('.').to_ascii_lowercase();
    if LOOPBACK_NAMES.contains(&&*name) || name.ends_with(".localhost") {
        return "localhost";
    }
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// Whether `host` means, on every host, that host itself.
pub fn is_loopback(host: &str) -> bool {
    let host = canonical(host);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

pub(super) fn is_valid(host: &str) -> bool {
    let is_address = host.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
    // A resolver would take `127.1` or `010.0.0.1` for an address, though not for the one that it looks like.
    let is_numbers = host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    host.len() <= MAX_NAME && (is_address || is_name && !is_numbers)
}

/// The parts of `host`, `host:port` or `[ipv6]:port`, unless `address` is none of these.
pub fn parse_address(address: &str) -> Option<(&str, Option<u16>)> {
    if is_valid(canonical(address)) {
        return Some((canonical(address), None));
    }
    let (host, port) = address.rsplit_once(':')?;
    let port = port.parse().ok().filter(|&port| port != 0)?;
    is_valid(canonical(host)).then_some((canonical(host), Some(port)))
}

/// The parts of `host:port` or `[ipv6]:port`, which is the value of the setting `name`.
pub fn split_address<'a>(name: &str, address: &'a str) -> Result<(&'a str, u16)> {
    let parts = parse_address(address).and_then(|(host, port)| Some((host, port?)));
    parts.ok_or_else(|| invalid(name, format!("expected host:port, not {address:?}")))
}

/// A host and a port as people write them.
pub fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
