//! The ring under every interleaving and reordering that loom can make. Loom fails a model on a payload that is read
//! or rewritten without order, and on a sleeping thread that nobody wakes.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// So small that two frames wrap the ring, and one uses up a side's blocks.
const TINY: Layout = Layout { slots: 2, small_blocks: 2, large_blocks: 2, large_bytes: IN_LOAN };
const IN_SLOT: usize = 1;
const IN_BLOCK: usize = INLINE_BYTES + 1;
const IN_LOAN: usize = SMALL_BYTES + 1;
const LOAN: Header = Header { channel: 1, tag: 7, credit: 2, len: IN_LOAN as u32 };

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
        let ring = self.ring.lend(|bytes| assert_eq!(*bytes, vec![byte; len])).unwrap();
        self.ring_if(ring);
    }

    fn lend(&mut self) -> Ticket {
        let (ticket, ring) = self.ring.send_loan(LOAN, 0, [7; 4]).unwrap().unwrap();
        self.ring_if(ring);
        ticket
    }

    /// Waits for the loan to end, and stages it if it is refused or, with `recalls`, unclaimed.
    fn settle(&mut self, ticket: Ticket, recalls: bool) {
        let mut is_announced = false;
        loop {
            match self.ring.status(ticket) {
                Status::Over => return,
                status if status == Status::Refused || status == Status::Unclaimed && recalls => {
                    self.ring.stage(ticket, &[7; IN_LOAN]).into_iter().for_each(|ring| self.ring_if(ring));
                }
                _ if std::mem::replace(&mut is_announced, true) => {
                    self.await_ring();
                    is_announced = false;
                }
                _ => self.ring.announce_sleep(Readiness::Writable),
            }
        }
    }

    /// Gives whether the payload was good: staged, or seen by `read` while the loan stood.
    fn borrow(&mut self, can_read: bool, mut read: impl FnMut()) -> bool {
        loop {
            if self.ring.peek().unwrap().is_none() {
                self.sleep(Readiness::Readable);
            } else if !self.ring.is_loan() {
                self.expect(7, IN_LOAN);
                return true;
            } else if let Claim::Granted(reference) = self.ring.claim() {
                assert_eq!(reference, [7; 4]);
                self.ring.with_block(|block| block.fill(0));
                if let Some(ring) = (!can_read).then(|| self.ring.refuse(true)).flatten() {
                    self.ring_if(ring);
                    continue;
                }
                read();
                let (has_stood, ring) = self.ring.release().unwrap();
                self.ring_if(ring);
                return has_stood;
            }
        }
    }

    fn await_ring(&self) {
        let mut rung = self.own.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.own.1.wait(rung).unwrap();
        }
    }

    fn sleep(&mut self, until: Readiness) {
        self.ring.announce_sleep(until);
        if !self.ring.may_be(until) {
            self.await_ring();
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
    model_with_buffer(move |side, _| first(side), move |side, _| second(side));
}

/// The two also share a word, which stands for a lent buffer.
fn model_with_buffer(
    first: impl Fn(&mut Side, &AtomicU64) + Copy + Send + Sync + 'static,
    second: impl Fn(&mut Side, &AtomicU64) + Copy + Send + Sync + 'static,
) {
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
        let buffer = Arc::new(AtomicU64::new(7));
        let mapped = buffer.clone();
        let other = thread::spawn(move || second(&mut one, &mapped));
        first(&mut zero, &buffer);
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

#[test]
fn a_settled_loan_is_delivered_whether_it_is_read_recalled_or_refused() {
    for (recalls, can_read) in [(false, true), (true, true), (false, false), (true, false)] {
        model_with_buffer(
            move |side, buffer| {
                let ticket = side.lend();
                side.settle(ticket, recalls);
                buffer.store(0, Relaxed);
            },
            move |side, buffer| assert!(side.borrow(can_read, || assert_eq!(buffer.load(Relaxed), 7))),
        );
    }
}

#[test]
fn what_is_read_after_a_loan_is_revoked_is_never_taken_for_good() {
    model_with_buffer(
        |side, buffer| {
            let ticket = side.lend();
            match side.ring.stage(ticket, &[7; IN_LOAN]) {
                Some(ring) => side.ring_if(ring),
                None => _ = side.ring.revoke(ticket),
            }
            buffer.store(0, Relaxed);
        },
        |side, buffer| {
            let mut seen = 7;
            assert!(!side.borrow(true, || seen = buffer.load(Relaxed)) || seen == 7);
        },
    );
}
