//! The addresses of this host's network interfaces.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::config::invalid;
use crate::error::{Result, TransportError};

/// The addresses that `DIST_INTERFACE` stands for, IPv4 first.
pub(super) fn addresses_of(interface: &str) -> Result<Vec<IpAddr>> {
    let mut all = list().map_err(|error| TransportError::io("list the network interfaces", error))?;
    // A link-local address means nothing without an interface's number, which differs from host to host.
    all.retain(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(|(_, ip)| ip.is_ipv6());
    let named = all.iter().filter(|(name, ip)| name == interface || interface.parse() == Ok(*ip));
    let addresses: Vec<IpAddr> = named.map(|&(_, ip)| ip).collect();
    if addresses.is_empty() {
        let choices: Vec<String> = all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        let reason = format!("no interface {interface:?} is up with an address; this host has {}", choices.join(", "));
        return Err(invalid("DIST_INTERFACE", reason));
    }
    Ok(addresses)
}

/// Each address of each interface that is up.
fn list() -> io::Result<Vec<(String, IpAddr)>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: `first` is a valid place for the list's pointer.
    if unsafe { libc::getifaddrs(&raw mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    let mut next = first;
    // SAFETY: each pointer of the list is null or points to an entry that lives until `freeifaddrs`.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: `getifaddrs` gives null or a whole address of the family that it names.
        let ip = unsafe { ip_of(entry.ifa_addr) };
        if let Some(ip) = ip.filter(|_| entry.ifa_flags & libc::IFF_UP as libc::c_uint != 0) {
            // SAFETY: an entry's name is a C string that lives as long as the entry.
            let name = unsafe { CStr::from_ptr(entry.ifa_name) };
            found.push((name.to_string_lossy().into_owned(), ip));
        }
    }
    // SAFETY: the list came from `getifaddrs`, and nothing that was kept points into it.
    unsafe { libc::freeifaddrs(first) };
    Ok(found)
}

/// # Safety
///
/// `address` must be null, or point to a whole address of the family that it names.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise covers the family, and then the type that belongs to it.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let bits = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                Some(Ipv4Addr::from(bits.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                Some(Ipv6Addr::from(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr).into())
            }
            _ => None,
        }
    }
}
