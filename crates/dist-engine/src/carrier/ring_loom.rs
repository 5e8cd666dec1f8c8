//! The ring under every interleaving and reordering that loom can make. Loom fails a model on a payload that is read
//! or rewritten without order, and on a sleeping thread that nobody wakes.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// So small that two frames wrap the ring, and one uses up a side's blocks.
const TINY: Layout = Layout { slots: 2, small_blocks: 2, large_blocks: 0, large_bytes: 0 };
const IN_SLOT: usize = 1;
const IN_BLOCK: usize = INLINE_BYTES + 1;

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

/// One side, waiting as the engine does.
struct Side {
    ring: Ring,
    own: Arc<Doorbell>,
    peers: Arc<Doorbell>,
}

impl Side {
    fn send(&mut self, byte: u8, len: usize) {
        let header = Header { channel: 1, tag: byte.into(), credit: 2, len: len as u32 };
        loop {
            match self.ring.send(header, &[&vec![byte; len]]).unwrap() {
                Some(ring) => return self.ring_if(ring),
                None => self.sleep(Readiness::Writable),
            }
        }
    }

    fn expect(&mut self, byte: u8, len: usize) {
        loop {
            match self.ring.peek().unwrap() {
                Some(header) => {
                    break assert_eq!(header, Header { channel: 1, tag: byte.into(), credit: 2, len: len as u32 });
                }
                None => self.sleep(Readiness::Readable),
            }
        }
        let ring = self.ring.lend(|bytes| assert_eq!(bytes, vec![byte; len])).unwrap();
        self.ring_if(ring);
    }

    fn sleep(&mut self, until: Readiness) {
        self.ring.announce_sleep(until);
        if !self.ring.may_be(until) {
            let mut rung = self.own.0.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = self.own.1.wait(rung).unwrap();
            }
        }
    }

    fn ring_if(&self, ring: bool) {
        if ring {
            *self.peers.0.lock().unwrap() = true;
            self.peers.1.notify_one();
        }
    }
}

fn model(first: fn(&mut Side), second: fn(&mut Side)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (region, bells) = (Region::model(TINY), [Arc::<Doorbell>::default(), Arc::default()]);
        let [mut zero, mut one] = [0, 1].map(|side| Side {
            // SAFETY: the region is new, and has these two sides.
            ring: unsafe { Ring::new(region.clone(), TINY, side) },
            own: bells[side].clone(),
            peers: bells[1 - side].clone(),
        });
        let other = thread::spawn(move || second(&mut one));
        first(&mut zero);
        other.join().unwrap();
    });
}

#[test]
fn slots_are_reused_only_after_they_are_read() {
    model(|side| (1..=3).for_each(|n| side.send(n, IN_SLOT)), |side| (1..=3).for_each(|n| side.expect(n, IN_SLOT)));
}

#[test]
fn blocks_come_back_to_a_side_that_only_sends() {
    model(|side| (1..=3).for_each(|n| side.send(n, IN_BLOCK)), |side| (1..=3).for_each(|n| side.expect(n, IN_BLOCK)));
}

#[test]
fn blocks_bounce_between_sides_that_swap() {
    let swap = |side: &mut Side| {
        for n in 1..=2 {
            side.send(n, IN_BLOCK);
            side.expect(n, IN_BLOCK);
        }
    };
    model(swap, swap);
}

#[test]
fn neither_side_starves_when_the_direction_turns() {
    model(
        |side| {
            side.send(1, IN_BLOCK);
            (2..=3).for_each(|n| side.expect(n, IN_BLOCK));
        },
        |side| {
            side.expect(1, IN_BLOCK);
            (2..=3).for_each(|n| side.send(n, IN_BLOCK));
        },
    );
}
