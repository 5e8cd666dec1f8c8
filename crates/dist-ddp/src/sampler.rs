//! Which examples each rank works on.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use dist_collectives::{Communicator, share};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::context::{self, Order};
use crate::random::derive;
use crate::{DdpError, Result};

/// Deals out the examples of a data set, one global batch at a time.
///
/// The examples form an endless stream: each epoch has every one once, in an order that follows from the seed and
/// the epoch. A global batch is the next stretch of that stream, and may run over the end of an epoch, so nothing is
/// padded or dropped. None of this depends on the number of ranks: a sampler that is saved in a checkpoint carries on
/// at any world size. It keeps no list, so a data set may have any length.
///
/// All ranks must make the same sampler and draw every batch from it, which each step checks.
///
/// ```
/// # fn run(comm: &dist_collectives::Communicator) -> dist_ddp::Result<()> {
/// let mut sampler = dist_ddp::Sampler::new(60_000, 128, 42)?;
/// while sampler.epoch() < 3 {
///     let examples: Vec<usize> = sampler.next_batch(comm);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampler {
    examples: NonZeroUsize,
    global_batch: NonZeroUsize,
    seed: Option<u64>,
    position: u64,
}

impl Sampler {
    /// Shuffles `0..examples` anew in each epoch. `global_batch` counts the examples of all ranks together.
    pub fn new(examples: usize, global_batch: usize, seed: u64) -> Result<Self> {
        Ok(Self { seed: Some(seed), ..Self::in_order(examples, global_batch)? })
    }

    /// Goes through `0..examples` without shuffling.
    pub fn in_order(examples: usize, global_batch: usize) -> Result<Self> {
        let examples = positive(examples, "a data set")?;
        Ok(Self { examples, global_batch: positive(global_batch, "a batch")?, seed: None, position: 0 })
    }

    /// This rank's batches for an evaluation, in which the ranks together see each example exactly once.
    ///
    /// `batch` counts this rank's examples only. Ranks may get different numbers of batches, or none. Those in
    /// `join` are left out.
    pub fn evaluation(
        comm: &Communicator,
        examples: usize,
        batch: usize,
    ) -> Result<impl Iterator<Item = Range<usize>> + use<>> {
        let batch = positive(batch, "a batch")?.get();
        let (mut rank, mut ranks) = (comm.rank(), comm.world_size());
        context::for_each_model(comm, |comm, model| {
            (rank, ranks) = match &model.active {
                Some(active) => (active.partition_point(|&other| other < comm.rank()), active.len()),
                None => (comm.rank(), comm.world_size()),
            };
            model.evaluators = ranks;
            (rank, ranks) = (rank / model.parts, ranks.div_ceil(model.parts));
        });
        let Range { start, end } = share(examples, rank, ranks);
        Ok((start..end).step_by(batch).map(move |first| first..end.min(first.saturating_add(batch))))
    }

    /// This rank's [`share`](dist_collectives::share) of the next global batch. It does not communicate.
    ///
    /// Once a model has been built on `comm`, the ranks that share a copy of it get the same examples.
    pub fn next_batch(&mut self, comm: &Communicator) -> Vec<usize> {
        let mut own = comm.share(self.global_batch.get());
        context::for_each_model(comm, |comm, model| {
            own = share(self.global_batch.get(), comm.rank() / model.parts, comm.world_size().div_ceil(model.parts));
            model.batches.deal(self.order(), self.position);
        });
        let batch = own.map(|offset| self.example_at(self.position + offset as u64)).collect();
        self.position += self.global_batch.get() as u64;
        batch
    }

    /// The length of the data set.
    pub fn examples(&self) -> usize {
        self.examples.get()
    }

    /// The epoch in which the next batch starts, counted from 0.
    pub fn epoch(&self) -> u64 {
        self.position / self.examples.get() as u64
    }

    pub(crate) fn order(&self) -> Order {
        Order { examples: self.examples, global_batch: self.global_batch, seed: self.seed }
    }

    /// Carries on in another order. The error says why that would skip or repeat examples.
    ///
    /// With `restart_epoch`, the next epoch begins instead.
    pub(crate) fn continued(&self, order: Order, restart_epoch: bool) -> Result<Self, String> {
        let (old, new) = (self.examples.get() as u64, order.examples.get() as u64);
        let (epoch, dealt) = (self.position / old, self.position % old);
        let keeps_order = order.seed == self.seed && (old == new || (self.seed.is_none() && dealt < new));
        let (epoch, dealt) = match dealt == 0 || keeps_order {
            true => (epoch, dealt),
            false if restart_epoch => (epoch + 1, 0),
            false => {
                return Err(format!(
                    "its Sampler is in the middle of an epoch of {}, and this run asks for {order}, which would skip \
                     or repeat examples: ask for the same, or begin a new epoch with Checkpoints::restart_epoch",
                    self.order()
                ));
            }
        };
        let Order { examples, global_batch, seed } = order;
        Ok(Self { examples, global_batch, seed, position: epoch.saturating_mul(new).saturating_add(dealt) })
    }

    /// The samplers anywhere in a state of the user's, by their JSON pointers.
    pub(crate) fn all_in(state: &Value) -> BTreeMap<String, Self> {
        let (mut found, mut rest) = (BTreeMap::new(), vec![(String::new(), state)]);
        while let Some((path, value)) = rest.pop() {
            let is_nested = |value: &Value| value.is_object() || value.is_array();
            match value {
                Value::Object(fields) => match Self::deserialize(value) {
                    Ok(sampler) if fields.len() == 4 => drop(found.insert(path, sampler)),
                    _ => rest.extend(fields.iter().filter(|(_, field)| is_nested(field)).map(|(name, field)| {
                        (format!("{path}/{}", name.replace('~', "~0").replace('/', "~1")), field)
                    })),
                },
                Value::Array(items) => {
                    let nested = items.iter().enumerate().filter(|(_, item)| is_nested(item));
                    rest.extend(nested.map(|(index, item)| (format!("{path}/{index}"), item)));
                }
                _ => {}
            }
        }
        found
    }

    fn example_at(&self, position: u64) -> usize {
        let len = self.examples.get() as u64;
        let (epoch, index) = (position / len, position % len);
        self.seed.map_or(index, |seed| permute(index, len, derive(seed, epoch))) as usize
    }
}

fn positive(examples: usize, what: &str) -> Result<NonZeroUsize> {
    NonZeroUsize::new(examples).ok_or_else(|| DdpError::invalid(format!("{what} needs at least one example")))
}

/// Where a pseudo-random permutation of `0..len` takes `index`.
///
/// A Feistel network permutes the smallest power of four that holds `len`. Applying it again until the result is in
/// range, fewer than four times on average, leaves a permutation of the range.
fn permute(mut index: u64, len: u64, key: u64) -> u64 {
    const ROUNDS: u64 = 8;
    let half_bits = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2);
    let mask = (1 << half_bits) - 1;
    loop {
        let (mut left, mut right) = (index >> half_bits, index & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left.wrapping_add(derive(key, right * ROUNDS + round)) & mask);
        }
        index = left << half_bits | right;
        if index < len {
            return index;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::permute;

    #[test]
    fn every_length_is_permuted() {
        for len in (1..70).chain([255, 256, 257, 1000]) {
            let mut order: Vec<_> = (0..len).map(|index| permute(index, len, len ^ 5)).collect();
            order.sort_unstable();
            assert!(order.into_iter().eq(0..len), "{len}");
        }
        assert!(permute(u64::MAX - 1, u64::MAX, 3) < u64::MAX);
    }

    #[test]
    fn every_example_comes_first_about_equally_often() {
        let mut firsts = [0; 10];
        (0..10_000).for_each(|key| firsts[permute(0, 10, key) as usize] += 1);
        assert!(firsts.iter().all(|count| (880..1120).contains(count)), "{firsts:?}");
    }
}
