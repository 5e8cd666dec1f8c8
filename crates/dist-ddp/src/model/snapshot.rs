//! The model's buffers as they were before a step, so that a step which is not taken leaves no trace in them.

use super::{Model, Role};
use crate::buffer::{converted, is_finite};
use crate::{Buffer, Result};

pub(crate) struct Snapshot<B> {
    copies: Vec<B>,
    /// A digest of the parameters, which no forward pass changes.
    weights: u64,
}

impl<B: Buffer> Snapshot<B> {
    pub(crate) fn new(comm: &B::Comm, model: &Model<B>) -> Result<Self> {
        let copies = model.buffers().map(|buffer| converted(comm, buffer, buffer.element_type()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        Ok(Self { weights: if copies.is_empty() { 0 } else { sample(model)? }, copies })
    }

    pub(crate) fn update(&mut self, model: &Model<B>) -> Result<()> {
        if !self.copies.is_empty() {
            self.copies.iter().zip(model.buffers()).try_for_each(|(copy, buffer)| copy.copy_from(buffer))?;
            self.weights = sample(model)?;
        }
        Ok(())
    }

    pub(crate) fn restore(&self, model: &Model<B>) -> Result<()> {
        self.copies.iter().zip(model.buffers()).try_for_each(|(copy, buffer)| buffer.copy_from(copy))
    }

    /// Undoes what the forward passes of a step did, if there have been any with examples.
    ///
    /// Where the program has given the model other weights meanwhile, the buffers that it has loaded with them stay.
    pub(crate) fn undo_step(&self, model: &Model<B>, had_examples: bool) -> Result<()> {
        let undoes_all = had_examples && !self.copies.is_empty() && sample(model)? == self.weights;
        self.copies.iter().zip(model.buffers()).try_for_each(|(copy, buffer)| match undoes_all || !is_finite(buffer)? {
            true => buffer.copy_from(copy),
            false => Ok(()),
        })
    }
}

fn sample<B: Buffer>(model: &Model<B>) -> Result<u64> {
    let weights = model.specs.iter().zip(&model.wholes).filter(|(spec, _)| spec.role != Role::Buffer);
    let starts: Vec<_> = weights.flat_map(|(_, whole)| whole).map(|it| it.slice(0..it.len().min(16))).collect();
    B::total_of_squares(&starts).map(f64::to_bits)
}
