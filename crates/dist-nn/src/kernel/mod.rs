//! Arithmetic on slices, vectorised for the processor that runs it, and shared among rayon's threads.
//!
//! Work is cut the same way for any number of threads, so results have the same bits each time.

pub(crate) mod attention;
mod matmul;
mod matrix;
mod pack;
pub(crate) mod vector;

pub(crate) use matmul::{Product, matmul, matmul_here};
pub(crate) use matrix::{Floats, Matrix};
use rayon::prelude::*;

/// A task has about this many elements.
const TASK: usize = 1 << 15;

/// Runs `work`, compiled for the widest vectors that there are. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// The results of `work` for all `tasks`, in order.
pub(crate) fn parallel<T: Send, R: Send>(tasks: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let tasks: Vec<_> = tasks.into_iter().collect();
    // With nothing to share, a hand-over to the pool would only cost time and the cache's contents.
    if tasks.len() < 2 || rayon::current_num_threads() < 2 {
        return tasks.into_iter().map(work).collect();
    }
    tasks.into_par_iter().map(&work).collect()
}

/// Gives `work` runs of whole rows of `values`, each with the number of its first row.
pub(crate) fn in_rows<R: Send>(
    values: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32]) -> R + Sync,
) -> Vec<R> {
    let rows = (TASK / width.max(1)).max(1);
    parallel(values.chunks_mut(rows * width.max(1)).enumerate(), |(task, run)| work(task * rows, run))
}

/// The first of `values` times the second, as the layers compute it.
pub fn matmul_for_benchmark(
    out: &mut [f32],
    values: [&[f32]; 2],
    sizes: [(usize, usize); 2],
    strides: [(usize, usize); 2],
) {
    let [a, b] = [0, 1].map(|at| Matrix { values: Floats::F32(values[at]), size: sizes[at], strides: strides[at] });
    matmul(out, Product::of(a, b));
}
