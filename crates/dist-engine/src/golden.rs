//! Pins the bytes that engines exchange to a version, so that ranks of two builds never misread each other.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::wire::{self, ENGINE_VERSION};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::carrier::pipe::{Pipe, Readiness};
use crate::carrier::reactor::ReactorThread;
use crate::carrier::{Carrier, Header, Layout, Loan, Outgoing, SharedMemory};
use crate::control::message::ControlMessage;
use crate::link::flow;
use crate::{Arena, Endpoint, Group, PIPES, Signature, Transfer, tests};

/// Each version, with the digests of its control messages, its frames on a stream and its shared memory. Never change a
/// row.
const VERSIONS: &[(u32, [&str; 3])] = &[
    (2, ["da01d0b39be8a99f", "02d2bb6a860d3811", "b7d391a3ab15e8b8"]),
    (3, ["768ccb55e5d2b0ea", "02d2bb6a860d3811", "b7d391a3ab15e8b8"]),
    (4, ["b4d5fd2c18922536", "02d2bb6a860d3811", "b7d391a3ab15e8b8"]),
    (5, ["b4d5fd2c18922536", "02d2bb6a860d3811", "bbc88881368c6335"]),
    (6, ["b4d5fd2c18922536", "3617e5c0177d61b8", "bbc88881368c6335"]),
    (7, ["b4d5fd2c18922536", "e5e777828125f440", "bbc88881368c6335"]),
];

fn control_messages() -> Vec<u8> {
    let (samples, mut bytes) = (tests::control_messages(7), Vec::new());
    let mut tags = Vec::new();
    for message in &samples {
        let start = bytes.len();
        wire::append_frame(message, &mut bytes);
        tags.push(bytes[start + 4]);
    }
    // All zeros is a value of every field.
    let is_known =
        |&tag: &u8| (0..256).any(|len| wire::decode::<ControlMessage>(&[vec![tag], vec![0; len]].concat()).is_some());
    // Larger bytes begin a longer number.
    assert!((0..0x80).filter(is_known).all(|tag| tags.contains(&tag)), "a kind of control message has no sample");
    bytes
}

/// A pipe to a peer that never answers.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<u8>>>);

impl Pipe for Recorder {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        parts.iter().for_each(|part| self.0.lock().extend_from_slice(part));
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn try_read(&self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn wake_when(&self, _: Readiness, _: &Waker) {}

    fn close(&self) {}
}

/// What a rank writes on both lanes, for each kind of channel. That holds the ids, tags, stamps, pieces and last
/// frames.
fn frames() -> Vec<u8> {
    let pipes: [Recorder; PIPES] = Default::default();
    let config = Config { world_size: 2, timeout: Duration::from_millis(1), ..Config::default() };
    let group = Group::world(Endpoint::over_pipes(config, |_, index| Ok(pipes[index].clone())).unwrap());
    let mut sequence = group.sequence(|_| String::new());
    let origin = sequence.children().next(0, true);
    let [sub_group, split] = [None, Some(origin)].map(|origin| group.sub_group(&[0, 1], origin).unwrap());
    let duplicate = group.channels_from(origin, |_| String::new()).1;
    for messages in [group.messages(), group.framed_messages(), sub_group.messages(), split.messages(), duplicate] {
        messages.exchange(&mut [Transfer::send(1, &[5; 300_000]).kind(3)], None).unwrap();
    }
    let mut call = sequence.begin(Signature([1, 2, 3]), None).unwrap();
    call.send(1, &[b"piece"]).unwrap();
    call.finish();
    assert!(group.mailbox().try_send(1, 9, &[b"call"]).unwrap());
    assert!(group.try_leave().is_err());
    let credit = [flow::WINDOW, flow::MAX_WINDOW, flow::cost(0), flow::cost(100)].map(u32::to_le_bytes).concat();
    [&pipes[1].0.lock()[..], &pipes[2].0.lock(), &credit].concat()
}

/// A link's memory after frames of each size have gone one way, the ring has wrapped, and one of two loans is over.
fn shared_memory() -> Vec<u8> {
    let (layout, reactor) = (Layout::new(16 << 10), ReactorThread::start().unwrap());
    assert_eq!(layout.bytes(), dist_core::topology::link_bytes(16 << 10));
    let memory = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&memory, layout.bytes() as u64).unwrap();
    let arena = Arena::new(true);
    let end = |side, doorbell| {
        // SAFETY: the memory is new, is never shrunk, and has these two ends.
        Carrier::Shared(
            unsafe { SharedMemory::new(&memory, layout, side, doorbell, reactor.reactor(), &arena) }.unwrap(),
        )
    };
    let (mut writer, mut reader) = UnixStream::pair().map(|(a, b)| (end(0, a), end(1, b))).unwrap();
    let mut payload = arena.alloc(8192).unwrap();
    for (tag, len) in (0..140).zip([0, 224, 225, 4096, 4097].into_iter().cycle()) {
        let header = Header { channel: 1, tag, credit: 2, len };
        payload.fill(tag as u8);
        let is_sent = writer.send(header, Outgoing::Parts(&[&payload[20..][..len as usize]])).unwrap();
        assert!(is_sent && reader.peek() == Ok(Some(header)));
        reader.lend(header, |_| ()).unwrap();
    }
    let (buffer, header) = (arena.alloc(9000).unwrap(), Header { channel: 1, tag: 3, credit: 2, len: 5000 });
    // SAFETY: the buffer outlives the loans.
    let loan = unsafe { Loan::new(&buffer[100..5100], (1, 0), None) };
    (0..2).for_each(|_| assert!(writer.send(header, Outgoing::Loan(&loan)).unwrap()));
    reader.peek().and_then(|_| reader.lend(header, |_| ())).unwrap();
    let mut bytes = vec![0; layout.bytes()];
    File::from(memory).read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
#[cfg(target_endian = "little")]
fn the_bytes_are_those_of_this_version() {
    let digest = |bytes| String::from_iter(Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")));
    let found = [control_messages(), frames(), shared_memory()].map(digest);
    let pinned = VERSIONS.iter().find(|(version, _)| *version == ENGINE_VERSION);
    assert!(
        pinned.is_some_and(|(_, digests)| *digests == found),
        "what ranks exchange has changed: raise `ENGINE_VERSION` in wire.rs, and add a row for it with {found:?}"
    );
}
