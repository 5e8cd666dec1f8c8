//! Finding a rank whose copy of a parameter is not like the others.

use std::collections::HashMap;
use std::hash::Hash;

use super::{Groups, Model, Spec};
use crate::agree::{all_succeed, suspect};
use crate::buffer::checksum;
use crate::layout::Position;
use crate::{Buffer, DdpError, Result};

impl<B: Buffer> Model<B> {
    /// Compares a checksum of each `chosen` parameter among the ranks that keep a copy of it. Collective.
    pub(crate) fn check_replicas(&self, groups: &Groups<B::Comm>, chosen: impl Fn(&Spec) -> bool) -> Result<()> {
        let indices: Vec<_> = (0..self.specs.len()).filter(|&index| chosen(&self.specs[index])).collect();
        let of = |&index: &usize| self.wholes[index].as_ref().or(self.shares[index].as_ref()).map_or(Ok(0), checksum);
        let own = indices.iter().map(of).collect::<Result<Vec<_>>>().map(|checksums| (self.shard.index, checksums));
        let layout = self.position.layout;
        let all = all_succeed(groups.host(), own)?;
        for (place, spec) in indices.iter().map(|&index| &self.specs[index]).enumerate() {
            let copy = |(rank, (shard, checksums)): (usize, &(usize, Vec<u32>))| {
                let theirs = Position { layout, part: rank % layout.parts() };
                let elements =
                    (if spec.resident { 0 } else { *shard }, spec.split.as_ref().map(|_| theirs.tensor_rank()));
                (spec.holders.contains(&theirs.pipeline_rank()).then_some(elements), checksums.get(place).copied())
            };
            if let Some(rank) = odd_one_out(all.iter().enumerate().map(copy).collect()) {
                return Err(suspect(groups.host(), DdpError::Diverged { rank, parameter: spec.name.clone() }));
            }
        }
        Ok(())
    }
}

/// Among each rank's elements and checksum, the rank that the fewest with the same agree with, the highest in a tie.
fn odd_one_out<K: Copy + Eq + Hash>(copies: Vec<(K, Option<u32>)>) -> Option<usize> {
    let (mut votes, mut holders) = (HashMap::new(), HashMap::new());
    for copy in &copies {
        *votes.entry(copy).or_insert(0) += 1;
        *holders.entry(copy.0).or_insert(0) += 1;
    }
    let disputed = copies.iter().enumerate().rev().filter(|(_, copy)| votes[copy] < holders[&copy.0]);
    disputed.min_by_key(|(_, copy)| votes[copy]).map(|(rank, _)| rank)
}
