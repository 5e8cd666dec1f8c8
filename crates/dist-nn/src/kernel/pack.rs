//! Copying a part of a matrix into the order in which a product reads it, as `f32`.

use pulp::Simd;

use super::matrix::prefetch;
use super::{Floats, Matrix};

/// The columns of the right factor whose sums fit in the registers.
pub(super) const fn panel_width<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// Packs `source` as panels of [`panel_width`] columns, one after the other. The last is padded to whole vectors.
#[inline(always)]
pub(super) fn pack_panels<S: Simd>(panels: &mut [f32], source: Matrix) {
    let (width, (rows, columns)) = (panel_width::<S>(), source.size);
    let mut done = 0;
    if source.strides.1 == 1 {
        // Along the rows, as they lie in memory. Down the columns each step would wait for it.
        done = columns / width * width;
        for row in 0..rows {
            let start = row * source.strides.0;
            source.values.skip(start + 4 * source.strides.0).prefetch(columns);
            for first in (0..done).step_by(width) {
                source.values.widen(start + first, &mut panels[first * rows + row * width..][..width]);
            }
        }
    }
    for first in (done..columns).step_by(width) {
        let part = source.columns(first..columns.min(first + width));
        pack(&mut panels[first * rows..], part.size.1.next_multiple_of(S::F32_LANES), part);
    }
}

/// Fills `panel` with the rows of `source`, one after the other, each padded with zeros to `width`.
#[inline(always)]
pub(super) fn pack(panel: &mut [f32], width: usize, source: Matrix) {
    let (rows, columns) = source.size;
    let panel = &mut panel[..rows * width];
    if columns < width {
        panel.fill(0.0);
    }
    if source.strides.1 == 1 || source.strides.0 != 1 {
        for (row, out) in panel.chunks_exact_mut(width).enumerate() {
            source.read_row(row, &mut out[..columns]);
        }
        return;
    }
    // It lies column after column, so eight of those at a time are read and turned.
    const RUN: usize = 128;
    let mut widened = [[0.0; RUN]; 8];
    for first in (0..columns).step_by(8) {
        let count = (columns - first).min(8);
        if let Floats::F32(values) = source.values {
            let lines = std::array::from_fn(|at| &values[(first + at.min(count - 1)) * source.strides.1..][..rows]);
            transpose(&mut panel[first..], width, lines, count, 8 * source.strides.1);
            continue;
        }
        for top in (0..rows).step_by(RUN) {
            let len = (rows - top).min(RUN);
            for (at, line) in widened.iter_mut().enumerate().take(count) {
                source.values.widen((first + at) * source.strides.1 + top, &mut line[..len]);
            }
            let lines = std::array::from_fn(|at| &widened[at][..len]);
            transpose(&mut panel[top * width + first..], width, lines, count, 0);
        }
    }
}

/// Makes the first `count` of `lines` the first columns of `out`, whose rows are `width` apart.
///
/// It prefetches what lies `ahead` of each line, since the processor does not foresee eight short runs at once.
#[inline(always)]
fn transpose(out: &mut [f32], width: usize, lines: [&[f32]; 8], count: usize, ahead: usize) {
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        done = lines[0].len() / 8 * 8;
        for row in (0..done).step_by(8) {
            let mut block = [[0.0; 8]; 8];
            for (to, line) in block.iter_mut().zip(lines) {
                to.copy_from_slice(&line[row..row + 8]);
                prefetch(line.as_ptr().wrapping_add(ahead + row), 1);
            }
            for (at, turned) in turn(simd, block).iter().enumerate() {
                let out = &mut out[(row + at) * width..];
                if count == 8 {
                    out[..8].copy_from_slice(turned)
                } else {
                    out[..count].copy_from_slice(&turned[..count])
                }
            }
        }
    }
    for row in done..lines[0].len() {
        out[row * width..][..count].iter_mut().zip(lines).for_each(|(out, line)| *out = line[row]);
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn(simd: pulp::x86::V3, block: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    let (avx, rows): (_, [std::arch::x86_64::__m256; 8]) = (simd.avx, pulp::cast(block));
    let (mut pairs, mut fours, mut eights) = (rows, rows, rows);
    for at in [0, 2, 4, 6] {
        pairs[at] = avx._mm256_unpacklo_ps(rows[at], rows[at + 1]);
        pairs[at + 1] = avx._mm256_unpackhi_ps(rows[at], rows[at + 1]);
    }
    for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        fours[to] = avx._mm256_shuffle_ps::<0x44>(pairs[from], pairs[from + 2]);
        fours[to + 1] = avx._mm256_shuffle_ps::<0xee>(pairs[from], pairs[from + 2]);
    }
    for at in 0..4 {
        eights[at] = avx._mm256_permute2f128_ps::<0x20>(fours[at], fours[at + 4]);
        eights[at + 4] = avx._mm256_permute2f128_ps::<0x31>(fours[at], fours[at + 4]);
    }
    pulp::cast(eights)
}
