//! One of each message of start-up, and a record of their bytes.

use dist_core::membership::JoinRequest;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::strangers::{DIRECT, transcript};
use super::*;
use crate::cores::{Cores, Quota};
use crate::messages::*;

/// Each protocol version since 2, with a digest of what start-up sends in it. A line is never changed, only
/// added.
const DIGESTS: &[(u32, u128)] = &[
    (2, 0x772adb2d72cf93e39c169440f9008f53),
    (3, 0x50477b5c617dbf3b717c38bc26b31617),
    (4, 0xbc83cbd1bca4c13de33464fd9b1737b3),
    (5, 0x57feca2efc7957d4b9c6dedb1e927614),
];

#[test]
fn the_protocol_version_rises_when_a_message_changes() {
    let all = Vec::from_iter(samples().into_iter().map(|(bytes, _)| bytes).chain(transcript(DIRECT)));
    let digest = u128::from_be_bytes(digest_name(&Vec::from_iter(all.iter().map(Vec::as_slice))));
    let (version, &(pinned_at, pinned)) = (START_UP_VERSION, DIGESTS.last().unwrap());
    assert!(
        digest == pinned,
        "start-up has changed: raise its version, and add a line with it and {digest:#x} to DIGESTS"
    );
    assert!(DIGESTS.is_sorted_by(|earlier, later| earlier.0 < later.0) && pinned_at == version, "raise its version");
}

/// Two releases must understand these of each other, or neither could say that they differ.
#[test]
fn the_messages_that_cross_between_releases_keep_their_bytes() {
    let hello = Hello { version: "v".into(), rank: 7, run_id: Some("r".into()), join: b"j".to_vec() };
    assert_eq!(wire::encode(&FirstMessage::Hello(hello)), b"\0\x01v\x07\x01\x01r\x01j");
    let failed = |error: StartError| wire::encode(&ToMember::Failed { failure: error.into() });
    let (a, b) = (|| "a".to_owned(), || "b".to_owned());
    assert_eq!(failed(StartError::VersionMismatch { rank: 7, version: a(), expected: b() }), b"\0\0\0\x07\x01a\x01b");
    assert_eq!(failed(StartError::StaleRank { rank: 7, run_id: a(), expected: b() }), b"\0\0\x01\x07\x01a\x01b");
    assert_eq!(failed(StartError::JoinRefused { reason: a() }), b"\0\0\x02\x01a");
}

/// A message's bytes, and a function that decodes such bytes and encodes them again.
type Sample = (Vec<u8>, fn(&[u8]) -> Option<Vec<u8>>);

fn sample<M: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(message: M) -> Sample {
    assert_eq!(wire::decode::<M>(&wire::encode(&message)).as_ref(), Some(&message));
    (wire::encode(&message), |bytes| wire::decode::<M>(bytes).as_ref().map(wire::encode))
}

pub(super) fn samples() -> Vec<Sample> {
    let (entry, text) = (|| entries().remove(1), || "tëxt".to_owned());
    let join = RankInfo {
        world_size: 3,
        settings: settings(&Config::default()),
        timeout: TIMEOUT,
        waited: TIMEOUT / 2,
        process: text(),
        thread: [1; 16],
        addresses: address::LOOPBACK.into(),
        cores: Cores { machine: text(), allowed: vec![1, 2], quotas: vec![Quota { group: 1, millicores: 2 }] },
    };
    let neighbours = Neighbours { host: 0, shares_with: Some(1), obstacle: Some(text()) };
    let to_master = [ToMaster::Alive, ToMaster::Listening { entry: entry() }, ToMaster::Linked { neighbours }];
    let to_member = [
        ToMember::Failed { failure: failures().remove(0) },
        ToMember::Later,
        ToMember::Taken { holder: entry(), failure: failures().remove(4) },
        ToMember::Alive,
        ToMember::Waiting { waited: TIMEOUT, late: vec![3] },
        ToMember::Listen { ip: address::LOOPBACK[1], scope: 2 },
        ToMember::Directory { entries: entries() },
        ToMember::Done { topology: topology() },
    ];
    let job = || RunningJob { members: vec![0, 1], entries: entries(), topology: topology().into() };
    let to_joiner = [
        ToJoiner::Elsewhere { entry: entry() },
        ToJoiner::Running { job: job() },
        ToJoiner::Admitted { job: job(), view: View::first(2).into() },
    ];
    let answers = [LinkReply::Welcome, LinkReply::Again, LinkReply::Busy, LinkReply::Refused { reason: text() }];
    let mut samples = vec![
        sample(FirstMessage::Hello(Hello { version: text(), rank: 1, run_id: Some(text()), join: vec![7] })),
        sample(join),
        sample(JoinRequest {
            token: [2; 16],
            host: 1,
            shared: Some(2),
            oversubscribed: true,
            contact: wire::encode(&entry()),
        }),
        sample(FirstMessage::Link(LinkRequest { from: 2, to: 3, lane: 1 })),
    ];
    samples.extend(
        to_master.into_iter().chain(failures().into_iter().map(|failure| ToMaster::Failed { failure })).map(sample),
    );
    samples.extend(to_member.map(sample).into_iter().chain(to_joiner.map(sample)).chain(answers.map(sample)));
    samples
}

fn failures() -> Vec<StartFailure> {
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
        StartError::JoinRefused { reason: text() },
        StartError::JobGone { addresses: text() },
        StartError::HostRefused { address: text(), cure: text() },
    ];
    let others = [
        StartFailure::Lost { rank: 1, reason: text() },
        StartFailure::NoConnection { rank: 1, reason: text() },
        StartFailure::Timeout { waited: TIMEOUT, late: vec![1, 2] },
    ];
    errors.into_iter().map(StartFailure::from).chain(others).collect()
}

pub(super) fn entries() -> Vec<RankAddress> {
    address::LOOPBACK.map(|ip| RankAddress { ip, port: 9, local: ip.is_ipv4().then_some([7; 16]), shares: true }).into()
}

pub(super) fn topology() -> Topology {
    Topology { job_id: 5, ..Topology::new(vec![0, 1, 0], vec![Some(0), None, Some(0)], vec![true, false, true]) }
}
