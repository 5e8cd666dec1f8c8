//! The way of a bucket of gradients: to the owners of its shares if the model is sharded, then across the replicas.

use std::sync::Arc;

use dist_collectives::Collectives;

use super::model::{Bucket, Spec};
use super::shards::Shards;
use crate::hooks::{Averager, Gradient};
use crate::{Buffer, DdpError, Result};

/// All that the background thread works on.
pub(super) struct Exchange<B: Buffer> {
    pub(super) specs: Arc<[Spec]>,
    pub(super) buckets: Arc<[Bucket]>,
    pub(super) shards: Option<Shards<B>>,
    /// `None` where ranks train alone between meetings.
    pub(super) averager: Option<Averager<B>>,
    /// Where new buffers are made.
    pub(super) world: Arc<B::Comm>,
    /// The step's finished gradients so far, by parameter.
    pub(super) means: Vec<Option<B>>,
}

impl<B: Buffer> Exchange<B> {
    pub(super) fn shards(&mut self) -> Result<&mut Shards<B>> {
        self.shards.as_mut().ok_or_else(|| DdpError::invalid("the model is not sharded"))
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        let shards = self.shards.as_ref().map(|shards| &shards.comm);
        let averager = self.averager.as_ref().map(|averager| &averager.comm);
        [shards, averager, Some(&*self.world)]
            .into_iter()
            .flatten()
            .try_for_each(|comm| comm.synchronize().map_err(Into::into))
    }

    /// Sends off this rank's gradients of a bucket. An unsharded model sends each bucket once a step, in order.
    pub(super) fn send(&mut self, bucket: usize, gradients: Vec<Option<B>>, step: u64) -> Result<()> {
        if let Some(shards) = &mut self.shards {
            return shards.reduce(bucket, &gradients);
        }
        let Bucket { members, element_type } = &self.buckets[bucket];
        let Some(averager) = &mut self.averager else {
            members.iter().zip(gradients).for_each(|(&index, gradient)| self.means[index] = gradient);
            return Ok(());
        };
        let or_zeros = |(&key, gradient): (&usize, Option<B>)| {
            let shape = &self.specs[key].shape;
            let values = gradient.map_or_else(|| B::zeros(&self.world, *element_type, shape), Ok)?;
            Ok(Gradient { key, rows: (shape.len() > 1).then(|| shape[0]), values })
        };
        let gradients = members.iter().zip(gradients).map(or_zeros).collect::<Result<Vec<_>>>()?;
        averager.average(&gradients, step)?;
        gradients.into_iter().for_each(|gradient| self.means[gradient.key] = Some(gradient.values));
        Ok(())
    }

    /// Once all buckets are sent: the mean over all ranks of each gradient, or of this rank's share of it.
    pub(super) fn finish(&mut self, step: u64) -> Result<Vec<Option<B>>> {
        if let (Some(shards), Some(averager)) = (&mut self.shards, &mut self.averager) {
            shards.serve()?;
            for (key, bucket) in self.buckets.iter().enumerate() {
                let (row, places) = shards.take_row(key)?;
                averager.average(&[Gradient { key, rows: None, values: row.clone() }], step)?;
                bucket
                    .members
                    .iter()
                    .zip(places)
                    .for_each(|(&index, place)| self.means[index] = Some(row.slice(place)));
            }
        }
        Ok(self.means.iter_mut().map(Option::take).collect())
    }
}
