//! Elements that several ranks of one copy of the model hold: whole or overlapping on the tensor ranks, or tied between
//! pipeline ranks. Their values must start out equal, and their gradients must become so.

use std::ops::Range;

use dist_collectives::{Collectives, Communicator, ReduceOp};

use super::{Groups, Model, Spec};
use crate::agree::lowest;
use crate::buffer::with_float;
use crate::{Buffer, DdpError, Result};

fn allreduce<B: Buffer>(comm: &Communicator, values: &B, op: ReduceOp) -> Result<()> {
    with_float!(values.element_type(), T => Ok(values.write(|bytes| comm.allreduce::<T>(bytemuck::cast_slice_mut(bytes), op))??))
}

fn broadcast<B: Buffer>(comm: &Communicator, values: &B) -> Result<()> {
    Ok(values.write(|bytes| comm.broadcast(bytes, 0))??)
}

/// Adds up the tensor ranks' terms, where their ranges overlap. `values` are the elements `held` of this rank's range,
/// and the `shards` have the others.
fn add_overlaps<B: Buffer>(
    groups: &Groups<B::Comm>,
    spec: &Spec,
    (values, held): (&B, Range<usize>),
    shards: Option<&Communicator>,
) -> Result<()> {
    let Some((split, tensor)) = spec.split.as_ref().filter(|split| split.overlaps()).zip(groups.tensor.as_ref()) else {
        return Ok(());
    };
    if split.ranges.iter().all(|range| *range == split.ranges[0]) {
        return allreduce(tensor, values, ReduceOp::Sum);
    }
    // The ranks' shares do not line up, so they meet in the whole.
    let whole = B::zeros(&groups.world, values.element_type(), &[spec.whole_shape.iter().product()])?;
    let start = spec.start_in_whole() + held.start;
    whole.slice(start..start + held.len()).copy_from(values)?;
    shards.into_iter().chain([tensor]).try_for_each(|comm| allreduce(comm, &whole, ReduceOp::Sum))?;
    values.copy_from(&whole.slice(start..start + held.len()))
}

/// Gives all holders of an element the value that the first of them has. `values` is all of this rank's part. Collective.
pub(super) fn equalize<B: Buffer>(groups: &Groups<B::Comm>, spec: &Spec, values: &B) -> Result<()> {
    match &spec.split {
        None => groups.tensor.iter().try_for_each(|tensor| broadcast(tensor, values))?,
        Some(split) if split.overlaps() => {
            values.slice(0..spec.first_among_tensor_ranks().start).write(|bytes| bytes.fill(0))?;
            add_overlaps(groups, spec, (values, 0..spec.len()), None)?;
        }
        Some(_) => {}
    }
    groups.tied(spec).map_or(Ok(()), |tied| broadcast(tied, values))
}

impl<B: Buffer> Model<B> {
    /// Makes whole gradients of the terms that the ranks of a copy have, each with its parameter's index.
    /// Collective.
    pub(crate) fn add_up_gradients<'a>(
        &'a self,
        groups: &Groups<B::Comm>,
        gradients: impl Iterator<Item = (usize, &'a B)> + Clone,
    ) -> Result<()> {
        if !self.position.layout.is_split() {
            return Ok(());
        }
        for (index, gradient) in gradients.clone() {
            let (spec, shards) = (&self.specs[index], groups.shards.as_ref().map(Collectives::host));
            add_overlaps(groups, spec, (gradient, self.held(index)), shards)?;
            groups.tied(spec).map_or(Ok(()), |tied| allreduce(tied, gradient, ReduceOp::Sum))?;
        }
        let Some(tensor) = &groups.tensor else { return Ok(()) };
        let whole = Vec::from_iter(gradients.filter(|(index, _)| self.specs[*index].split.is_none()));
        match lowest(groups.host(), Self::compare_whole_gradients(tensor, whole)?)? {
            None => Ok(()),
            Some(index) => Err(DdpError::invalid(format!(
                "`{}` is whole on each tensor rank, but their gradients of it differ: give them the same batch, and get \
                 it from TensorGroup::summed if it works on split tensors",
                self.specs.get(index).map_or("", |spec| &spec.name)
            ))),
        }
    }

    /// Gives a parameter whose gradients differ by more than rounding. Processors may round differently, so it averages those.
    fn compare_whole_gradients(tensor: &Communicator, whole: Vec<(usize, &B)>) -> Result<Option<usize>> {
        let own = whole.iter().map(|(_, gradient)| gradient.sum_of_squares()).collect::<Result<Vec<_>>>()?;
        let (mut least, mut most, mut culprit) = (own.clone(), own, None);
        tensor.allreduce(&mut least, ReduceOp::Min)?;
        tensor.allreduce(&mut most, ReduceOp::Max)?;
        let noise = 1e-8 * most.iter().sum::<f64>();
        for (((index, gradient), least), most) in
            whole.into_iter().zip(least).zip(most).filter(|((_, least), most)| least != most)
        {
            culprit = culprit.or((most - least > 0.01 * most + noise).then_some(index));
            allreduce(tensor, gradient, ReduceOp::Mean)?;
        }
        Ok(culprit)
    }
}
