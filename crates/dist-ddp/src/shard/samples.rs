//! Noticing that a rank has written new values into its shares while another still runs the old ones.
//!
//! A rank that is done with its part of an evaluation may swap the weights back, and then serve those from its next call.

use dist_collectives::{Communicator, ReduceOp};

use crate::buffer::{checksum, converted};
use crate::model::{Model, Role, Spec, members_of_units};
use crate::{Buffer, DdpError, Result};

const ELEMENTS: usize = 256;

/// For each unit, a few elements of this rank's share of its largest trained parameter.
pub(super) struct Samples<B>(Vec<Option<Sample<B>>>);

struct Sample<B> {
    index: usize,
    values: B,
    /// As they were when all ranks last gathered the unit, or met.
    noted: B,
}

impl<B: Buffer> Samples<B> {
    pub(super) fn new(comm: &B::Comm, model: &Model<B>) -> Result<Self> {
        let sample = |members: Vec<usize>| {
            let is_sharded = |&index: &usize| !model.specs[index].resident && model.specs[index].role == Role::Trained;
            let index = members.into_iter().filter(is_sharded).max_by_key(|&index| model.specs[index].len())?;
            let values = model.shares[index].as_ref().map(|own| own.slice(0..own.len().min(ELEMENTS)))?;
            Some(converted(comm, &values, values.element_type()).map(|noted| Sample { index, values, noted }))
        };
        members_of_units(&model.specs).into_iter().map(|it| sample(it).transpose()).collect::<Result<_>>().map(Self)
    }

    pub(super) fn note(&self, unit: usize) -> Result<()> {
        self.0[unit].as_ref().map_or(Ok(()), |sample| sample.noted.copy_from(&sample.values))
    }

    /// Fails on every rank if some have changed their shares of `unit` and others have not. Collective.
    pub(super) fn check(&self, comm: &Communicator, specs: &[Spec], unit: usize) -> Result<()> {
        let Some(Sample { index, values, noted }) = self.0.get(unit).and_then(Option::as_ref) else { return Ok(()) };
        let has_changed = checksum(values)? != checksum(noted)?;
        let mut any = [has_changed, !has_changed && values.len() > 0].map(u8::from);
        comm.allreduce(&mut any, ReduceOp::Max)?;
        if any == [1, 1] {
            return Err(DdpError::invalid(format!(
                "some ranks have written to their shares of `{}` while another still runs the model: call \
                 ddp.barrier() before and after setting parameters",
                specs[*index].name
            )));
        }
        Ok(())
    }
}
