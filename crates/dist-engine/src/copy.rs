//! Copying pieces without the slow case of `memcpy`.
//!
//! glibc copies from about 2 KiB up to the size of a cache with `rep movsb`. On AMD's Zen 3 that is 17 times slower if
//! the target lies a few bytes after the source within a page. That is the usual case here: shared blocks start on a
//! page, and a large allocation starts 16 bytes into one.
#![allow(unsafe_code)]

use std::ptr;

/// The most that `memcpy` moves with vector instructions on every processor.
const SHORT: usize = 2048;

#[inline]
fn is_slow(from: *const u8, into: *const u8, len: usize) -> bool {
    len > SHORT && (1..64).contains(&(into.addr().wrapping_sub(from.addr()) % 4096))
}

/// Like [`ptr::copy_nonoverlapping`].
///
/// # Safety
/// As for that function.
#[inline]
pub unsafe fn copy_raw(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        if is_slow(from, into, len) { in_steps(from, into, len) } else { ptr::copy_nonoverlapping(from, into, len) }
    }
}

#[inline(never)]
unsafe fn in_steps(from: *const u8, into: *mut u8, len: usize) {
    // The compiler must not join the steps again.
    let step = std::hint::black_box(SHORT);
    for at in (0..len).step_by(step) {
        // SAFETY: the range lies within what the caller of `copy_raw` promised.
        unsafe { ptr::copy_nonoverlapping(from.add(at), into.add(at), step.min(len - at)) };
    }
}

/// Like `into.copy_from_slice(from)`.
#[inline]
pub(crate) fn copy(from: &[u8], into: &mut [u8]) {
    assert_eq!(from.len(), into.len());
    // SAFETY: both have that length, and a unique borrow overlaps nothing.
    unsafe { copy_raw(from.as_ptr(), into.as_mut_ptr(), from.len()) };
}

/// Like `list.extend_from_slice(bytes)`.
#[inline]
pub fn append(list: &mut Vec<u8>, bytes: &[u8]) {
    list.reserve(bytes.len());
    // SAFETY: there is room for the bytes, which a unique borrow cannot overlap, and they are written before they count.
    unsafe {
        copy_raw(bytes.as_ptr(), list.as_mut_ptr().add(list.len()), bytes.len());
        list.set_len(list.len() + bytes.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_every_distance() {
        const APART: usize = 2 * 4096;
        for (distance, len) in
            (0..70).flat_map(|distance| [0, SHORT, SHORT + 1, 3 * SHORT - 5].map(|len| (distance, len)))
        {
            let mut memory: Vec<u8> = (0..2 * APART).map(|at| (at % 251) as u8).collect();
            let mut expected = memory.clone();
            expected.copy_within(..len, APART + distance);
            let (from, into) = memory.split_at_mut(APART + distance);
            copy(&from[..len], &mut into[..len]);
            assert!(memory == expected, "{len} bytes at a distance of {distance}");
        }
    }
}
