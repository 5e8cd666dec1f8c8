//! A call's buffers, addressed by [`Place`]. Every access is checked here, so that plans and the executor are safe code.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use dist_engine::MAX_PARTS;
use parking_lot::Mutex;

use crate::Element;
use crate::kernel::{Kernel, Operand, copy_around_cache};
use crate::plan::{PARTIAL_SLOTS, Place};

/// Elements that lie together.
#[derive(Clone, Copy)]
struct Region {
    start: *mut u8,
    len: usize,
}

impl Region {
    fn of<T>(elements: &mut [T]) -> Self {
        Self { start: elements.as_mut_ptr().cast(), len: elements.len() }
    }
}

/// Room to list the buffers of a many-buffer call, each with its offset in their concatenation.
#[derive(Default)]
pub(crate) struct Segments(Vec<(usize, Region)>);

// SAFETY: the pointers are followed only through the `Buffers` that wrote them, which borrows what they point to.
unsafe impl Send for Segments {}

/// The caller's memory.
pub(crate) struct Buffers<'a> {
    input: Region,
    output: Region,
    /// If not empty, these are the output.
    segments: &'a [(usize, Region)],
    element_size: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub(crate) fn new<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        let input = Region { start: input.as_ptr().cast_mut().cast(), len: input.len() };
        Self { input, output: Region::of(output), segments: &[], element_size: size_of::<T>(), borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn in_place<T: Element>(data: &'a mut [T]) -> Self {
        Self::new(&[], data)
    }

    /// An output that is the concatenation of `buffers`.
    pub(crate) fn many<T: Element>(buffers: &'a mut [&mut [T]], room: &'a mut Segments) -> Self {
        room.0.clear();
        let mut at = 0;
        for buffer in buffers.iter_mut().filter(|buffer| !buffer.is_empty()) {
            room.0.push((at, Region::of(buffer)));
            at += buffer.len();
        }
        Self { segments: &room.0, ..Self::in_place::<T>(&mut []) }
    }

    /// The size of the input or the output, whichever is larger.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        let output = self.segments.last().map_or(self.output.len, |(at, region)| at + region.len);
        output.max(self.input.len) * self.element_size
    }

    /// The address of the buffer that pieces are mostly sent from.
    pub(crate) fn source(&self) -> usize {
        let largest = self.segments.iter().map(|(_, region)| *region).max_by_key(|region| region.len);
        largest.unwrap_or(if self.input.len > 0 { self.input } else { self.output }).start.addr()
    }
}

/// A communicator's working memory: the slots for partial results, and one in which to prepare a piece for sending.
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    slot: usize,
}

const CACHE_LINE: usize = 64;

/// The last scratch that was dropped. Clearing a new one takes longer than a small collective, and some callers make a
/// communicator for each call.
static SPARE: Mutex<Vec<u8>> = Mutex::new(Vec::new());

impl Scratch {
    /// Pages that no plan touches are never made resident.
    pub(crate) fn new(max_piece: usize) -> Self {
        let (len, spare) = ((PARTIAL_SLOTS + 1) * max_piece + CACHE_LINE, std::mem::take(&mut *SPARE.lock()));
        Self { bytes: if spare.len() == len { spare } else { vec![0; len] }, slot: max_piece }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::mem::swap(&mut *SPARE.lock(), &mut self.bytes);
    }
}

/// Elements that a step reads.
#[derive(Clone, Copy)]
pub(crate) enum Elements<'a> {
    At(Place),
    Arrived { bytes: &'a [u8], is_partial: bool },
}

/// Everything that a plan can address, with the arithmetic that goes with its type.
pub(crate) struct Memory<'a> {
    buffers: &'a Buffers<'a>,
    kernel: &'a Kernel<'a>,
    partials: Region,
    /// Where the slot for sending starts, among the partial results.
    staging: usize,
    /// Writes to the output go around the cache.
    bypass_cache: bool,
}

impl<'a> Memory<'a> {
    #[inline]
    pub(crate) fn new(
        buffers: &'a mut Buffers<'_>,
        kernel: &'a Kernel<'a>,
        scratch: &'a mut Scratch,
        bypass_cache: bool,
    ) -> Self {
        assert_eq!(buffers.element_size, kernel.size(false));
        let padding = scratch.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let slot = scratch.slot >> kernel.size(true).trailing_zeros();
        let partials = Region { start: scratch.bytes[padding..].as_mut_ptr(), len: (PARTIAL_SLOTS + 1) * slot };
        Self { buffers, kernel, partials, staging: PARTIAL_SLOTS * slot, bypass_cache }
    }

    /// The bytes in `len` of the caller's elements, or of partial results.
    #[inline]
    pub(crate) fn bytes(&self, len: usize, is_partial: bool) -> usize {
        len * self.kernel.size(is_partial)
    }

    /// Calls `send` with the bytes of `len` elements, in the accumulator's type if `as_partial`.
    #[inline]
    pub(crate) fn with_parts<R>(
        &mut self,
        from: Place,
        len: usize,
        as_partial: bool,
        send: impl FnOnce(&[&[u8]]) -> R,
    ) -> R {
        if self.kernel.only_copies(as_partial, from.is_partial()) {
            let (bytes, count) = self.view(from, len);
            if count == len {
                return send(&[bytes]);
            }
        }
        let mut parts = [&[][..]; MAX_PARTS];
        let used = self.gather(from, len, as_partial, &mut parts);
        send(&parts[..used])
    }

    /// The bytes of `len` of the caller's elements and the addresses of their buffer, if they lie together.
    pub(crate) fn lendable(&self, from: Place, len: usize) -> Option<(*const [u8], Range<usize>)> {
        let ((source, count), region) = (self.locate(from, len), self.region(from, len).0);
        let buffer = region.start.addr()..region.start.addr() + self.bytes(region.len, false);
        (count == len && !from.is_partial())
            .then(|| (std::ptr::slice_from_raw_parts(source.start, self.bytes(len, false)), buffer))
    }

    /// Lists the separate runs that hold some elements. Too many of them, or any that need widening, are copied.
    #[inline(never)]
    fn gather<'s>(&'s mut self, from: Place, len: usize, as_partial: bool, parts: &mut [&'s [u8]]) -> usize {
        let only_copies = self.kernel.only_copies(as_partial, from.is_partial());
        let runs = || {
            let next = |&done: &usize| (done < len).then(|| done + self.locate(from.after(done), len - done).1);
            std::iter::successors(Some(0), next).skip(1)
        };
        if only_copies && runs().nth(parts.len()).is_none() {
            let (mut used, mut done) = (0, 0);
            while done < len {
                let (bytes, count) = self.view(from.after(done), len - done);
                (parts[used], used, done) = (bytes, used + 1, done + count);
            }
            return used;
        }
        let staging = Operand { is_partial: as_partial, ..self.locate(Place::Partial(self.staging), len).0 };
        let mut done = 0;
        while done < len {
            let (source, count) = self.locate(from.after(done), len - done);
            let target = Operand { start: staging.start.wrapping_add(self.bytes(done, as_partial)), ..staging };
            assert!(self.are_apart(target, source, count));
            // SAFETY: `locate` vouches for both: `len` partial results take no less room than `len` of either kind.
            unsafe { self.kernel.set(target, source, count) };
            done += count;
        }
        // SAFETY: as above; nothing else can write while `self` is borrowed.
        parts[0] = unsafe { slice::from_raw_parts(staging.start, self.bytes(len, as_partial)) };
        1
    }

    /// The bytes at `into`, if `len` arriving elements can be written straight there.
    #[inline]
    pub(crate) fn landing(&mut self, into: Place, len: usize, from_partial: bool) -> Option<&mut [u8]> {
        let (target, count) = self.writable(into, len);
        (count == len && !self.bypass_cache && self.kernel.only_copies(into.is_partial(), from_partial)).then(|| {
            // SAFETY: `writable` vouches for the bytes, any bits are a valid element, and `self` stays borrowed.
            unsafe { slice::from_raw_parts_mut(target.start, self.bytes(len, into.is_partial())) }
        })
    }

    /// `into = from`.
    #[inline(always)]
    pub(crate) fn set(&mut self, into: Place, from: Elements<'_>, len: usize) {
        let mut done = 0;
        while done < len {
            let (target, count) = self.writable(into.after(done), len - done);
            let (source, count) = self.readable(from, done, count);
            assert!(self.are_apart(target, source, count));
            // SAFETY: both were located for at least `count` elements, and they are apart.
            unsafe {
                if self.bypass_cache && !target.is_partial && !source.is_partial {
                    copy_around_cache(source.start, target.start, self.bytes(count, false));
                } else {
                    self.kernel.set(target, source, count);
                }
            }
            done += count;
        }
    }

    /// `into = left op right`.
    #[inline(always)]
    pub(crate) fn fold(&mut self, into: Place, left: Elements<'_>, right: Elements<'_>, len: usize) {
        let mut done = 0;
        while done < len {
            let (target, count) = self.writable(into.after(done), len - done);
            let (first, count) = self.readable(left, done, count);
            let (second, count) = self.readable(right, done, count);
            let is_sound = |elements, operand| match elements {
                Elements::At(place) => place == into || self.are_apart(target, operand, count),
                Elements::Arrived { .. } => true,
            };
            assert!(is_sound(left, first) && is_sound(right, second));
            // SAFETY: all were located for at least `count` elements. An operand in our memory is the target or apart
            // from it, and a shared slice from elsewhere cannot overlap memory that we borrow uniquely.
            unsafe {
                if self.bypass_cache && !target.is_partial {
                    self.kernel.fold_around_cache(target, first, second, count);
                } else {
                    self.kernel.fold(target, first, second, count);
                }
            }
            done += count;
        }
    }

    /// Folds a peer's elements with those of the output at `at`, and leaves the result in both.
    pub(crate) fn fold_to_both(&mut self, mut at: usize, mut theirs: &mut [u8], is_theirs_left: bool) {
        while !theirs.is_empty() {
            let (ours, count) = self.writable(Place::Output(at), theirs.len() / self.bytes(1, false));
            let (part, rest) = theirs.split_at_mut(self.bytes(count, false));
            let other = Operand { start: part.as_mut_ptr(), is_partial: false };
            let (left, right) = if is_theirs_left { (other, ours) } else { (ours, other) };
            // SAFETY: both hold `count` elements, and two unique borrows do not overlap.
            unsafe { self.kernel.fold_to_both(left, right, count) };
            (at, theirs) = (at + count, rest);
        }
    }

    #[inline]
    fn are_apart(&self, a: Operand, b: Operand, len: usize) -> bool {
        let end = |operand: Operand| operand.start.addr() + self.bytes(len, operand.is_partial);
        end(a) <= b.start.addr() || end(b) <= a.start.addr()
    }

    /// The bytes at `from`, and how many of `len` elements they hold.
    #[inline]
    fn view(&self, from: Place, len: usize) -> (&[u8], usize) {
        let (source, count) = self.locate(from, len);
        // SAFETY: `locate` vouches for the bytes, and nothing can write them while `self` is borrowed.
        (unsafe { slice::from_raw_parts(source.start, self.bytes(count, source.is_partial)) }, count)
    }

    #[inline(always)]
    fn readable(&self, elements: Elements<'_>, skip: usize, len: usize) -> (Operand, usize) {
        match elements {
            Elements::At(place) => self.locate(place.after(skip), len),
            Elements::Arrived { bytes, is_partial } => {
                let bytes = &bytes[self.bytes(skip, is_partial)..self.bytes(skip + len, is_partial)];
                (Operand { start: bytes.as_ptr().cast_mut(), is_partial }, len)
            }
        }
    }

    #[inline(always)]
    fn writable(&self, place: Place, len: usize) -> (Operand, usize) {
        assert!(!matches!(place, Place::Input(_)));
        self.locate(place, len)
    }

    /// The start of `place`, and how many of `len` elements lie together there: all, unless a segment ends first.
    #[inline(always)]
    fn locate(&self, place: Place, len: usize) -> (Operand, usize) {
        let (region, at, len) = self.region(place, len);
        assert!(at <= region.len && len <= region.len - at);
        let is_partial = place.is_partial();
        (Operand { start: region.start.wrapping_add(self.bytes(at, is_partial)), is_partial }, len)
    }

    /// The region that holds `place`, where in it that is, and how many of `len` elements to look for there.
    #[inline(always)]
    fn region(&self, place: Place, len: usize) -> (Region, usize, usize) {
        match place {
            Place::Input(at) => (self.buffers.input, at, len),
            Place::Partial(at) => (self.partials, at, len),
            Place::Output(at) if self.buffers.segments.is_empty() => (self.buffers.output, at, len),
            Place::Output(at) => self.segment(at, len),
        }
    }

    #[inline(never)]
    fn segment(&self, at: usize, len: usize) -> (Region, usize, usize) {
        let segments = self.buffers.segments;
        let (start, region) = segments[segments.partition_point(|&(start, _)| start <= at) - 1];
        // Past the last segment, ask for too much rather than for nothing.
        (region, at - start, len.min(region.len.saturating_sub(at - start).max(1)))
    }
}
