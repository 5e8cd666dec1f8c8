//! From the master's name to sockets, and from the ranks' connections to the addresses on which they listen.
//!
//! No rank ever looks up its own host name, which may give 127.0.1.1, or picks among its interfaces, where a container
//! bridge may have the same address on every host. It listens where its connection to the master came from.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use dist_core::process::clock;
use socket2::{SockAddr, Socket, Type};

use crate::poll::PollSet;

pub(crate) const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// How long one of a name's addresses is tried alone before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);

/// The addresses of a host, IPv4 first. The resolver may hang, so it runs on a thread that can be left behind.
pub(crate) fn resolve(host: &str, port: u16, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if host == "localhost" {
        return Ok(LOOPBACK.map(|ip| SocketAddr::new(ip, port)).to_vec());
    }
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip.to_canonical(), port)]);
    }
    let (sender, receiver) = mpsc::channel();
    let name = host.to_owned();
    dist_core::process::spawn_service("dist-resolve", move || sender.send((name, port).to_socket_addrs()))?;
    let answer = loop {
        match receiver.recv_timeout(deadline - clock::now()) {
            Ok(answer) => break answer,
            Err(RecvTimeoutError::Timeout) if clock::now() < deadline => {}
            Err(_) => return Err(io::Error::new(ErrorKind::TimedOut, "the name server did not answer")),
        }
    };
    let mut addresses: Vec<_> =
        answer.map_err(|error| io::Error::other(format!("its name does not resolve: {error}")))?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// Starts a connection without waiting for it. A Unix listener whose queue is full gives `WouldBlock`.
pub(crate) fn start_connecting(address: &SockAddr) -> io::Result<Socket> {
    dist_core::process::fill_standard_descriptors();
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    if !address.is_unix() {
        // Otherwise the port that the kernel lends this socket could not become a master's port for a minute.
        socket.set_reuse_address(true)?;
    }
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Connects to whichever address answers first. The socket is non-blocking.
pub(crate) fn connect_any(addresses: &[SocketAddr], deadline: Instant) -> io::Result<Socket> {
    let mut untried = addresses.iter();
    let mut pending: Vec<Socket> = Vec::new();
    let mut first_error = None;
    loop {
        match untried.next().map(|&address| start_connecting(&address.into())) {
            Some(Ok(socket)) => pending.push(socket),
            Some(Err(error)) => {
                first_error.get_or_insert(error);
                continue;
            }
            None if pending.is_empty() || clock::now() >= deadline => {
                return Err(first_error.unwrap_or_else(|| io::Error::new(ErrorKind::TimedOut, "it does not answer")));
            }
            None => {}
        }
        let mut poll_set = PollSet::default();
        pending.iter().for_each(|socket| poll_set.writable(socket));
        poll_set.until(if untried.len() > 0 { deadline.min(clock::now() + HEAD_START) } else { deadline });
        let ready = poll_set.wait();
        for socket in pending.extract_if(.., |socket| ready.has(socket)) {
            match check_connected(&socket) {
                Ok(()) => return Ok(socket),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
    }
}

fn check_connected(socket: &Socket) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // Dialling a closed port of this host often enough ends in a socket that is lent that port, and reaches itself.
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(())
}

/// Tries once to connect to any address of `host`. The stream is blocking.
///
/// # Errors
///
/// If the name does not resolve, or nothing accepts within `timeout`.
pub fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let deadline = clock::now() + timeout;
    let socket = connect_any(&resolve(host, port, deadline)?, deadline)?;
    socket.set_nonblocking(false)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket.into())
}

/// Listens where ranks that dial `host` will arrive. The listeners are non-blocking, and have one port.
///
/// For `localhost` that is loopback, and for an address of this host, that address. Any other name may resolve
/// differently on other hosts, so for it they listen on every address, IPv4 and IPv6.
///
/// # Errors
///
/// `AddrInUse` if the port is taken.
pub fn listen(host: &str, port: u16) -> io::Result<Vec<TcpListener>> {
    const EVERYWHERE: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
    match host.parse::<IpAddr>() {
        _ if host == "localhost" => listen_on_each(&LOOPBACK, port),
        // An address that is not this host's may still be forwarded here.
        Ok(ip) if !ip.is_unspecified() => match listen_on_each(&[ip.to_canonical()], port) {
            Err(error) if error.kind() != ErrorKind::AddrInUse && !ip.is_loopback() => {
                listen_on_each(&EVERYWHERE, port)
            }
            outcome => outcome,
        },
        _ => listen_on_each(&EVERYWHERE, port),
    }
}

/// Skips an address whose family this host does not have.
fn listen_on_each(ips: &[IpAddr], mut port: u16) -> io::Result<Vec<TcpListener>> {
    let mut listeners: Vec<TcpListener> = Vec::new();
    let mut first_error = None;
    for &ip in ips {
        match listen_on(&SocketAddr::new(ip, port).into()).map(TcpListener::from) {
            Ok(listener) => {
                port = listener.local_addr()?.port();
                listeners.push(listener);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    first_error.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
}

/// A non-blocking listener, TCP or Unix.
pub(crate) fn listen_on(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if !address.is_unix() {
        socket.set_reuse_address(true)?;
    }
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(address)?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    dist_core::process::close_in_children(&socket);
    Ok(socket)
}

/// This end of a TCP socket.
pub(crate) fn local_end(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

/// The interface's number, if this is a link-local IPv6 address, and otherwise 0.
pub(crate) fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

/// Joins an address and a port. A link-local address is taken to be on the interface `scope`.
pub(crate) fn scoped(ip: IpAddr, port: u16, scope: u32) -> SockAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => std::net::SocketAddrV6::new(ip, port, 0, scope).into(),
        _ => SocketAddr::new(ip, port).into(),
    }
}

/// Where a rank with this connection to the master could listen: where the connection comes from, and where one of the
/// other family would. Nothing if that is loopback.
pub(crate) fn candidates(connection: &Socket, master: &[SocketAddr]) -> Vec<IpAddr> {
    let Some(used) = local_end(connection).map(|end| end.ip()).filter(|ip| !ip.is_loopback()) else {
        return Vec::new();
    };
    // Connecting a UDP socket looks up the route and sends nothing.
    let source = |to: &SocketAddr| {
        let socket = UdpSocket::bind(if to.is_ipv6() { "[::]:0" } else { "0.0.0.0:0" }).ok()?;
        socket.connect(to).ok()?;
        Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
    };
    let other = master.iter().filter(|to| to.is_ipv6() != used.is_ipv6()).find_map(source);
    [used].into_iter().chain(other).collect()
}

/// Picks each rank's address from its candidates, in one family if all have it. A rank without candidates is on the
/// master's host, and gets an address at which others `reached` the master, or else `loopback`.
pub(crate) fn assign(candidates: &[&[IpAddr]], reached: &[IpAddr], loopback: IpAddr) -> Vec<IpAddr> {
    let or_masters = |own| if <[_]>::is_empty(own) { reached } else { own };
    let in_family = |own, v6| or_masters(own).iter().copied().find(|ip: &IpAddr| ip.is_ipv6() == v6);
    let common = [false, true].into_iter().find(|&v6| candidates.iter().all(|own| in_family(own, v6).is_some()));
    let pick = |own| common.and_then(|v6| in_family(own, v6)).or(or_masters(own).first().copied());
    candidates.iter().map(|own| pick(own).unwrap_or(loopback)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(candidates: &[&str], reached: &str) -> String {
        let parse = |list: &str| list.split_whitespace().map(|ip| ip.parse().unwrap()).collect::<Vec<IpAddr>>();
        let candidates: Vec<_> = candidates.iter().map(|list| parse(list)).collect();
        let assigned = assign(&candidates.iter().map(Vec::as_slice).collect::<Vec<_>>(), &parse(reached), LOOPBACK[0]);
        assigned.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranks_of_the_masters_host_leave_loopback_only_for_other_hosts() {
        assert_eq!(check(&["", ""], ""), "127.0.0.1 127.0.0.1");
        assert_eq!(check(&["", "", "10.0.0.2"], "10.0.0.1"), "10.0.0.1 10.0.0.1 10.0.0.2");
    }

    #[test]
    fn one_host_without_ipv4_moves_the_job_to_ipv6() {
        assert_eq!(check(&["", "10.0.0.2 fd00::2", "fd00::3"], "10.0.0.1 fd00::1"), "fd00::1 fd00::2 fd00::3");
    }
}
