//! The ring over real shared memory, with a well-behaved peer and with one that scribbles.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;

use super::*;
use crate::seeded;

const LARGE: usize = 16 << 10;

/// Both ends, and the memory as a file to scribble on.
fn rings() -> ([Ring; 2], File) {
    let layout = Layout::new(LARGE);
    let memory = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&memory, layout.bytes() as u64).unwrap();
    // SAFETY: one thread has both sides, and scribbles only between their calls. No test shrinks the file.
    ([0, 1].map(|side| unsafe { Ring::new(Region::map(&memory, layout).unwrap(), layout, side) }), memory.into())
}

fn send(ring: &mut Ring, tag: u64, len: usize) -> Result<bool, Broken> {
    let header = Header { channel: !tag, tag, credit: tag as u32, len: len as u32 };
    let payload = vec![tag as u8; len];
    Ok(ring.send(header, &[&payload[..len / 2], &payload[len / 2..]])?.is_some())
}

/// Which side acts, whether it sends, the length, and how many times.
fn bursts() -> impl Strategy<Value = Vec<(bool, bool, usize, usize)>> {
    let len = prop::sample::select(&[0, INLINE_BYTES, INLINE_BYTES + 1, SMALL_BYTES, SMALL_BYTES + 1, LARGE][..]);
    prop::collection::vec((any::<bool>(), any::<bool>(), len, 1..150_usize), 1..24)
}

proptest! {
    #![proptest_config(seeded(128))]

    /// Above all, a side can always send while few frames are unread.
    #[test]
    fn it_behaves_like_two_queues(bursts in bursts()) {
        let (mut rings, _) = rings();
        let (mut queues, mut tag) = ([VecDeque::new(), VecDeque::new()], 0);
        for (side, sends, len, times) in bursts {
            let side = usize::from(side);
            for _ in 0..times {
                tag += 1;
                if sends && send(&mut rings[side], tag, len).unwrap() {
                    queues[side].push_back((tag, len));
                } else if sends {
                    let unread = queues[0].len() + queues[1].len();
                    prop_assert!(unread >= 4, "no room with {unread} frames unread");
                } else {
                    let (got, expected) = (rings[side].peek().unwrap(), queues[1 - side].pop_front());
                    prop_assert_eq!(got.map(|header| (header.tag, header.len as usize)), expected);
                    if let Some((tag, len)) = expected {
                        rings[side].lend(|bytes| assert!(*bytes == vec![tag as u8; len])).unwrap();
                    }
                }
            }
        }
    }

    #[test]
    fn scribbles_cause_no_panic(bursts in bursts(), scribbles in any::<[(bool, u8, u8, u8); 24]>()) {
        let (mut rings, memory) = rings();
        for ((side, sends, len, times), (in_slot, line, byte, value)) in bursts.into_iter().zip(scribbles) {
            let line = if in_slot { 4096 + u64::from(line) * 256 } else { u64::from(line % 6) * 128 };
            memory.write_at(&[value], line + u64::from(byte % if in_slot { 32 } else { 8 })).unwrap();
            let ring = &mut rings[usize::from(side)];
            for _ in 0..times {
                if sends {
                    let _ = send(ring, 1, len);
                } else if let Ok(Some(header)) = ring.peek() {
                    prop_assert!(header.len as usize <= LARGE);
                    if ring.is_loan() {
                        let _ = (ring.claim(), ring.with_block(|block| block.fill(0)), ring.release());
                    } else {
                        let _ = ring.lend(|bytes| assert_eq!(bytes.len(), header.len as usize));
                    }
                }
            }
        }
    }
}

#[test]
fn a_frame_cannot_claim_a_block_or_a_length_that_it_lacks() {
    let (own_block, foreign_block) = (24, 0);
    for (len, block) in [(1, own_block), (1, 64), (SMALL_BYTES + 1, foreign_block), (INLINE_BYTES + 1, INLINE)] {
        let ([_, mut reader], memory) = rings();
        memory.write_at(&Mark { number: 1, len: len as u32, skew: 0, block }.pack().to_ne_bytes(), 4096).unwrap();
        assert!(matches!(reader.peek(), Err(Broken::Garbled(_))), "{len} bytes in block {block}");
    }
}

#[test]
#[should_panic(expected = "lent once")]
fn a_frame_that_has_gone_back_to_its_sender_cannot_be_lent() {
    let ([mut writer, mut reader], _) = rings();
    assert!(send(&mut writer, 1, 1).unwrap() && reader.peek().unwrap().is_some());
    (0..2).for_each(|_| _ = reader.lend(|_| ()));
}

#[test]
fn a_block_goes_back_as_its_reader_left_it_unless_it_has_been_used_since() {
    for is_used in [false, true] {
        let ([mut asker, mut answerer], _) = rings();
        assert!(send(&mut asker, 1, LARGE).unwrap());
        let (header, mut frame) = (answerer.peek().unwrap().unwrap(), 0);
        let answer = |payload: Payload<'_>| {
            let Payload::InBlock(bytes, number) = payload else { panic!("it is in no block") };
            bytes.fill(9);
            frame = number;
        };
        answerer.lend(answer).unwrap();
        assert!(!is_used || send(&mut answerer, 2, LARGE).unwrap());
        assert_eq!(answerer.send_back(header, frame + 1), Ok(None));
        assert_eq!(answerer.send_back(header, frame).unwrap().is_none(), is_used);
        assert!(asker.peek().unwrap().is_some());
        asker.lend(|bytes| assert!(*bytes == [if is_used { 2 } else { 9 }; LARGE])).unwrap();
    }
}

#[test]
fn the_count_of_frames_wraps() {
    let ([mut writer, mut reader], _) = rings();
    let near_the_end = u32::MAX - 127;
    (writer.sent, writer.known_consumed, reader.consumed) = (near_the_end, near_the_end, near_the_end);
    // What the lap before would have left in the slots.
    for slot in 0..128 {
        writer.region.slot_words(0, slot)[0].store(u64::from(near_the_end) - 127 + slot as u64, Relaxed);
    }
    for tag in 0..400 {
        assert_eq!(reader.peek(), Ok(None));
        assert_eq!(send(&mut writer, tag, 1), Ok(true));
        assert_eq!(reader.peek().unwrap().map(|header| header.tag), Some(tag));
        reader.lend(|_| ()).unwrap();
    }
}
