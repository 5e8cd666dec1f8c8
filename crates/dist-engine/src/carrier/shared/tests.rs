//! Both ends of a link in one process, with references that make no sense and loans that are revoked.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::super::reactor::ReactorThread;
use super::*;

const LEN: usize = 16 << 10;
const HEADER: Header = Header { channel: 1, tag: 2, credit: 3, len: LEN as u32 };
const LENDER: Lender = (1, 0);
/// Where the first frame's reference lies in the link's memory.
const REFERENCE: u64 = 4096 + 32;

struct Pair {
    lender: SharedMemory,
    borrower: SharedMemory,
    memory: File,
    _reactor: ReactorThread,
}

impl Pair {
    fn new() -> Self {
        let (layout, reactor) = (Layout::new(LEN), ReactorThread::start().unwrap());
        let memory = ipc::shared_memory(layout.bytes() as u64).unwrap();
        // SAFETY: the memory is new and sealed, and one thread has both ends.
        let end = |side, doorbell: UnixStream| unsafe {
            doorbell.set_nonblocking(true).unwrap();
            SharedMemory::new(&memory, layout, side, doorbell, reactor.reactor(), &Arena::new(true)).unwrap()
        };
        let (lender, borrower) = UnixStream::pair().map(|(a, b)| (end(0, a), end(1, b))).unwrap();
        Self { lender, borrower, memory: memory.into(), _reactor: reactor }
    }

    /// The test keeps `piece` until the loan is over.
    fn lend(&mut self, piece: &[u8], buffer: &[u8]) {
        let within = buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len();
        // SAFETY: as above.
        let loan = unsafe { Loan::new(piece, LENDER, Some(within)) };
        assert_eq!(self.lender.send_loan(HEADER, &loan), Ok(true));
    }

    fn replace(&self, reference: Reference) {
        self.memory.write_at(reference.map(u64::to_ne_bytes).as_flattened(), REFERENCE).unwrap();
    }

    fn receive(&mut self, take: impl FnOnce(Payload<'_>)) -> Result<Delivery, Broken> {
        assert_eq!(self.borrower.peek(), Ok(Some(HEADER)));
        self.borrower.lend(HEADER, take)
    }
}

#[test]
fn a_reference_that_is_damaged_or_beyond_the_arena_is_an_error() {
    let size = 1 << 20;
    let at = |offset| Source::Arena { offset, is_writable: true }.encode(HEADER);
    let beyond = [size - LEN as u64 + 1, size, 1 << 40, u64::MAX].map(at);
    let damaged = [0, 1, 2].map(|word| std::array::from_fn(|other| at(0)[other] ^ (64 * u64::from(word == other))));
    let of_another_length = Source::Arena { offset: 0, is_writable: true }.encode(Header { len: 5000, ..HEADER });
    for reference in beyond.into_iter().chain(damaged).chain([of_another_length]) {
        let mut pair = Pair::new();
        let buffer = pair.lender.arena.alloc(size as usize).unwrap();
        pair.lend(&buffer[..LEN], &buffer);
        pair.replace(reference);
        assert!(matches!(pair.receive(|_| panic!("it was followed")), Err(Broken::Garbled(_))), "{reference:?}");
    }
}

#[test]
fn an_unreadable_address_or_another_process_with_the_same_id_is_refused_and_the_piece_is_staged() {
    let (buffer, token) = (vec![7; LEN], dist_core::process::process_token());
    for (address, token) in [(8, token), (u64::MAX, token), (buffer.as_ptr().addr() as u64, [token[0], 2])] {
        let mut pair = Pair::new();
        pair.lend(&buffer, &buffer);
        pair.replace(Source::Process { address, token }.encode(HEADER));
        assert_eq!(pair.receive(|_| panic!("it was followed")), Ok(Delivery::NotYet));
        assert_eq!((pair.borrower.peek(), pair.lender.settle(LENDER, false)), (Ok(None), Ok(true)));
        assert_eq!(pair.receive(|bytes| assert_eq!(*bytes, buffer)), Ok(Delivery::Whole));
    }
}

#[test]
fn a_background_thread_leaves_a_plain_buffer_for_its_lender_to_copy() {
    let (mut pair, buffer) = (Pair::new(), vec![7; LEN]);
    pair.lend(&buffer, &buffer);
    let park = move || (pair.receive(|_| panic!("it was followed")), pair);
    let (delivery, mut pair) = dist_core::process::spawn_service("test", park).unwrap().join().unwrap();
    assert_eq!((delivery, pair.lender.settle(LENDER, false)), (Ok(Delivery::NotYet), Ok(true)));
    assert_eq!(pair.receive(|bytes| assert_eq!(*bytes, buffer)), Ok(Delivery::Whole));
    pair.lend(&buffer, &buffer);
    assert!(pair.lender.has_open_loans());
}

#[test]
fn only_a_piece_whose_pages_hold_nothing_but_the_calls_buffer_is_writable() {
    let page = rustix::param::page_size();
    let size = 2 * page + LEN + 9;
    for (at, buffer, is_writable) in [
        (0, 0..LEN.next_multiple_of(page), true),
        (size - LEN, 0..size, true),
        (page + 1, 1..size, true),
        (1, 1..size, false),
        (size - LEN - 1, 0..size - 1, false),
    ] {
        let mut pair = Pair::new();
        let memory = pair.lender.arena.alloc(size).unwrap();
        pair.lend(&memory[at..][..LEN], &memory[buffer]);
        pair.receive(|bytes| assert_eq!(matches!(bytes, Payload::Writable(_)), is_writable, "{at}")).unwrap();
    }
}

#[test]
fn a_write_after_the_loan_is_revoked_reaches_nothing_and_the_rest_of_its_pages_stays() {
    let Pair { mut lender, mut borrower, .. } = Pair::new();
    let mut buffer = lender.arena.alloc(3 * LEN).unwrap();
    buffer.fill(1);
    let within = buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len();
    // SAFETY: the buffer outlives the loan.
    let loan = unsafe { Loan::new(&buffer[5000..][..LEN], LENDER, Some(within)) };
    assert_eq!((lender.send_loan(HEADER, &loan), borrower.peek()), (Ok(true), Ok(Some(HEADER))));
    let delivery = borrower.lend(HEADER, |payload| {
        let Payload::Writable(bytes) = payload else { panic!("it is not writable") };
        assert_eq!(lender.settle(LENDER, true), Ok(false));
        lender.revoke(LENDER);
        bytes.fill(9);
    });
    assert_eq!(delivery, Ok(Delivery::Revoked));
    assert!(buffer.iter().all(|&byte| byte == 1) && !lender.arena.contains(buffer[5000..].as_ptr().addr()));
}
