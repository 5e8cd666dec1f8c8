//! Every decoder of start-up, on cut and garbled bytes.

use std::fmt::Debug;
use std::io::{self, Cursor};

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::net::messages::*;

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

fn encoded(message: &impl Wire) -> Vec<u8> {
    line::frame(message)[4..].to_vec()
}

/// A message survives the trip, and whatever damaged bytes decode to has exactly those bytes as its encoding. A list
/// sized by a garbled count would end the process.
fn check<M: Wire + PartialEq + Debug>(messages: &[M], damage: &Damage) {
    for message in messages {
        let bytes = encoded(message);
        assert_eq!(M::decode(&bytes).as_ref(), Some(message));
        let bytes = damaged(&bytes, damage);
        assert!(M::decode(&bytes).is_none_or(|decoded| encoded(&decoded) == bytes));
    }
}

fn failures() -> Vec<Failure> {
    let text = || "tëxt".to_owned();
    let errors = [
        StartError::VersionMismatch { rank: 1, version: text(), expected: text() },
        StartError::StaleRank { rank: 1, run_id: text(), expected: text() },
        StartError::WorldSizeMismatch { rank: 1, world_size: 2, expected: 3 },
        StartError::SettingMismatch { rank: 1, name: text(), value: text(), expected: text() },
        StartError::DuplicateRank { rank: 1, first: text(), second: text() },
        StartError::WrongSecret { rank: 1, address: text() },
        StartError::PortTaken { address: text() },
        StartError::NotAMaster { address: text(), reason: text() },
        StartError::NoSharedMemory { rank: 1, reason: text() },
        StartError::TooFewFiles { rank: 1, needed: 2, limit: 3 },
        StartError::OverLimit { rank: 1, needed: 3, what: text(), name: text(), limit: 2 },
    ];
    let others = [
        Failure::Lost { rank: 1, reason: text() },
        Failure::NoConnection { rank: 1, reason: text() },
        Failure::Timeout { waited: TIMEOUT, late: vec![1, 2] },
    ];
    errors.into_iter().map(Failure::from).chain(others).collect()
}

fn entries() -> Vec<Entry> {
    address::LOOPBACK.map(|ip| Entry { ip, port: 9, local: ip.is_ipv4().then_some([7; 16]), shares: true }).into()
}

fn roster() -> Roster {
    Roster::new(vec![0, 1, 0], vec![Some(0), None, Some(0)], vec![true, false, true])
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

    #[test]
    fn messages_to_the_master(damage in damage()) {
        let knock = knock(&Config { run_id: Some("run".into()), ..Config::default() });
        let mut join = Join::decode(&knock.join).unwrap();
        join.addresses = address::LOOPBACK.into();
        join.cores.quotas.push(cores::Quota { group: 1, millicores: 2 });
        check(&[knock], &damage);
        check(&[join], &damage);
        let neighbours = Neighbours { host: 0, shares_with: Some(1), obstacle: Some("why".into()) };
        check(&[ToMaster::Alive {}, ToMaster::Listening { entry: entries().remove(0) }, ToMaster::Linked { neighbours }], &damage);
        check(&failures().into_iter().map(|failure| ToMaster::Failed { failure }).collect::<Vec<_>>(), &damage);
    }

    #[test]
    fn messages_to_a_member(damage in damage()) {
        let messages = [
            ToMember::Failed { failure: failures().remove(0) },
            ToMember::Later {},
            ToMember::Taken { holder: entries().remove(1), failure: failures().remove(4) },
            ToMember::Alive {},
            ToMember::Waiting { waited: TIMEOUT, late: vec![3] },
            ToMember::Listen { ip: address::LOOPBACK[1], scope: 2 },
            ToMember::Directory { job: [1; 16], entries: entries() },
            ToMember::Met { roster: roster() },
        ];
        check(&messages, &damage);
    }

    #[test]
    fn messages_that_open_a_link(damage in damage()) {
        check(&[Hello { job: [1; 16], from: 2, to: 3, lane: 1 }], &damage);
        check(&[Answer::Welcome {}, Answer::Again {}, Answer::Busy {}, Answer::Refused { reason: "why".into() }], &damage);
    }

    #[test]
    fn a_roster_from_any_reports_is_well_formed(reports in prop::collection::vec((0..8usize, prop::option::of(0..8usize)), 1..6)) {
        let found: Vec<_> = reports.iter().map(|&(host, shares_with)| Neighbours { host, shares_with, obstacle: None }).collect();
        let entries: Vec<_> = entries().into_iter().cycle().take(found.len()).collect();
        prop_assert!(Roster::from_findings(&entries, &found, vec![false; found.len()]).fits(found.len()));
    }

    #[test]
    fn frames_on_a_line(damage in damage()) {
        let whole = line::frame(&roster()).to_vec();
        let bytes = damaged(&whole, &damage);
        let (mut writer, mut reader) = line::Line::pair().unwrap();
        writer.send_frame(bytes[..].into());
        writer.socket().shutdown(std::net::Shutdown::Write).unwrap();
        match reader.receive::<Roster>() {
            Ok(roster) => prop_assert!(bytes.starts_with(&line::frame(&roster.unwrap()))),
            Err(_) => prop_assert_ne!(bytes, whole),
        }
    }

    #[test]
    fn no_recorded_bytes_prove_a_secret(damage in damage(), rest in any::<[u8; 48]>()) {
        let bytes = damaged(&[&proof::MAGIC[..], &rest].concat(), &damage);
        prop_assert!(handshake::verify(&mut Playback(Cursor::new(bytes.clone())), Some("secret")).is_err());
        prop_assert!(handshake::prove(&mut Playback(Cursor::new(bytes)), None).is_err());
    }

    #[test]
    fn replies_of_torchruns_store(damage in damage()) {
        let number = u64::to_ne_bytes;
        let whole = [&b"dist"[..], &number(5), &[0], &number(10), &5u64.to_le_bytes(), &80u16.to_le_bytes()].concat();
        let bytes = damaged(&whole, &damage);
        let port = crate::net::store::Store::open(Playback(Cursor::new(bytes.clone())), "run")
            .and_then(|mut store| store.draw_ticket().and_then(|ticket| store.master_port(ticket)));
        match port {
            Ok(Some(port)) => prop_assert_eq!(&port.to_le_bytes()[..], &bytes[whole.len() - 2..]),
            _ => prop_assert_ne!(bytes, whole),
        }
    }
}

/// Two releases must understand these of each other, or neither could say that they differ.
#[test]
fn the_messages_that_cross_between_releases_keep_their_bytes() {
    let (one, v) = (b"\x01\0\0\0\0\0\0\0", b"\x01\0\0\0\0\0\0\0v");
    let knock = Knock { version: "v".into(), rank: 1, run_id: Some("v".into()), join: b"v".to_vec() };
    assert_eq!(encoded(&knock), [&v[..], one, b"\x01", v, v].concat());
    let failure = StartError::VersionMismatch { rank: 1, version: "v".into(), expected: "v".into() }.into();
    assert_eq!(encoded(&ToMember::Failed { failure }), [&b"\0\0\0"[..], one, v, v].concat());
}
