//! Comparing a gradient with the slope of its function, which finds layers that cut a part of it off.
//!
//! A *trial* picks a random point near the weights, so that none is zero or on a kink, and a random direction. There
//! it measures the slope at three step sizes. Rounding, kinks, routing and dropout all make those three differ from
//! each other, while a cut makes them agree with each other and not with the gradient. Only three such trials count.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::buffer::arithmetic::Float;
use crate::buffer::with_float;
use crate::random::{Random, derive};
use crate::{Buffer, Result};

/// How far a trial's point is from the weights, relative to each.
const JITTER: f64 = 0.1;
/// The size that a weight of zero is given there.
const SMALL_WEIGHT: f64 = 0.02;
/// A smaller difference, relative to the usual size of the slope, is none.
const TOLERANCE: f64 = 0.005;
const MOST_TRIALS: u64 = 6;

/// A function of some tensors, which it reads anew for each call.
pub(crate) trait Function<B> {
    fn value(&mut self) -> Result<Value>;
    /// Also the gradient of each tensor, and what all of those must be multiplied by.
    fn gradients(&mut self) -> Result<(Value, Vec<Option<B>>, f64)>;
    /// Adds up numbers over the ranks that have different parts of the tensors.
    fn sum(&mut self, numbers: &mut [f64]) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) struct Value {
    /// NaN if it cannot be trusted.
    pub(crate) value: f64,
    /// The size of the numbers that it was added up from.
    pub(crate) magnitude: f64,
}

impl Value {
    fn rounding(self) -> f64 {
        4.0 * f64::from(f32::EPSILON) * self.magnitude
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Sound,
    /// The function is too rough to tell.
    Unclear,
    /// It is not the same twice.
    Varies,
    /// The gradient of the tensor at this place is wrong.
    Cut(usize),
}

/// Checks the gradients of `tensors`, each given with the place of its first element in the whole. They are put back.
///
/// `first` is the function's value as the tensors are.
pub(crate) fn check<B: Buffer>(function: &mut dyn Function<B>, tensors: &[(B, usize)], first: f64) -> Result<Verdict> {
    let again = function.value()?;
    let is_repeatable = (again.value - first).abs() <= again.rounding();
    if !is_repeatable {
        return Ok(if again.value.is_nan() { Verdict::Unclear } else { Verdict::Varies });
    }
    let originals = tensors.iter().map(|(values, _)| values.read(<[u8]>::to_vec)).collect::<Result<Vec<_>>>()?;
    let verdict = Checker { function, tensors, originals: &originals, trial: 0 }.run();
    for ((values, _), original) in tensors.iter().zip(&originals) {
        values.write(|bytes| bytes.copy_from_slice(original))?;
    }
    verdict
}

struct Checker<'a, B> {
    function: &'a mut dyn Function<B>,
    tensors: &'a [(B, usize)],
    originals: &'a [Vec<u8>],
    trial: u64,
}

enum Outcome {
    Agrees,
    Unclear,
    /// With each tensor's slope according to its gradient, the step size, and how far the whole slope is off.
    Differs(Vec<f64>, f64, f64),
}

impl<B: Buffer> Checker<'_, B> {
    fn run(mut self) -> Result<Verdict> {
        let (mut agreements, mut differences) = (0, 0);
        while self.trial < if differences == 0 { 2 } else { MOST_TRIALS } {
            match self.try_once()? {
                Outcome::Agrees => agreements += 1,
                Outcome::Unclear => {}
                Outcome::Differs(slopes, step, off) if differences == 2 => return self.locate(&slopes, step, off),
                Outcome::Differs(..) => differences += 1,
            }
            self.trial += 1;
        }
        Ok(if agreements > 0 && differences == 0 { Verdict::Sound } else { Verdict::Unclear })
    }

    fn try_once(&mut self) -> Result<Outcome> {
        let all = 0..self.tensors.len();
        self.set(0..0, 0.0)?;
        let (centre, gradients, scale) = self.function.gradients()?;
        let (slopes, usual) = self.slopes(gradients, scale)?;
        let (predicted, rounding) = (slopes.iter().sum::<f64>(), centre.rounding());
        if !(predicted + centre.value).is_finite() {
            return Ok(Outcome::Unclear);
        }
        let step = if rounding * 256.0 < TOLERANCE * usual { 1.0 / 256.0 } else { 1.0 / 16.0 };

        // How far the slope is off, and how much it changes from one side to the other.
        let mut measure = |step: f64| -> Result<(f64, f64)> {
            let (up, down) = (self.value_at(all.clone(), step)?, self.value_at(all.clone(), -step)?);
            let off = if up == down { f64::NAN } else { (up - down) / (2.0 * step) - predicted };
            Ok((off, (up + down - 2.0 * centre.value) / (2.0 * step)))
        };
        let (wide, _) = measure(step)?;
        if wide.is_nan() || wide.abs() <= TOLERANCE * usual + rounding / step {
            return Ok(if wide.is_finite() && rounding / step <= 0.1 * usual {
                Outcome::Agrees
            } else {
                Outcome::Unclear
            });
        }
        let ((middle, middle_bend), (off, bend)) = (measure(step / 2.0)?, measure(step / 4.0)?);
        let noise = rounding + (self.value_at(0..0, 0.0)? - centre.value).abs();
        // A curve's bend is proportional to the step, so this leaves that of a kink.
        let kink = (2.0 * bend - middle_bend).abs();
        let uncertainty = (wide - off).abs() + (middle - off).abs() + kink + 4.0 * noise / step;
        Ok(match off.abs() {
            size if size > 5.0 * uncertainty && size > TOLERANCE * usual => Outcome::Differs(slopes, step / 4.0, off),
            size if size <= 0.1 * usual => Outcome::Agrees,
            _ => Outcome::Unclear,
        })
    }

    /// Halves the tensors until one is left, keeping each time the half that is further off.
    fn locate(&mut self, slopes: &[f64], step: f64, mut off: f64) -> Result<Verdict> {
        let mut suspects = 0..self.tensors.len();
        while suspects.len() > 1 {
            let half = suspects.start..suspects.start.midpoint(suspects.end);
            let rise = self.value_at(half.clone(), step)? - self.value_at(half.clone(), -step)?;
            let in_half = rise / (2.0 * step) - slopes[half.clone()].iter().sum::<f64>();
            let in_rest = off - in_half;
            (suspects, off) =
                if in_half.abs() >= in_rest.abs() { (half, in_half) } else { (half.end..suspects.end, in_rest) };
        }
        Ok(Verdict::Cut(suspects.start))
    }

    fn value_at(&mut self, moved: Range<usize>, step: f64) -> Result<f64> {
        self.set(moved, step)?;
        Ok(self.function.value()?.value)
    }

    /// Gives the tensors the trial's point, from which those that are `moved` go a `step` in its direction.
    fn set(&self, moved: Range<usize>, step: f64) -> Result<()> {
        self.tensors.iter().enumerate().try_for_each(|(place, (values, _))| {
            let step = if moved.contains(&place) { step } else { 0.0 };
            with_float!(values.element_type(), T => values.write(|bytes| {
                let elements = cast_slice_mut::<_, T>(bytes).iter_mut().zip(self.line::<T>(place));
                elements.for_each(|(x, (point, direction))| *x = T::round_from(point + step * direction));
            }))
        })
    }

    /// Each tensor's slope according to its gradient, and the size that their sum usually has.
    fn slopes(&mut self, gradients: Vec<Option<B>>, scale: f64) -> Result<(Vec<f64>, f64)> {
        let (mut slopes, mut squares) = (vec![0.0; self.tensors.len()], 0.0);
        for (place, gradient) in gradients.into_iter().enumerate().filter_map(|(place, it)| Some((place, it?))) {
            with_float!(self.tensors[place].0.element_type(), T => with_float!(gradient.element_type(), G => {
                gradient.read(|bytes| {
                    for (gradient, (_, direction)) in cast_slice::<_, G>(bytes).iter().zip(self.line::<T>(place)) {
                        let term = scale * gradient.widen() * direction;
                        (slopes[place], squares) = (slopes[place] + term, squares + term * term);
                    }
                })
            }))?;
        }
        slopes.push(squares);
        self.function.sum(&mut slopes)?;
        let usual = slopes.pop().map_or(0.0, f64::sqrt);
        Ok((slopes, usual))
    }

    /// For each element, the trial's point and direction. Both keep its sign and size, and are the same on all ranks.
    fn line<T: Float>(&self, place: usize) -> impl Iterator<Item = (f64, f64)> {
        let mut random = Random(derive(self.trial, place as u64));
        random.skip(self.tensors[place].1 as u64);
        self.originals[place].chunks_exact(size_of::<T>()).map(move |bytes| {
            let (weight, bits) = (bytemuck::pod_read_unaligned::<T>(bytes).widen(), random.bits());
            let [jitter, direction] =
                [bits as i32, (bits >> 32) as i32].map(|bits| f64::from(bits) / f64::from(i32::MAX));
            let point = if weight == 0.0 { SMALL_WEIGHT * jitter } else { weight * (1.0 + JITTER * jitter) };
            (point, point * direction)
        })
    }
}
