//! The engine against peers that break the protocol.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::error::TransportError;
use dist_core::wire;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::agreement::Message;
use crate::call_log::{Signature, Tail};
use crate::carrier::pipe::{ByteQueue, Pipe, Readiness};
use crate::control::message::{CallHistory, ControlMessage, ExclusionAddress, Goodbye};
use crate::failure::{Cause, Failure, Scope};
use crate::lane::Lane;
use crate::status::Status;
use crate::wait_graph::{LinkState, RankState, WaitState};
use crate::{Endpoint, Group, Transfer, seeded};

/// One of each kind.
pub(crate) fn control_messages(channel: u64) -> Vec<ControlMessage> {
    let text = || "tëxt".to_owned();
    let tail = || Tail { channel, calls: 2, last: vec![Signature([1, 2, 3]); 2] };
    let causes = [
        Cause::Lost { rank: 1, reason: text() },
        Cause::Unreachable { rank: 1, reason: text() },
        Cause::Left { rank: 1 },
        Cause::Aborted { rank: 1, reason: text() },
        Cause::Timeout { call: text(), waited: Duration::from_secs(1), late: vec![1, 2] },
        Cause::Mismatch { number: 1, rank: 1, call: text(), other_rank: 0, other_call: text() },
        Cause::Deadlock { ranks: vec![0, 1], cycle: text() },
        Cause::ConcurrentUse { rank: 1, what: text() },
    ];
    let waits = vec![WaitState { id: 1, peer: 0, call: text(), is_listener: true }];
    let links = vec![LinkState { peer: 0, sent: 2, consumed: 3, is_busy: true, is_full: false }];
    let scopes = [Scope::Job, Scope::Rank { rank: 1 }, Scope::Group { group: 0 }, Scope::Calls { channel, from: 1 }];
    let history = Arc::new(CallHistory { tails: vec![tail()], complete: true, cause: Some(causes[0].clone()) });
    let status = Status { calls: 1, signature: Some(Signature([0; 3])), call: text(), waits_for: vec![0] };
    let others = [
        ControlMessage::Heartbeat,
        ControlMessage::Goodbye { goodbye: Goodbye { lanes: [false, true], has_given_up: false, history } },
        ControlMessage::Drain { lane: Lane::Rpc },
        ControlMessage::Probe { channel, number: 1, stamp: 2, insist: true },
        ControlMessage::Tail { tail: tail(), closed_after: Some(0) },
        ControlMessage::Ask { query: 0, channel, number: 1 },
        ControlMessage::Answer { query: 0, status },
        ControlMessage::Table { channel, text: text() },
        ControlMessage::Events { json: text() },
        ControlMessage::GoodbyeConfirmed,
        ControlMessage::Dial { lane: Lane::Rpc },
        ControlMessage::ExclusionAddress { address: Some(ExclusionAddress { listener: [1; 16], sender: [2; 16] }) },
        ControlMessage::ExclusionAddressKept,
        ControlMessage::AskWaits { search: 1, with_threads: true },
        ControlMessage::Waits {
            search: 1,
            state: RankState { waits, links, tried_at: 4, woken_at: 5, threads: Some(6) },
        },
        ControlMessage::Cycle { cycle: text() },
        ControlMessage::JobId { id: 7 },
    ];
    let failures = causes.into_iter().zip(scopes.into_iter().cycle());
    let failures = failures.map(|(cause, scope)| ControlMessage::Failed { failure: Failure { scope, cause } });
    failures.chain(others).chain(Message::samples().map(|message| ControlMessage::Agreement { message })).collect()
}

fn handle_damaged_messages(seed: u64) {
    let config = ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(seed), ..seeded(25) };
    proptest!(config, |(
        which in any::<Index>(),
        changes in prop::collection::vec((any::<Index>(), prop_oneof![0..4_u8, Just(0xff), any::<u8>()]), 0..4),
        cut in prop::option::weighted(0.2, any::<Index>()),
    )| {
        let group = rank_0_after(0, &[]);
        let (endpoint, mut sequence) = (group.endpoint(), group.sequence(|_| String::new()));
        let channel = *endpoint.call_logs.lock().tails().0.iter().map(|tail| &tail.channel).max().unwrap();
        let message = which.get(&control_messages(channel)).clone();
        let mut bytes = wire::encode(&message);
        prop_assert_eq!(wire::decode::<ControlMessage>(&bytes), Some(message));
        changes.iter().for_each(|(place, value)| *place.get_mut(&mut bytes) = *value);
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        if let Some(message) = wire::decode::<ControlMessage>(&bytes) {
            endpoint.handle(1, message);
            let call = sequence.begin(Signature([0; 3]), Some(Duration::ZERO));
            prop_assert!(call.and_then(|mut call| call.recv_into(1, &mut [])).is_err());
        }
    });
}

#[test]
fn damaged_control_messages_cause_no_panic() {
    // A case mostly sleeps, waiting to hear why its peer is late.
    std::thread::scope(|scope| (0..16).for_each(|seed| _ = scope.spawn(move || handle_damaged_messages(seed))));
}

/// A pipe from a peer that has sent fixed bytes, and reads whatever comes.
struct Recorded(ByteQueue);

impl Pipe for Recorded {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.pop(buffer)
    }

    fn wake_when(&self, _: Readiness, waker: &Waker) {
        self.0.wake_when_readable(waker);
    }

    fn close(&self) {}
}

/// Rank 0 of two, when rank 1 has written `bytes` to pipe `index`.
fn rank_0_after(index: usize, bytes: &[u8]) -> Group {
    let open = |_, pipe| {
        let queue = ByteQueue::default();
        queue.push(&[IoSlice::new(if pipe == index { bytes } else { &[] })]);
        Ok(Recorded(queue))
    };
    // Nobody will confirm its goodbye.
    let config = Config { world_size: 2, timeout: Duration::from_millis(1), ..Config::default() };
    Group::world(Endpoint::over_pipes(config, open).unwrap())
}

fn error_after(index: usize, bytes: &[u8]) -> String {
    let error =
        rank_0_after(index, bytes).transfer(Transfer::recv(1, &mut [0]), Some(Duration::from_secs(60))).unwrap_err();
    assert!(matches!(error, TransportError::RankLost { rank: 1, .. }), "{error}");
    error.to_string()
}

#[test]
fn a_peer_that_breaks_the_protocol_is_lost() {
    let frame = |channel: u64, len: u32| [&channel.to_le_bytes()[..], &[0; 12], &len.to_le_bytes(), &[0; 72]].concat();
    assert!(error_after(0, &[0xff; 4]).contains("makes no sense"));
    assert!(error_after(0, &[1, 0, 0, 0, 99]).contains("makes no sense"));
    assert!(error_after(1, &frame(7, u32::MAX)).contains("a frame is too long"));
    let piece = [frame(7, 256 << 10), vec![0; 256 << 10]].concat();
    assert!(
        error_after(1, &piece.repeat((crate::link::flow::MAX_WINDOW >> 18) as usize + 1))
            .contains("more than its credit")
    );
}
