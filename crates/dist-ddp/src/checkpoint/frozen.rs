//! Frozen weights that a checkpoint leaves out, and knows again by their checksums.

use dist_collectives::Collectives;

use super::manifest::{Digest, Digests, TensorEntry};
use crate::buffer::checksum;
use crate::error::list;
use crate::model::{Groups, Loader, Model};
use crate::{Buffer, Result};

/// Those of the parameters at `indices`. Collective.
pub(crate) fn digests<B: Buffer>(model: &Model<B>, groups: &Groups<B::Comm>, indices: &[usize]) -> Result<Digests> {
    let own = |&index: &usize| model.wholes[index].as_ref().or(model.shares[index].as_ref()).map_or(Ok(0), checksum);
    let own = indices.iter().map(own).collect::<Result<Vec<_>>>()?;
    let mut all = own.repeat(model.shard.count);
    if let Some(shards) = &groups.shards {
        shards.host().all_gather(&own, &mut all)?;
    }
    let digest = |(at, &index): (usize, &usize)| {
        let (spec, mut whole) = (&model.specs[index], crc32fast::Hasher::new());
        for shard in model.shard.all() {
            let bytes = shard.share(spec.len()).len() * spec.element_type.size();
            whole.combine(&crc32fast::Hasher::new_with_initial_len(all[shard.index * own.len() + at], bytes as u64));
        }
        let crc32 = if spec.resident { own[at] } else { whole.finalize() };
        let tensor = TensorEntry::new(spec.element_type, spec.shape.clone(), Vec::new())?;
        Ok((spec.name.clone(), Digest { tensor, crc32 }))
    };
    indices.iter().enumerate().map(digest).collect()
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
        let reloaded = names.iter().filter_map(|name| model.index_of(name)).try_for_each(reload);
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
