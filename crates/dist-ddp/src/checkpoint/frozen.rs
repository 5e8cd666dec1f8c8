//! Frozen weights that a checkpoint leaves out, and knows again by their checksums.

use crc32fast::Hasher;
use dist_collectives::{Collectives, ReduceOp};

use super::manifest::{Digest, Digests, TensorEntry};
use crate::error::list;
use crate::layout::overlap;
use crate::model::{Groups, Loader, Model};
use crate::{Buffer, Result};

/// Those of the parameters at `indices`. Collective.
///
/// A CRC is the exclusive or of those of its message's runs, each moved on by the bytes that follow it. So the ranks
/// need not bring a tensor together.
pub(crate) fn digests<B: Buffer>(model: &Model<B>, groups: &Groups<B::Comm>, indices: &[usize]) -> Result<Digests> {
    let own = |&index: &usize| {
        let spec = &model.specs[index];
        let Some(values) = model.wholes[index].as_ref().or(model.shares[index].as_ref()) else { return Ok(0) };
        let (held, size) = (if spec.resident { 0..spec.len() } else { model.held(index) }, spec.element_type.size());
        let (region, len) = (spec.region(), spec.whole_shape.iter().product::<usize>());
        values.read(|bytes| {
            region.runs(&spec.whole_shape, overlap(&held, &spec.owned())).fold(0, |sum, (place, run)| {
                let mut crc = Hasher::new();
                crc.update(&bytes[(run.start - held.start) * size..][..run.len() * size]);
                crc.combine(&Hasher::new_with_initial_len(0, ((len - place - run.len()) * size) as u64));
                sum ^ crc.finalize()
            })
        })
    };
    let mut all = indices.iter().map(own).collect::<Result<Vec<_>>>()?;
    let mut of_shares = all.clone();
    groups.shards.iter().try_for_each(|shards| shards.host().allreduce(&mut of_shares, ReduceOp::BitXor))?;
    (0..all.len()).filter(|&at| !model.specs[indices[at]].resident).for_each(|at| all[at] = of_shares[at]);
    groups.other_parts().try_for_each(|comm| comm.allreduce(&mut all, ReduceOp::BitXor))?;
    let digest = |(&index, crc32): (&usize, u32)| {
        let spec = &model.specs[index];
        let tensor = TensorEntry::new(spec.element_type, spec.whole_shape.clone(), Vec::new())?;
        Ok((spec.name.clone(), Digest { tensor, crc32 }))
    };
    indices.iter().zip(all).map(digest).collect()
}

/// Why the model is not the one that `saved` describes, if it is not. What differs is first read from `source`. Collective.
pub(crate) fn difference<B: Buffer>(
    model: &Model<B>,
    groups: &Groups<B::Comm>,
    saved: &Digests,
    source: Option<&Loader<B>>,
) -> Result<Option<String>> {
    let indices: Vec<_> = saved.keys().filter_map(|name| model.index_of(name)).collect();
    let differing = || -> Result<Vec<&String>> {
        let own = digests(model, groups, &indices)?;
        Ok(saved.iter().filter(|(name, digest)| own.get(*name) != Some(digest)).map(|(name, _)| name).collect())
    };
    let mut names = differing()?;
    if let Some(source) = source {
        let reload = |index: usize| {
            let values = source(&model.specs[index])?;
            model.wholes[index].iter().try_for_each(|whole| whole.copy_from(&values))?;
            model.shares[index].iter().try_for_each(|own| own.copy_from(&values.slice(model.shard.share(values.len()))))
        };
        let reloaded = names
            .iter()
            .filter_map(|name| model.index_of(name))
            .filter(|&it| model.specs[it].is_here())
            .try_for_each(reload);
        names = differing()?;
        reloaded?;
    }
    Ok((!names.is_empty()).then(|| {
        format!(
            "it was trained on another base model: the frozen {} here are not those that it left out. Start from the \
             same weights, in the same type",
            list(names)
        )
    }))
}
