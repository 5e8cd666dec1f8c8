//! The memory that two ranks share, and the only code that touches it.
//!
//! ```text
//! | side 0's words | side 1's words | side 0's slots | side 1's slots | small blocks | large blocks |
//! ```
//!
//! Every accessor checks its index, so nothing that the peer writes can lead outside the mapping. Who may touch which
//! payload when is the business of `ring`, so the functions that do are `unsafe`: another mapping of the memory can
//! write to it whatever this one has borrowed.
#![allow(unsafe_code)]

#[cfg(loom)]
pub(super) use model::*;
#[cfg(not(loom))]
pub(super) use real::*;

/// The words in front of a slot's inline bytes.
pub(super) const SLOT_WORDS: usize = 4;
/// The words of one side, each on cache lines of its own.
pub(super) const SIDE_WORDS: usize = 3;
const SLOT_BYTES: usize = 256;
/// The most payload that travels in a slot itself.
pub(super) const INLINE_BYTES: usize = SLOT_BYTES - SLOT_WORDS * 8;
pub(super) const SMALL_BYTES: usize = 4096;
pub(super) const LARGE_BLOCKS: usize = 16;
const PAGE: usize = 4096;

/// How the memory of one link is divided. Both ends derive it from the same facts.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Slots in each direction; a power of two.
    pub(super) slots: usize,
    /// Blocks are numbered small ones first, and there are at most 64.
    pub(super) small_blocks: usize,
    pub(super) large_blocks: usize,
    pub(super) large_bytes: usize,
}

impl Layout {
    pub fn new(max_piece: usize) -> Self {
        Self { slots: 128, small_blocks: 48, large_blocks: LARGE_BLOCKS, large_bytes: max_piece }
    }

    pub fn bytes(&self) -> usize {
        self.block_offset(self.small_blocks + self.large_blocks)
    }

    pub(super) fn block_bytes(&self, block: usize) -> usize {
        if block < self.small_blocks { SMALL_BYTES } else { self.large_bytes }
    }

    /// A large block has a page to spare, for its skew.
    fn block_offset(&self, block: usize) -> usize {
        let small = block.min(self.small_blocks);
        PAGE + 2 * self.slots * SLOT_BYTES + small * SMALL_BYTES + (block - small) * (self.large_bytes + PAGE)
    }
}

/// Where a payload lies.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Inline {
        side: usize,
        slot: usize,
    },
    /// The payload starts `skew` bytes in, which for a small block is 0.
    Block {
        block: usize,
        #[cfg_attr(loom, expect(dead_code, reason = "the model has one cell for a block"))]
        skew: usize,
    },
}

#[cfg(not(loom))]
mod real {
    use std::io;
    use std::os::fd::OwnedFd;
    pub(in crate::carrier) use std::sync::atomic::{AtomicU64, fence};

    use memmap2::{MmapOptions, MmapRaw};

    use super::{INLINE_BYTES, Layout, PAGE, Place, SIDE_WORDS, SLOT_BYTES, SLOT_WORDS};
    use crate::copy::copy_raw;

    pub(in crate::carrier) struct Region {
        map: MmapRaw,
        layout: Layout,
    }

    impl Region {
        /// # Safety
        /// `memory` cannot shrink, and all others who map it use its words as atomics only.
        pub(in crate::carrier) unsafe fn map(memory: &OwnedFd, layout: Layout) -> io::Result<Self> {
            if rustix::fs::fstat(memory)?.st_size as u64 != layout.bytes() as u64 {
                return Err(io::Error::other("the shared memory has the wrong size"));
            }
            Ok(Self { map: MmapOptions::new().len(layout.bytes()).map_raw(memory)?, layout })
        }

        #[inline]
        pub(in crate::carrier) fn side_word(&self, side: usize, word: usize) -> &AtomicU64 {
            assert!(side < 2 && word < SIDE_WORDS);
            // SAFETY: the offset is aligned and inside the first page, whose bytes are only ever used as atomics.
            unsafe { &*self.map.as_ptr().add((side * SIDE_WORDS + word) * 128).cast() }
        }

        #[inline]
        pub(in crate::carrier) fn slot_words(&self, side: usize, slot: usize) -> &[AtomicU64; SLOT_WORDS] {
            // SAFETY: the offset is that of a slot, whose first words are aligned and only ever used as atomics.
            unsafe { &*self.map.as_ptr().add(self.slot_offset(side, slot)).cast() }
        }

        /// # Safety
        /// No other mapping reads or writes the place until this returns.
        #[inline]
        pub(in crate::carrier) unsafe fn write(&mut self, place: Place, parts: &[&[u8]]) {
            let (mut offset, mut room) = self.locate(place);
            for part in parts {
                assert!(part.len() <= room);
                // SAFETY: the range lies inside the place, and `&mut self` rules out a slice lent from this mapping.
                unsafe { copy_raw(part.as_ptr(), self.map.as_mut_ptr().add(offset), part.len()) };
                (offset, room) = (offset + part.len(), room - part.len());
            }
        }

        /// # Safety
        /// No other mapping reads or writes the place until this returns.
        #[inline]
        pub(in crate::carrier) unsafe fn lend<R>(
            &mut self,
            place: Place,
            len: usize,
            work: impl FnOnce(&mut [u8]) -> R,
        ) -> R {
            let (offset, room) = self.locate(place);
            assert!(len <= room);
            // SAFETY: as for `write`.
            work(unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(offset), len) })
        }

        /// Starts to fetch a slot's first two cache lines, which hold all of a frame of up to 96 bytes.
        #[inline]
        pub(in crate::carrier) fn prefetch(&self, side: usize, slot: usize, for_writing: bool) {
            let start = self.map.as_ptr().wrapping_add(self.slot_offset(side, slot));
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch changes no memory and never faults. Processors without `prefetchw` ignore it.
            unsafe {
                use std::arch::asm;
                match for_writing {
                    true => {
                        asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) start, options(nostack, preserves_flags))
                    }
                    false => {
                        asm!("prefetcht0 [{0}]", "prefetcht0 [{0} + 64]", in(reg) start, options(nostack, preserves_flags))
                    }
                }
            }
            let _ = (start, for_writing);
        }

        #[inline]
        fn slot_offset(&self, side: usize, slot: usize) -> usize {
            assert!(side < 2 && slot < self.layout.slots);
            PAGE + (side * self.layout.slots + slot) * SLOT_BYTES
        }

        /// The offset and size of a place.
        #[inline]
        fn locate(&self, place: Place) -> (usize, usize) {
            match place {
                Place::Inline { side, slot } => (self.slot_offset(side, slot) + SLOT_WORDS * 8, INLINE_BYTES),
                Place::Block { block, skew } => {
                    let Layout { small_blocks, large_blocks, .. } = self.layout;
                    assert!(
                        block < small_blocks + large_blocks && (skew == 0 || block >= small_blocks && skew <= PAGE)
                    );
                    (self.layout.block_offset(block) + skew, self.layout.block_bytes(block))
                }
            }
        }
    }
}

/// The same interface over loom's cells, which report any access that the ring fails to order.
#[cfg(loom)]
mod model {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::sync::Arc;

    use loom::cell::UnsafeCell;
    pub(in crate::carrier) use loom::sync::atomic::{AtomicU64, fence};

    use super::{Layout, Place, SIDE_WORDS, SLOT_WORDS};

    #[derive(Clone)]
    pub(in crate::carrier) struct Region(Arc<Cells>);

    struct Cells {
        layout: Layout,
        sides: [[AtomicU64; SIDE_WORDS]; 2],
        slots: Vec<[AtomicU64; SLOT_WORDS]>,
        places: Vec<UnsafeCell<Vec<u8>>>,
    }

    // SAFETY: loom runs one thread at a time, and fails the test on any unordered access to a cell.
    unsafe impl Sync for Cells {}

    impl Region {
        pub(in crate::carrier) unsafe fn map(_: &OwnedFd, _: Layout) -> io::Result<Self> {
            Err(io::Error::other("a loom build maps no memory"))
        }

        pub(in crate::carrier) fn model(layout: Layout) -> Self {
            let places = 2 * layout.slots + layout.small_blocks + layout.large_blocks;
            Self(Arc::new(Cells {
                layout,
                sides: Default::default(),
                slots: (0..2 * layout.slots).map(|_| Default::default()).collect(),
                places: (0..places).map(|_| UnsafeCell::default()).collect(),
            }))
        }

        pub(in crate::carrier) fn side_word(&self, side: usize, word: usize) -> &AtomicU64 {
            &self.0.sides[side][word]
        }

        pub(in crate::carrier) fn slot_words(&self, side: usize, slot: usize) -> &[AtomicU64; SLOT_WORDS] {
            &self.0.slots[side * self.0.layout.slots + slot]
        }

        pub(in crate::carrier) unsafe fn write(&mut self, place: Place, parts: &[&[u8]]) {
            // SAFETY: loom checks that the access is exclusive.
            self.cell(place).with_mut(|bytes| unsafe { *bytes = parts.concat() });
        }

        pub(in crate::carrier) unsafe fn lend<R>(
            &mut self,
            place: Place,
            len: usize,
            work: impl FnOnce(&mut [u8]) -> R,
        ) -> R {
            self.cell(place).with_mut(|bytes| {
                // SAFETY: loom checks that the access is exclusive.
                let bytes = unsafe { &mut *bytes };
                bytes.resize(len, 0);
                work(bytes)
            })
        }

        pub(in crate::carrier) fn prefetch(&self, _: usize, _: usize, _: bool) {}

        fn cell(&self, place: Place) -> &UnsafeCell<Vec<u8>> {
            let slots = self.0.layout.slots;
            match place {
                Place::Inline { side, slot } => &self.0.places[side * slots + slot],
                Place::Block { block, .. } => &self.0.places[2 * slots + block],
            }
        }
    }
}
