//! Matrix products.
//!
//! A block of the right factor is packed into panels that stay in the second-level cache. Six rows of the left factor
//! at a time, which stay in the first, are multiplied by each panel, with the sums in registers. Half precision is
//! widened while it is packed, and a left factor whose rows are `f32` in order is not packed at all.

use std::cell::RefCell;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::pack::{pack, pack_panels, panel_width};
use super::{Floats, Matrix, parallel, vector};

const ROWS: usize = 6;
/// The most rows and columns of a packed block of the right factor.
const DEPTH: usize = 576;
const WIDTH: usize = 192;
/// The rows of the left factor that are packed at a time.
const HEIGHT: usize = 48;
/// A product with fewer multiplications is not worth sharing among threads.
const SMALL: usize = 1 << 18;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// `scale * a * b`, which replaces a result or is added to it.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    scale: f32,
    adds: bool,
}

impl<'a> Product<'a> {
    pub(crate) fn of(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        assert_eq!(a.size.1, b.size.0, "the factors do not fit");
        Self { a, b, scale: 1.0, adds: false }
    }

    pub(crate) fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub(crate) fn added(self, adds: bool) -> Self {
        Self { adds, ..self }
    }

    pub(crate) fn to_vec(self) -> Vec<f32> {
        let mut out = vec![0.0; self.a.size.0 * self.b.size.1];
        matmul(&mut out, self);
        out
    }
}

/// The rows of a result, or of some of its columns.
trait Rows {
    /// Some columns of up to six rows. The other slices are empty.
    fn strip(&mut self, rows: Range<usize>, columns: Range<usize>) -> [&mut [f32]; ROWS];
}

impl Rows for (&mut [f32], usize) {
    fn strip(&mut self, rows: Range<usize>, columns: Range<usize>) -> [&mut [f32]; ROWS] {
        let mut rest = &mut self.0[rows.start * self.1..rows.end * self.1];
        std::array::from_fn(|_| rest.split_off_mut(..self.1).map(|row| &mut row[columns.clone()]).unwrap_or_default())
    }
}

impl Rows for Vec<&mut [f32]> {
    fn strip(&mut self, rows: Range<usize>, columns: Range<usize>) -> [&mut [f32]; ROWS] {
        let mut rows = self[rows].iter_mut();
        std::array::from_fn(|_| rows.next().map(|row| &mut row[columns.clone()]).unwrap_or_default())
    }
}

/// Computes a product on all threads.
pub(crate) fn matmul(out: &mut [f32], product: Product) {
    let ((m, k), n, threads) = (product.a.size, product.b.size.1, rayon::current_num_threads());
    if threads == 1 || m * n * k < SMALL {
        return matmul_here(out, product);
    }
    // Tasks side by side pack different columns, so those are cut first.
    let width = n.div_ceil(threads).next_multiple_of(64);
    let height = m.div_ceil(threads / n.div_ceil(width)).next_multiple_of(ROWS);
    let mut tasks = Vec::new();
    for (top, band) in (0..m).step_by(height).zip(out[..m * n].chunks_mut(height * n)) {
        let mut tiles: Vec<Vec<_>> = (0..n).step_by(width).map(|_| Vec::new()).collect();
        for row in band.chunks_mut(n) {
            tiles.iter_mut().zip(row.chunks_mut(width)).for_each(|(tile, part)| tile.push(part));
        }
        tasks.extend((0..n).step_by(width).zip(tiles).map(|(left, tile)| (top, left, tile)));
    }
    parallel(tasks, |(top, left, mut tile)| {
        let (a, b) = (product.a.rows(top..top + tile.len()), product.b.columns(left..n.min(left + width)));
        run(&mut tile, Product { a, b, ..product }, m);
    });
}

/// Computes a product on the calling thread.
pub(crate) fn matmul_here(out: &mut [f32], product: Product) {
    run(&mut (out, product.b.size.1), product, product.a.size.0);
}

/// `all_rows` is that of the whole product, which alone decides how it is added up.
fn run(out: &mut dyn Rows, product: Product, all_rows: usize) {
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.resize(DEPTH * (WIDTH + HEIGHT) + 16, 0.0);
        let aligned = scratch.as_ptr().align_offset(64).min(16);
        pulp::Arch::new().dispatch(Task { out, product, all_rows, scratch: &mut scratch[aligned..] });
    });
}

struct Task<'a> {
    out: &'a mut dyn Rows,
    product: Product<'a>,
    all_rows: usize,
    scratch: &'a mut [f32],
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { out, product, all_rows, scratch } = self;
        let ((m, k), n) = (product.a.size, product.b.size.1);
        if k == 0 {
            return (0..m).filter(|_| !product.adds).for_each(|row| out.strip(row..row + 1, 0..n)[0].fill(0.0));
        }
        if all_rows <= 2 && product.b.strides.0 == 1 {
            return dots(out, product);
        }
        let (panel_width, depth) = (panel_width::<S>(), k.div_ceil(k.div_ceil(DEPTH)));
        // A shallow block may be wider, and then the left factor is read fewer times.
        let block_width = DEPTH * WIDTH / depth / panel_width * panel_width;
        let block_width = n.div_ceil(n.div_ceil(block_width).max(1)).next_multiple_of(panel_width).max(panel_width);
        let (panels, strips) = scratch.split_at_mut(DEPTH * WIDTH);
        for left in (0..n).step_by(block_width) {
            for front in (0..k).step_by(depth) {
                let (columns, deep) = (left..n.min(left + block_width), front..k.min(front + depth));
                let b = product.b.rows(deep.clone()).columns(columns);
                pack_panels::<S>(panels, b);
                let block = Block {
                    panels,
                    panel_width,
                    size: b.size,
                    left,
                    scale: product.scale,
                    adds: product.adds || front > 0,
                };
                for top in (0..m).step_by(HEIGHT) {
                    let a = product.a.rows(top..m.min(top + HEIGHT)).columns(deep.clone());
                    match a.values {
                        Floats::F32(values) if a.strides.1 == 1 => {
                            block.multiply(simd, out, top, (values, a.strides.0), a.size.0)
                        }
                        _ => {
                            pack(strips, deep.len(), a);
                            block.multiply(simd, out, top, (strips, deep.len()), a.size.0);
                        }
                    }
                }
            }
        }
    }
}

/// For a row or two, as in generating text, packing would cost more than the product.
#[inline(always)]
fn dots(out: &mut dyn Rows, Product { a, b, scale, adds }: Product) {
    let (mut row, mut widened) = (vec![0.0; a.size.1], vec![0.0; a.size.1]);
    for at in 0..a.size.0 {
        a.read_row(at, &mut row);
        for (column, out) in out.strip(at..at + 1, 0..b.size.1)[0].iter_mut().enumerate() {
            let sum = match b.values {
                Floats::F32(values) => vector::dot(&row, &values[column * b.strides.1..]),
                _ => {
                    b.t().read_row(column, &mut widened);
                    vector::dot(&row, &widened)
                }
            };
            *out = scale * sum + if adds { *out } else { 0.0 };
        }
    }
}

/// A packed block of the right factor.
struct Block<'a> {
    panels: &'a [f32],
    panel_width: usize,
    size: (usize, usize),
    /// Its first column.
    left: usize,
    scale: f32,
    adds: bool,
}

impl Block<'_> {
    /// Multiplies `count` rows of the left factor by it, which are given with their stride and start at row `top`.
    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, out: &mut dyn Rows, top: usize, (a, stride): (&[f32], usize), count: usize) {
        let (depth, columns) = self.size;
        for first in (0..count).step_by(ROWS) {
            // The last rows are made up to six with copies, whose results are dropped.
            let strip = std::array::from_fn(|at| &a[(first + at).min(count - 1) * stride..][..depth]);
            let mut out = out.strip(top + first..top + count.min(first + ROWS), self.left..self.left + columns);
            let panels =
                self.panels[..depth * columns.next_multiple_of(self.panel_width)].chunks(depth * self.panel_width);
            for (index, panel) in panels.enumerate() {
                let start = index * self.panel_width;
                let columns = start..columns.min(start + self.panel_width);
                match columns.len().div_ceil(S::F32_LANES) {
                    1 => self.tile::<S, 1>(simd, &strip, panel, &mut out, columns),
                    2 => self.tile::<S, 2>(simd, &strip, panel, &mut out, columns),
                    3 => self.tile::<S, 3>(simd, &strip, panel, &mut out, columns),
                    _ => self.tile::<S, 4>(simd, &strip, panel, &mut out, columns),
                }
            }
        }
    }

    /// A function of its own, so that its loop has all the registers.
    #[inline(never)]
    fn tile<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        strip: &[&[f32]; ROWS],
        panel: &[f32],
        out: &mut [&mut [f32]; ROWS],
        columns: Range<usize>,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let sums = sums::<S, VECTORS>(simd, strip, panel, self.size.0);
                let scale = simd.splat_f32s(self.scale);
                // Another array, since one that is indexed at run time would be kept in memory all through the sums.
                let mut results = sums;
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        results[row][vector] = simd.mul_f32s(sums[row][vector], scale);
                    }
                }
                for (row, results) in out.iter_mut().zip(&results) {
                    let Some(row) = row.get_mut(columns.clone()) else { break };
                    if let Some(row) = S::as_mut_simd_f32s(row).0.as_mut_array::<VECTORS>() {
                        for (out, result) in row.iter_mut().zip(results) {
                            *out = if self.adds { simd.add_f32s(*out, *result) } else { *result };
                        }
                    } else {
                        for (out, result) in row.iter_mut().zip(pulp::bytemuck::cast_slice::<_, f32>(results)) {
                            *out = if self.adds { *out + result } else { *result };
                        }
                    }
                }
            },
        );
    }
}

/// The products of six rows and a panel.
#[inline(always)]
fn sums<S: Simd, const VECTORS: usize>(
    simd: S,
    strip: &[&[f32]; ROWS],
    panel: &[f32],
    depth: usize,
) -> [[S::f32s; VECTORS]; ROWS] {
    let (fours, rest) = S::as_simd_f32s(panel).0.as_chunks::<VECTORS>().0[..depth].as_chunks::<4>();
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    // Zipped by hand, since the compiler leaves the bounds checks of an array of slices in the loop.
    let row = |row: usize| strip[row].as_chunks::<4>().0;
    let rows = fours.iter().zip(row(0)).zip(row(1)).zip(row(2)).zip(row(3)).zip(row(4)).zip(row(5));
    for ((((((terms, a), b), c), d), e), f) in rows {
        for at in 0..4 {
            add_products(simd, &mut sums, [a[at], b[at], c[at], d[at], e[at], f[at]], terms[at]);
        }
    }
    for (terms, at) in rest.iter().zip(4 * fours.len()..) {
        add_products(simd, &mut sums, std::array::from_fn(|row| strip[row][at]), *terms);
    }
    sums
}

#[inline(always)]
fn add_products<S: Simd, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    factors: [f32; ROWS],
    terms: [S::f32s; VECTORS],
) {
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            sums[row][vector] = simd.mul_add_e_f32s(simd.splat_f32s(factors[row]), terms[vector], sums[row][vector]);
        }
    }
}
