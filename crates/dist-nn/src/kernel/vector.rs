//! Loops over one row, written so that the compiler vectorises them.

const LANES: usize = 16;

/// The sum of `term(a[i], b[i])`.
#[inline(always)]
pub(crate) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    for ((sum, a), b) in sums.iter_mut().zip(a_rest).zip(b_rest) {
        *sum += term(*a, *b);
    }
    fold(sums, |a, b| a + b)
}

#[inline(always)]
fn fold(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    sum_of(values, values, |x, _| x)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

#[inline(always)]
pub(crate) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Passes over NaNs.
#[inline(always)]
fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let ((chunks, rest), mut lanes) = (values.as_chunks::<LANES>(), [f32::NEG_INFINITY; LANES]);
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = larger(lanes[lane], chunk[lane]);
        }
    }
    rest.iter().copied().fold(fold(lanes, larger), larger)
}

/// Within 2e-7 of `f32::exp`, relative to it, up to 88. It is 0 where that would be subnormal.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this rounds to a whole number, which the sum's lowest bits then hold.
    const ROUND: f32 = 12_582_912.0;
    /// The first part has so few bits that its multiples are exact.
    const LN_2: (f32, f32) = (0.693_145_75, 1.428_606_8e-6);
    let capped = if x > 88.0 { 88.0 } else { x };
    let rounded = capped * std::f32::consts::LOG2_E + ROUND;
    let power = rounded - ROUND;
    let r = capped - power * LN_2.0 - power * LN_2.1;
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * high)));
    let result = series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { result }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Turns scores into `scale` times their softmax, and gives the logarithm of the sum of their exponentials.
///
/// Scores that are all minus infinity become zeros.
#[inline(always)]
pub(crate) fn softmax(scores: &mut [f32], scale: f32) -> f32 {
    let largest = max(scores).max(f32::MIN);
    scores.iter_mut().for_each(|score| *score = exp(*score - largest));
    let total = sum(scores);
    let factor = if total == 0.0 { 0.0 } else { scale / total };
    scores.iter_mut().for_each(|score| *score *= factor);
    largest + total.ln()
}

/// Turns the gradient of a softmax, whose result was `weights`, into `scale` times that of its scores.
#[inline(always)]
pub(crate) fn softmax_backward(gradient: &mut [f32], weights: &[f32], scale: f32) {
    let mean = dot(gradient, weights);
    gradient.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient = scale * weight * (*gradient - mean));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_exact_to_the_last_bits_and_keeps_what_is_not_a_number() {
        for x in (-87_000..88_000).map(|i| i as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!([exp(0.0), exp(-1e30), exp(f32::NEG_INFINITY), sigmoid(1e30)], [1.0, 0.0, 0.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && sigmoid(-1e30) < 1e-38);
    }
}
