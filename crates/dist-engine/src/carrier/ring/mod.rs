//! The protocol between two ranks over shared memory: a ring of slots in each direction, and one pool of blocks.
//!
//! A slot holds a header and, for a small frame, the payload. Its first word, written last, carries the frame's
//! number, so the reader polls the very cache line that brings the data.
//!
//! A larger payload travels in a block, and **the block changes owner with it**. The reader keeps the block and
//! fills it for its own next frame. Its cache holds those lines by then, so a byte costs one transfer between cores
//! instead of two. A side that only reads returns the blocks that it has too many of.
//!
//! A payload may also stay in its sender's buffer: see `loans`.
//!
//! Nothing that the peer wrote is used as an index or a length before it has been checked.
#![allow(unsafe_code)]

mod loans;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

pub(super) use self::loans::{Claim, Reference, Status, Ticket};
use self::loans::{DECLINED, REFUSED, STAGED, STAGING};
use super::pipe::Readiness;
use super::region::{AtomicU64, INLINE_BYTES, Layout, Place, Region, SMALL_BYTES, fence};
use super::{Broken, Header, Payload};

/// A side's word: how many frames it has consumed, published every quarter of a ring.
const CONSUMED: usize = 0;
/// A side's word: a bit for each block that has been returned to it.
const RETURNED: usize = 1;
/// A side's word: what it is asleep for, as `WANTS_FRAME` and `WANTS_ROOM`.
const ASLEEP: usize = 2;
const WANTS_FRAME: u64 = 1;
const WANTS_ROOM: u64 = 2;
/// In place of a block's number: the payload is in the slot.
const INLINE: u8 = u8::MAX;

/// A slot's first word.
#[derive(Clone, Copy)]
struct Mark {
    /// Bits 0 to 31: the frame's number, from 1.
    number: u32,
    /// Bits 32 to 51.
    len: u32,
    /// Bits 52 to 55, in fours: how far into a large block the payload starts.
    skew: u8,
    /// Bits 56 to 63.
    block: u8,
}

impl Mark {
    fn pack(self) -> u64 {
        u64::from(self.number)
            | u64::from(self.len) << 32
            | u64::from(self.skew / 4) << 52
            | u64::from(self.block) << 56
    }

    fn unpack(word: u64) -> Self {
        let (len, skew) = ((word >> 32) as u32 & 0xf_ffff, (word >> 52 & 15) as u8 * 4);
        Self { number: word as u32, len, skew, block: (word >> 56) as u8 }
    }
}

/// A copy is a fifth faster between the same places in a cache line, and most large buffers start at the same place.
#[inline]
fn skew_for(address: usize) -> u8 {
    address as u8 & 60
}

/// The blocks of one size that this side owns, the most recently read one last.
struct Pool {
    free: Vec<u8>,
    /// One more than this goes back to the peer, which so always has some in reach.
    keep: usize,
}

/// One side's end of the protocol. Where a method gives `true` for "ring", the peer is asleep and must be woken.
pub(super) struct Ring {
    region: Region,
    layout: Layout,
    side: usize,
    sent: u32,
    /// What the peer had consumed when last asked.
    known_consumed: u32,
    consumed: u32,
    /// The checked mark of the frame that `peek` gave, until it is consumed.
    next: Option<Mark>,
    next_is_loan: bool,
    /// The mark of the last frame that was lent, while its block still has what the reader left in it.
    last_read: Option<Mark>,
    /// Small blocks, then large ones.
    pools: [Pool; 2],
    /// A bit for each block in `pools`.
    owned: u64,
}

impl Ring {
    /// # Safety
    /// The memory is zeroed at first, and its only other user is one ring with this layout and the other `side`.
    pub(super) unsafe fn new(region: Region, layout: Layout, side: usize) -> Self {
        let pool = |first: usize, count: usize| {
            let mut free = Vec::with_capacity(count);
            free.extend((first..first + count).skip(side * count / 2).take(count / 2).map(|block| block as u8));
            Pool { free, keep: count / 2 + count / 8 }
        };
        let pools = [pool(0, layout.small_blocks), pool(layout.small_blocks, layout.large_blocks)];
        let owned = pools.iter().flat_map(|pool| &pool.free).map(|block| 1 << block).sum();
        Self {
            region,
            layout,
            side,
            sent: 0,
            known_consumed: 0,
            consumed: 0,
            next: None,
            next_is_loan: false,
            last_read: None,
            pools,
            owned,
        }
    }

    /// Gives `None` if there is no room, else whether to ring.
    #[inline(always)]
    pub(super) fn send(&mut self, header: Header, parts: &[&[u8]]) -> Result<Option<bool>, Broken> {
        if !self.has_slot()? {
            return Ok(None);
        }
        let (block, skew) = match header.len as usize {
            ..=INLINE_BYTES => (Some(INLINE), 0),
            len if len <= SMALL_BYTES => (self.take_block(0)?, 0),
            _ => (self.take_block(1)?, skew_for(parts[0].as_ptr().addr())),
        };
        let Some(block) = block else { return Ok(None) };
        let mark = self.next_mark(header, block, skew);
        // SAFETY: the peer has consumed this slot, or this side owns the block. `publish` hands either over.
        unsafe { self.region.write(self.place(self.side, mark), parts) };
        Ok(Some(self.publish(header, mark, STAGED)))
    }

    #[inline(always)]
    fn next_mark(&self, header: Header, block: u8, skew: u8) -> Mark {
        Mark { number: self.sent.wrapping_add(1), len: header.len, skew, block }
    }

    /// Where the payload of a frame of `side`'s lies.
    #[inline(always)]
    fn place(&self, side: usize, Mark { number, skew, block, .. }: Mark) -> Place {
        match block {
            INLINE => Place::Inline { side, slot: self.slot_of(number.wrapping_sub(1)) },
            _ => Place::Block { block: block.into(), skew: skew.into() },
        }
    }

    /// Sends the block that came with `frame`, as it is. Gives `None` if it is gone or there is no room.
    pub(super) fn send_back(&mut self, header: Header, frame: u32) -> Result<Option<bool>, Broken> {
        let Some(Mark { block, skew, .. }) =
            self.last_read.filter(|mark| mark.number == frame && mark.len == header.len)
        else {
            return Ok(None);
        };
        if !self.has_slot()? || self.pool_of(block).free.pop_if(|last| *last == block).is_none() {
            return Ok(None);
        }
        (self.owned, self.last_read) = (self.owned & !(1 << block), None);
        Ok(Some(self.publish(header, self.next_mark(header, block, skew), STAGED)))
    }

    /// Gives whether to ring.
    #[inline(always)]
    fn publish(&mut self, header: Header, frame: Mark, state: u32) -> bool {
        let slot = self.slot_of(self.sent);
        self.sent = self.sent.wrapping_add(1);
        let [mark, channel, tag, credit] = self.region.slot_words(self.side, slot);
        channel.store(header.channel, Relaxed);
        tag.store(header.tag, Relaxed);
        credit.store(u64::from(state) << 32 | u64::from(header.credit), Relaxed);
        mark.store(frame.pack(), Release);
        // The fence that follows waits until this slot's line has come, so other lines may as well come with it: the
        // likely answer, and a slot to be written soon that the peer is not polling yet.
        self.region.prefetch(1 - self.side, self.next_slot(), false);
        self.region.prefetch(self.side, (slot + 3) & (self.layout.slots - 1), true);
        self.peer_sleeps_for(WANTS_FRAME)
    }

    #[inline(always)]
    pub(super) fn peek(&mut self) -> Result<Option<Header>, Broken> {
        let [mark, channel, tag, credit] = self.region.slot_words(1 - self.side, self.next_slot());
        let mark = Mark::unpack(mark.load(Acquire));
        if mark.number != self.consumed.wrapping_add(1) {
            return Ok(None);
        }
        let block = usize::from(mark.block);
        let room = match mark.block {
            INLINE => INLINE_BYTES,
            _ if block < self.blocks() && self.owned & 1 << block == 0 => self.layout.block_bytes(block),
            _ => return Err(Broken::Garbled("a frame is in a block that is not its sender's")),
        };
        if mark.len as usize > room || mark.skew > 0 && block < self.layout.small_blocks {
            return Err(Broken::Garbled("a frame is too long"));
        }
        let word = credit.load(Acquire);
        let (credit, state) = (word as u32, (word >> 32) as u32);
        match state {
            STAGED => {}
            _ if !(self.layout.small_blocks..self.blocks()).contains(&block) => {
                return Err(Broken::Garbled("a loan has no block"));
            }
            REFUSED | DECLINED | STAGING => return Ok(None),
            _ => {}
        }
        (self.next, self.next_is_loan) = (Some(mark), state != STAGED);
        Ok(Some(Header { channel: channel.load(Relaxed), tag: tag.load(Relaxed), credit, len: mark.len }))
    }

    /// Lends and consumes the frame that `peek` has just given, which is no loan. Gives whether to ring.
    #[inline]
    pub(super) fn lend(&mut self, take: impl FnOnce(Payload<'_>)) -> Result<bool, Broken> {
        let mark @ Mark { number, len, block, .. } =
            self.next.take().expect("a frame is lent once, after it is peeked");
        let place = self.place(1 - self.side, mark);
        self.last_read = (block != INLINE).then_some(mark);
        let take = |bytes: &mut [u8]| {
            take(if block == INLINE { Payload::ReadOnly(bytes) } else { Payload::InBlock(bytes, number) })
        };
        // SAFETY: the peer handed the place over with the mark that `peek` saw, and gets it back only below.
        unsafe { self.region.lend(place, len as usize, take) };
        Ok(self.consume(block)? && self.peer_sleeps_for(WANTS_ROOM))
    }

    /// Gives whether that made room for the peer.
    #[inline(always)]
    fn consume(&mut self, block: u8) -> Result<bool, Broken> {
        self.consumed = self.consumed.wrapping_add(1);
        let mut made_room = block != INLINE && self.keep_block(block)?;
        if self.consumed as usize & (self.layout.slots.div_ceil(4) - 1) == 0 {
            self.word(CONSUMED).store(self.consumed.into(), Release);
            made_room = true;
        }
        Ok(made_room)
    }

    pub(super) fn max_piece(&self) -> usize {
        self.layout.large_bytes
    }

    pub(super) fn frames(&self) -> [u32; 2] {
        [self.sent, self.consumed]
    }

    /// Asks the peer to ring at the next change. The change may have come already, so the caller must look again.
    pub(super) fn announce_sleep(&mut self, ready: Readiness) {
        self.word(ASLEEP).fetch_or(if ready == Readiness::Readable { WANTS_FRAME } else { WANTS_ROOM }, Relaxed);
        fence(SeqCst);
    }

    /// Whether anything has changed since `peek` or `send` failed.
    pub(super) fn may_be(&mut self, ready: Readiness) -> bool {
        match ready {
            Readiness::Readable => self.peek() != Ok(None),
            Readiness::Writable if self.sent.wrapping_sub(self.known_consumed) as usize == self.layout.slots => {
                self.peer_word(CONSUMED).load(Relaxed) != u64::from(self.known_consumed)
            }
            Readiness::Writable => self.word(RETURNED).load(Relaxed) != 0,
        }
    }

    #[inline]
    fn peer_sleeps_for(&self, wanted: u64) -> bool {
        // With the fence in `announce_sleep`: either the peer sees the change, or this side sees it asleep.
        fence(SeqCst);
        let asleep = self.peer_word(ASLEEP);
        asleep.load(Relaxed) & wanted != 0 && asleep.fetch_and(!wanted, Relaxed) & wanted != 0
    }

    #[inline]
    fn has_slot(&mut self) -> Result<bool, Broken> {
        if self.sent.wrapping_sub(self.known_consumed) as usize == self.layout.slots {
            let consumed = self.peer_word(CONSUMED).load(Acquire);
            if consumed > u32::MAX.into() || self.sent.wrapping_sub(consumed as u32) as usize > self.layout.slots {
                return Err(Broken::Garbled("it consumed frames that were never sent"));
            }
            self.known_consumed = consumed as u32;
        }
        Ok((self.sent.wrapping_sub(self.known_consumed) as usize) < self.layout.slots)
    }

    fn take_block(&mut self, pool: usize) -> Result<Option<u8>, Broken> {
        self.last_read = None;
        if self.pools[pool].free.is_empty() {
            self.collect_returned()?;
        }
        Ok(self.pools[pool].free.pop().inspect(|block| self.owned &= !(1 << block)))
    }

    /// Gives whether blocks went back to the peer.
    fn keep_block(&mut self, block: u8) -> Result<bool, Broken> {
        // Returned blocks count too, or this side could come to own them all.
        self.owned |= 1 << block;
        self.collect_returned()?;
        let pool = self.pool_of(block);
        pool.free.push(block);
        if pool.free.len() <= pool.keep {
            return Ok(false);
        }
        let surplus: u64 = pool.free.drain(pool.keep..).map(|block| 1 << block).sum();
        (self.owned, self.last_read) = (self.owned & !surplus, None);
        self.peer_word(RETURNED).fetch_or(surplus, AcqRel);
        Ok(true)
    }

    fn collect_returned(&mut self) -> Result<(), Broken> {
        if self.word(RETURNED).load(Relaxed) == 0 {
            return Ok(());
        }
        let mut returned = self.word(RETURNED).swap(0, AcqRel);
        if returned & self.owned != 0 || returned.checked_shr(self.blocks() as u32).unwrap_or(0) != 0 {
            return Err(Broken::Garbled("it returned a block that it does not own"));
        }
        self.owned |= returned;
        while returned != 0 {
            let block = returned.trailing_zeros() as u8;
            self.pool_of(block).free.push(block);
            returned &= returned - 1;
        }
        Ok(())
    }

    fn pool_of(&mut self, block: u8) -> &mut Pool {
        &mut self.pools[usize::from(usize::from(block) >= self.layout.small_blocks)]
    }

    fn blocks(&self) -> usize {
        self.layout.small_blocks + self.layout.large_blocks
    }

    fn next_slot(&self) -> usize {
        self.slot_of(self.consumed)
    }

    /// The slot of the frame that has this many before it.
    fn slot_of(&self, frames: u32) -> usize {
        frames as usize & (self.layout.slots - 1)
    }

    fn word(&self, word: usize) -> &AtomicU64 {
        self.region.side_word(self.side, word)
    }

    fn peer_word(&self, word: usize) -> &AtomicU64 {
        self.region.side_word(1 - self.side, word)
    }
}

#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(all(test, not(loom)))]
mod tests;
