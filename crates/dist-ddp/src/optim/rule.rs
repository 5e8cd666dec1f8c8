//! Running an optimizer's arithmetic over a buffer of any float type.

use bytemuck::{cast_slice, cast_slice_mut};
use dist_collectives::{ElementType, bf16, f16};

use crate::buffer::arithmetic::Float;
use crate::buffer::{Memory, gradient_type};
use crate::{Buffer, HostBuffer, Result};

/// Half-precision weights go through their masters in runs that stay in the cache.
const RUN: usize = 2048;

/// An optimizer's arithmetic.
pub(crate) trait Rule {
    /// The names of what it keeps for each weight.
    fn moments(&self) -> &'static [&'static str];
    /// Its settings but for the learning rate, by name.
    fn settings(&self) -> Vec<(&'static str, f64)>;
    /// The same with a learning rate that is `factor` times as high.
    fn times(&self, factor: f64) -> Self;
    /// `step` counts this parameter's updates from 1.
    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], moments: Vec<&mut [F]>);
}

/// What an optimizer keeps for some weights.
#[derive(Debug)]
pub(crate) struct Moments<B> {
    pub(crate) moments: Vec<(&'static str, B)>,
    /// Half-precision weights in `f32`, where updates that are too small to change them still add up.
    pub(crate) master: Option<B>,
}

impl<B> Moments<B> {
    /// The state before the first step, for weights of `element_type`.
    pub(crate) fn new(
        rule: &impl Rule,
        element_type: ElementType,
        zeros: impl Fn(ElementType) -> Result<B>,
    ) -> Result<Self> {
        let wide = gradient_type(element_type);
        let moments = rule.moments().iter().map(|&name| Ok((name, zeros(wide)?))).collect::<Result<_>>()?;
        Ok(Self { moments, master: (element_type != wide).then(|| zeros(wide)).transpose()? })
    }

    /// All of it, by the names that it has in a checkpoint.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &B)> {
        self.moments.iter().map(|(name, buffer)| (*name, buffer)).chain(self.master.iter().map(|m| ("master", m)))
    }
}

impl<M: Memory> Moments<HostBuffer<M>> {
    /// Updates `weights` and this state in place. The gradient has the type of the moments.
    pub(crate) fn update(
        &self,
        rule: &impl Rule,
        (step, decays): (u64, bool),
        weights: &HostBuffer<M>,
        gradient: &HostBuffer<M>,
    ) -> Result<()> {
        let buffers: Vec<_> = self.named().map(|(_, buffer)| buffer).chain([weights]).cloned().collect();
        HostBuffer::lend::<u8>(&buffers, |mut state| {
            let bytes = state.pop().expect("the weights are lent last");
            gradient.read(|gradient| match weights.element_type() {
                ElementType::F16 => through_master::<f16>(rule, (step, decays), bytes, gradient, state),
                ElementType::BF16 => through_master::<bf16>(rule, (step, decays), bytes, gradient, state),
                ElementType::F64 => {
                    rule.update::<f64>(step, decays, cast_slice_mut(bytes), cast_slice(gradient), floats(state))
                }
                _ => rule.update::<f32>(step, decays, cast_slice_mut(bytes), cast_slice(gradient), floats(state)),
            })
        })
    }
}

fn floats<F: Float>(buffers: Vec<&mut [u8]>) -> Vec<&mut [F]> {
    buffers.into_iter().map(cast_slice_mut).collect()
}

fn through_master<T: Float>(
    rule: &impl Rule,
    (step, decays): (u64, bool),
    weights: &mut [u8],
    gradient: &[u8],
    state: Vec<&mut [u8]>,
) {
    let mut state: Vec<_> = floats::<f32>(state).into_iter().map(|all| all.chunks_mut(RUN)).collect();
    for (weights, gradient) in cast_slice_mut::<_, T>(weights).chunks_mut(RUN).zip(cast_slice(gradient).chunks(RUN)) {
        let mut moments: Vec<_> = state.iter_mut().filter_map(Iterator::next).collect();
        let masters = moments.pop().expect("half-precision weights have masters");
        for (master, weight) in masters.iter_mut().zip(&*weights) {
            // At the first step, and whenever something else has set the weight.
            if T::round_from(master.widen()) != *weight {
                *master = f32::round_from(weight.widen());
            }
        }
        rule.update(step, decays, masters, gradient, moments);
        weights.iter_mut().zip(&*masters).for_each(|(weight, master)| *weight = T::round_from(master.widen()));
    }
}
