//! The connection between two launchers: a JSON message a line, and empty lines as heartbeats.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use dist_rendezvous::handshake::Stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result};
use crate::event::{self, Event};
use crate::messages::Message;

/// Far above the longest message, which holds one rank's last lines and its report.
const MAX_MESSAGE: u64 = 1 << 20;
const HEARTBEAT: Duration = Duration::from_millis(250);

pub(super) struct Link {
    pub(super) node: u32,
    stream: Arc<Mutex<Stream>>,
}

impl Link {
    /// Turns what `node` sends, and its loss after `max_wait` of silence, into events.
    pub(super) fn open(stream: Stream, node: u32, max_wait: Duration, events: SyncSender<Event>) -> Result<Self> {
        let reader = set_timeouts(stream.socket(), max_wait).map(|()| stream.clone()).doing("set up a connection")?;
        event::spawn(move || {
            let mut reader = BufReader::new(reader);
            let error = loop {
                match read(&mut reader) {
                    Ok(message) => drop(events.send(Event::Message { node, message })),
                    Err(error) => break error,
                }
            };
            // A launcher that was only frozen must find that it is on its own.
            let _ = reader.get_ref().socket().shutdown(Shutdown::Both);
            let _ = events.send(Event::NodeLost { node, reason: explain(&error, max_wait) });
        })?;
        let writer = Arc::new(Mutex::new(stream));
        let weak_writer = Arc::downgrade(&writer);
        event::spawn(move || {
            while weak_writer.upgrade().is_some_and(|writer| writer.lock().write_all(b"\n").is_ok()) {
                std::thread::sleep(HEARTBEAT.min(max_wait / 4));
            }
        })?;
        Ok(Self { node, stream: writer })
    }

    /// The addresses of this end and of the other, where they mean the same on every host.
    pub(super) fn ends(&self) -> [Option<IpAddr>; 2] {
        let stream = self.stream.lock();
        let is_local = |ip: &IpAddr| ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let ends = [stream.socket().local_addr(), stream.socket().peer_addr()];
        ends.map(|end| end.ok().map(|end| end.ip().to_canonical()).filter(|ip| !is_local(ip)))
    }

    pub(super) fn send(&self, message: &Message) {
        let mut stream = self.stream.lock();
        if write(&mut *stream, message).is_err() {
            // The reading thread then reports the loss.
            let _ = stream.socket().shutdown(Shutdown::Both);
        }
    }
}

pub(super) fn set_timeouts(stream: &TcpStream, max_wait: Duration) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(max_wait))?;
    stream.set_write_timeout(Some(max_wait))
}

pub(super) fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub(super) fn read<T: DeserializeOwned>(reader: &mut impl BufRead) -> io::Result<T> {
    loop {
        let mut line = Vec::new();
        match reader.take(MAX_MESSAGE).read_until(b'\n', &mut line)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ if line == b"\n" => {}
            _ => return Ok(serde_json::from_slice(&line)?),
        }
    }
}

pub(super) fn explain(error: &io::Error, max_wait: Duration) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => "its connection closed".to_owned(),
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => format!("it was silent for {max_wait:?}"),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::job_result::{StopCause, job_result};
    use crate::rank_exit::{Blame, Exit, RankExit};

    fn sample() -> Vec<u8> {
        let blame = Some(Blame { culprit: 1, message: "lost".to_owned(), is_suspicion: false });
        let last_lines = vec!["a line".to_owned()];
        let ending = RankExit { rank: 3, exit: Some(Exit::Signal(11)), blame, last_lines, ..RankExit::default() };
        let mut bytes = b"\n\n".to_vec();
        write(&mut bytes, &Message::Ended(ending)).unwrap();
        bytes
    }

    #[test]
    fn heartbeats_are_skipped_and_a_cut_message_is_an_error() {
        let bytes = sample();
        assert!(matches!(read(&mut &bytes[..]), Ok(Message::Ended(RankExit { rank: 3, .. }))));
        for cut in 0..bytes.len() - 1 {
            assert!(read::<Message>(&mut &bytes[..cut]).is_err(), "cut at {cut}");
        }
    }

    #[test]
    fn a_line_without_end_is_refused() {
        assert!(read::<Message>(&mut BufReader::new(io::repeat(b' '))).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_garbled_message_is_refused_or_harmless(at in 0..sample().len(), byte: u8) {
            let mut bytes = sample();
            bytes[at] = byte;
            if let Ok(Message::Ended(ending)) = read(&mut &bytes[..]) {
                let cause = StopCause::Failed { rank: Some(ending.rank), culprit: None, reason: None };
                prop_assert_ne!(job_result(Some(&cause), &[(ending.rank, ending)].into()).status, 0);
            }
        }
    }
}
