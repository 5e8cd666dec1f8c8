//! Framing over a pipe that cuts bytes anywhere.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use proptest::prelude::*;

use super::*;
use crate::carrier::pipe::Readiness;
use crate::seeded;

const MAX: usize = 20_000;

/// A loop of bytes. Each call moves at most the next of `limits`, where 0 is "would block".
#[derive(Clone)]
struct Choppy(Arc<Mutex<(VecDeque<u8>, VecDeque<usize>)>>);

impl Choppy {
    fn limit(&self) -> io::Result<usize> {
        Some(self.0.lock().1.pop_front().unwrap_or(MAX))
            .filter(|&limit| limit > 0)
            .ok_or(io::ErrorKind::WouldBlock.into())
    }
}

impl Pipe for Choppy {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let taken: Vec<u8> = parts.iter().flat_map(|part| part.iter().copied()).take(self.limit()?).collect();
        self.0.lock().0.extend(&taken);
        Ok(taken.len())
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.limit()?);
        Some(self.0.lock().0.read(&mut buffer[..len])?)
            .filter(|&count| count > 0)
            .ok_or(io::ErrorKind::WouldBlock.into())
    }

    fn wake_when(&self, _: Readiness, _: &Waker) {}

    fn close(&self) {}
}

fn stream(bytes: Vec<u8>, limits: Vec<usize>) -> Stream {
    Stream::new(Box::new(Choppy(Arc::new(Mutex::new((bytes.into(), limits.into()))))), MAX)
}

fn limits() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![Just(0), 1..40_usize, 1..MAX], 0..200)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn frames_survive_any_cutting(
        frames in prop::collection::vec((prop_oneof![0..50_usize, 0..=MAX], any::<bool>()), 1..12),
        limits in limits(),
        frees_buffers in any::<bool>(),
    ) {
        let mut stream = Stream { frees_buffers, ..stream(Vec::new(), limits) };
        let payload = |index: usize| (0..frames[index].0).map(|at| (at / 3 + index) as u8).collect::<Vec<_>>();
        let header = |index: usize| Header { channel: 5, tag: index as u64, credit: 9, len: frames[index].0 as u32 };
        let (mut sent, mut received) = (0, 0);
        while received < frames.len() {
            if sent < frames.len() && stream.send(header(sent), &[&[], &payload(sent)]) {
                sent += 1;
            }
            stream.flush();
            let Some(next) = stream.peek().unwrap() else { continue };
            prop_assert_eq!(next, header(received));
            let mut got = vec![0; next.len as usize];
            let whole = match frames[received].1 {
                true => stream.copy_to(&mut got),
                false => stream.lend(next, |bytes| got.copy_from_slice(bytes)),
            };
            if whole.unwrap() {
                prop_assert!(got == payload(received));
                received += 1;
            }
        }
    }

    #[test]
    fn garbled_bytes_cause_no_panic_and_no_large_buffer(
        bytes in prop::collection::vec(prop_oneof![3 => Just(0), 1 => any::<u8>()], 0..600),
        limits in limits(),
    ) {
        let mut stream = stream(bytes, limits);
        for _ in 0..300 {
            if let Ok(Some(header)) = stream.peek() {
                stream.lend(header, |bytes| assert_eq!(bytes.len(), header.len as usize)).unwrap();
            }
            prop_assert!(stream.input.len() <= SKEW + MAX + 2 * HEADER);
        }
    }
}
