//! Every decoder of start-up, on cut and garbled bytes.

use std::io::{self, Cursor};

use proptest::prelude::*;
use proptest::sample::Index;

use super::golden::{entries, samples, topology};
use super::strangers::{DIRECT, Side, transcript};
use super::*;
use crate::messages::*;
use crate::proof::Role;

/// Bytes to overwrite, each with a small value, a huge one or any, and where to cut.
type Damage = (Vec<(Index, u8)>, Option<Index>);

fn damage() -> impl Strategy<Value = Damage> {
    (
        prop::collection::vec((any::<Index>(), prop_oneof![0..10u8, Just(0xFF), any::<u8>()]), 0..4),
        any::<Option<Index>>(),
    )
}

fn damaged(bytes: &[u8], (changes, cut): &Damage) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    changes.iter().for_each(|(place, value)| *place.get_mut(&mut bytes) = *value);
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    bytes
}

/// Gives recorded bytes to a blocking client, and drops what it writes.
struct Playback(Cursor<Vec<u8>>);

impl Read for Playback {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Playback {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    /// Whatever damaged bytes decode to is a message like any other. A list sized by a garbled count would end the
    /// process.
    #[test]
    fn every_message_survives_the_trip_or_is_refused(damage in damage()) {
        for (bytes, recode) in samples() {
            prop_assert_eq!(recode(&bytes), Some(bytes.clone()));
            let bytes = damaged(&bytes, &damage);
            prop_assert!(recode(&bytes).is_none_or(|again| recode(&again) == Some(again)));
        }
    }

    #[test]
    fn a_topology_from_any_reports_is_well_formed(reports in prop::collection::vec((0..8usize, prop::option::of(0..8usize)), 1..6)) {
        let found: Vec<_> = reports.iter().map(|&(host, shares_with)| Neighbours { host, shares_with, obstacle: None }).collect();
        let entries: Vec<_> = entries().into_iter().cycle().take(found.len()).collect();
        prop_assert!(crate::hosts::topology(&entries, &found, vec![false; found.len()]).fits(found.len()));
    }

    #[test]
    fn frames_on_a_line(damage in damage()) {
        let whole = message_socket::frame(&topology()).to_vec();
        let bytes = damaged(&whole, &damage);
        let (mut writer, mut reader) = message_socket::MessageSocket::pair().unwrap();
        writer.send_frame(bytes[..].into());
        writer.socket().shutdown(std::net::Shutdown::Write).unwrap();
        match reader.receive::<Topology>() {
            Ok(read) => prop_assert_eq!(read, wire::split_length(&bytes).and_then(|(len, rest)| wire::decode(&rest[..len]))),
            Err(_) => prop_assert_ne!(bytes, whole),
        }
    }

    #[test]
    fn no_damaged_exchange_proves_a_secret(damage in damage()) {
        let [dialler, acceptor] = transcript(DIRECT);
        for (side, whole) in [(Side::new(Role::Acceptor, 1, 3), dialler), (Side::new(Role::Dialler, 1, 2), acceptor)] {
            let bytes = damaged(&whole, &damage);
            prop_assert_eq!(side.hear(&bytes, DIRECT).0 == Ok(true), bytes == whole);
        }
    }

    #[test]
    fn replies_of_torchruns_store(damage in damage()) {
        let number = u64::to_ne_bytes;
        let whole = [&number(0)[..], &number(5), &[0], &number(10), &5u64.to_le_bytes(), &80u16.to_le_bytes()].concat();
        let bytes = damaged(&whole, &damage);
        let port = crate::store::Store::open(Playback(Cursor::new(bytes.clone())), "run")
            .and_then(|mut store| store.draw_ticket().and_then(|ticket| store.master_port(ticket)));
        match port {
            Ok(Some(port)) => prop_assert_eq!(&port.to_le_bytes()[..], &bytes[whole.len() - 2..]),
            _ => prop_assert_ne!(bytes, whole),
        }
    }
}
