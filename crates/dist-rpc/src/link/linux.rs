//! What only Linux offers.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

const HUGE_PAGE: usize = 2 << 20;

/// Asks for huge pages beneath memory that is about to be filled: one fault then does the work of 512.
pub(super) fn prefer_huge_pages<T>(memory: &mut [MaybeUninit<T>]) {
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let len = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and this advice changes neither its contents nor its protection.
        // A refusal only costs speed.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}
