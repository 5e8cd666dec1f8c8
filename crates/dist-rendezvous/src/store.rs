//! Finding the master through torchrun's key-value store, which holds `MASTER_PORT` itself.
//!
//! Keys outlive a restart, and agents do not agree on a restart count, so a port in the store may be that of a rank 0
//! long dead. Each member therefore draws a ticket from a counter, and the master keeps writing its port together with
//! the highest ticket that it has seen. An entry that covers a member's ticket was written after the member started.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use socket2::Socket;

// The requests of c10d's TCPStore. Its integers are in the host's order, and a string is a `u64` length and its bytes.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const VALIDATION_MAGIC: u32 = 0x3C85_F7CE;

/// The master's entry: the highest ticket that it covers, and the port.
const ENTRY_BYTES: usize = size_of::<u64>() + size_of::<u16>();

/// A blocking client.
pub(crate) struct Store<S = TcpStream> {
    stream: S,
    /// The two keys, encoded. Several runs may share a store.
    tickets: Vec<u8>,
    master: Vec<u8>,
    /// The highest ticket that this client has covered.
    covered: u64,
}

impl Store {
    /// Each request may take `timeout`.
    pub(crate) fn over(socket: Socket, run_id: &str, timeout: Duration) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        Self::open(socket.into(), run_id)
    }
}

impl<S: Read + Write> Store<S> {
    pub(crate) fn open(stream: S, run_id: &str) -> io::Result<Self> {
        let key = |name| string(format!("/dist-rs/{run_id}/{name}").as_bytes());
        let mut store = Self { stream, tickets: key("tickets"), master: key("master"), covered: 0 };
        // Before PyTorch 2.5 there is no PING, so a counter that stays at 0 shows that this is a store.
        store.stream.write_all(&[&[VALIDATE][..], &VALIDATION_MAGIC.to_ne_bytes()].concat())?;
        if store.add(key("zero"), 0)? == 0 { Ok(store) } else { Err(foreign()) }
    }

    pub(crate) fn draw_ticket(&mut self) -> io::Result<u64> {
        self.add(self.tickets.clone(), 1)
    }

    /// The port of a master that has seen `ticket`.
    pub(crate) fn master_port(&mut self, ticket: u64) -> io::Result<Option<u16>> {
        // One kind of server hangs up when asked for a missing key.
        self.stream.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &self.master].concat())?;
        if self.read()? != [0] {
            return Ok(None);
        }
        self.stream.write_all(&[&[GET][..], &self.master].concat())?;
        if u64::from_ne_bytes(self.read()?) != ENTRY_BYTES as u64 {
            return Err(foreign());
        }
        let (covered, port) = (u64::from_le_bytes(self.read()?), u16::from_le_bytes(self.read()?));
        Ok((covered >= ticket).then_some(port))
    }

    /// Gives the master's port to every member that has drawn a ticket so far.
    pub(crate) fn publish(&mut self, port: u16) -> io::Result<()> {
        let drawn = self.add(self.tickets.clone(), 0)?;
        if std::mem::replace(&mut self.covered, drawn) == drawn {
            return Ok(());
        }
        let entry = [&drawn.to_le_bytes()[..], &port.to_le_bytes()].concat();
        self.stream.write_all(&[&[SET][..], &self.master, &string(&entry)].concat())
    }

    fn add(&mut self, key: Vec<u8>, count: u64) -> io::Result<u64> {
        self.stream.write_all(&[&[ADD][..], &key, &count.to_ne_bytes()].concat())?;
        Ok(u64::from_ne_bytes(self.read()?))
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => io::Error::new(ErrorKind::TimedOut, "it does not answer"),
            ErrorKind::UnexpectedEof => io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"),
            _ => error,
        })?;
        Ok(bytes)
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn foreign() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it does not speak the protocol of torchrun's store")
}
