//! A copy whose stores go around the cache. That spares reading each line before it is overwritten, and keeps an output
//! that could not stay in the cache anyway from pushing out what can.

use std::ptr;

/// Like [`ptr::copy_nonoverlapping`], which it falls back to on processors where it has not been measured to pay.
///
/// # Safety
/// As for that function.
pub(crate) unsafe fn copy_around_cache(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: the caller's promise is passed on, and the processor has the feature.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("avx") {
            return avx(from, into, len);
        }
        ptr::copy_nonoverlapping(from, into, len);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn avx(from: *const u8, into: *mut u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;
    /// The processor's own prefetching stops at the end of each page.
    const AHEAD: usize = 2048;

    let start = (into.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - start) % LINE;
    // SAFETY: all accesses are below `len`, but for prefetches, which cannot fault. The streaming stores are aligned,
    // and fenced before anything else touches their bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, into, start);
        for at in (start..end).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(at + AHEAD).cast());
            let halves = [_mm256_loadu_si256(from.add(at).cast()), _mm256_loadu_si256(from.add(at + LINE / 2).cast())];
            _mm256_stream_si256(into.add(at).cast(), halves[0]);
            _mm256_stream_si256(into.add(at + LINE / 2).cast(), halves[1]);
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(from.add(end), into.add(end), len - end);
    }
}
