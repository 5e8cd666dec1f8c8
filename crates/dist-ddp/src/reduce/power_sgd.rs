//! PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a gradient matrix travels as two thin factors.
//!
//! ```text
//! M = gradient + residual      L = mean(M R), made orthonormal      R = mean(Mᵀ L)
//! gradient = L Rᵀ              residual = M - gradient
//! ```
//!
//! That is one step of a power iteration, which carries on from the last step's R.

use crate::random::Random;

/// One matrix in one step. Each factor lies column after column.
pub(super) struct LowRank {
    rows: usize,
    columns: usize,
    seed: u64,
    pub(super) left: Vec<f32>,
    pub(super) right: Vec<f32>,
    pub(super) residual: Vec<f32>,
}

impl LowRank {
    /// The length of the right factor. `None` unless the factors are at most half as large as the matrix.
    pub(super) fn right_len(rows: usize, len: usize, rank: usize) -> Option<usize> {
        let columns = len.checked_div(rows).filter(|columns| *columns > 0)?;
        ((rows + columns).checked_mul(rank)? <= len / 2).then_some(columns * rank)
    }

    /// Carries on from the last step's `residual` and `right`, which start as zeros.
    pub(super) fn new(rows: usize, residual: Vec<f32>, right: Vec<f32>, seed: u64) -> Self {
        let columns = residual.len() / rows;
        Self { rows, columns, seed, left: vec![0.0; rows * (right.len() / columns)], right, residual }
    }

    pub(super) fn compress_left(&mut self, gradient: &[f32]) {
        add_scaled(&mut self.residual, 1.0, gradient);
        // A column of zeros, at the start or after a gradient of zeros, would stay one for ever.
        let mut random = Random(self.seed);
        for column in self.right.chunks_mut(self.columns).filter(|column| column.iter().all(|x| *x == 0.0)) {
            column.fill_with(|| random.normal() as f32);
        }
        orthonormalize(&mut self.right, self.columns);
        for (i, row) in self.residual.chunks(self.columns).enumerate() {
            for (left, right) in self.left.chunks_mut(self.rows).zip(self.right.chunks(self.columns)) {
                left[i] = dot(row, right) as f32;
            }
        }
    }

    pub(super) fn compress_right(&mut self) {
        orthonormalize(&mut self.left, self.rows);
        self.right.fill(0.0);
        for (i, row) in self.residual.chunks(self.columns).enumerate() {
            for (left, right) in self.left.chunks(self.rows).zip(self.right.chunks_mut(self.columns)) {
                add_scaled(right, left[i], row);
            }
        }
    }

    /// Writes the product of the factors.
    pub(super) fn expand(&mut self, gradient: &mut [f32]) {
        gradient.fill(0.0);
        for (i, row) in gradient.chunks_mut(self.columns).enumerate() {
            for (left, right) in self.left.chunks(self.rows).zip(self.right.chunks(self.columns)) {
                add_scaled(row, left[i], right);
            }
        }
        add_scaled(&mut self.residual, -1.0, gradient);
    }
}

/// Gram-Schmidt. A column that depends on those before it becomes zero, not rounding noise of length 1.
fn orthonormalize(factor: &mut [f32], column_len: usize) {
    for start in (0..factor.len()).step_by(column_len) {
        let (done, rest) = factor.split_at_mut(start);
        let column = &mut rest[..column_len];
        let length_before = dot(column, column).sqrt();
        for earlier in done.chunks(column_len) {
            add_scaled(column, -dot(column, earlier) as f32, earlier);
        }
        let length = dot(column, column).sqrt();
        let factor = if length > 1e-4 * length_before { length.recip() } else { 0.0 };
        column.iter_mut().for_each(|x| *x = (f64::from(*x) * factor) as f32);
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for (a, b) in a.chunks(8).zip(b.chunks(8)) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += f64::from(*a) * f64::from(*b));
    }
    sums.iter().sum()
}

fn add_scaled(sum: &mut [f32], factor: f32, term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor * term);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(state: &mut LowRank, gradient: &[f32]) -> Vec<f32> {
        let mut sent = vec![0.0; gradient.len()];
        state.compress_left(gradient);
        state.compress_right();
        state.expand(&mut sent);
        sent
    }

    fn distance(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    }

    #[test]
    fn a_matrix_of_low_rank_arrives_whole_even_after_zeros() {
        let matrix: Vec<_> = (0..600).map(|i| (i / 30) as f32 * 0.1 + ((i % 30) as f32).sin()).collect();
        let mut state = LowRank::new(20, vec![0.0; 600], vec![0.0; 90], 0);
        assert_eq!(round_trip(&mut state, &[0.0; 600]), [0.0; 600]);
        assert!(distance(&round_trip(&mut state, &matrix), &matrix) < 1e-3);
    }

    #[test]
    fn what_one_step_misses_arrives_later() {
        let mut random = Random(1);
        let matrix: Vec<_> = (0..600).map(|_| random.normal() as f32).collect();
        let mut state = LowRank::new(20, vec![0.0; 600], vec![0.0; 60], 0);
        let mut arrived = round_trip(&mut state, &matrix);
        assert!(distance(&arrived, &matrix) > 1.0);
        (0..40).for_each(|_| add_scaled(&mut arrived, 1.0, &round_trip(&mut state, &[0.0; 600])));
        assert!(distance(&arrived, &matrix) < 1e-3);
    }

    #[test]
    fn a_matrix_that_would_not_shrink_is_left_alone() {
        assert!(LowRank::right_len(4, 16, 2).is_none() && LowRank::right_len(0, 0, 1).is_none());
    }
}
