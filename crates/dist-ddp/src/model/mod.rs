//! A model as named buffers, and the part of it that this rank holds.

mod bucket;
mod copies;
mod drift;
mod placement;
mod snapshot;
mod spec;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use bucket::{Bucket, buckets};
use dist_collectives::{Collectives, ElementType};
pub(crate) use placement::{Groups, Shard};
pub(crate) use snapshot::Snapshot;
pub use spec::Parameter;
pub(crate) use spec::{Role, Spec, members_of_units};

use crate::agree::{check_same, if_all_succeed};
use crate::buffer::{broadcast, converted};
use crate::layout::{Layout, Position, overlap};
use crate::{Buffer, DdpError, Options, Result, Strategy};

/// This rank's tensors. Each list goes by parameter index, which is the order of the names.
pub(crate) struct Model<B> {
    pub(crate) specs: Arc<[Spec]>,
    pub(crate) position: Position,
    pub(crate) shard: Shard,
    /// The parameters that this rank keeps whole.
    pub(crate) wholes: Vec<Option<B>>,
    /// Its shares of those that are sharded.
    pub(crate) shares: Vec<Option<B>>,
    /// Whether the shares are newer than the whole copies of the same parameters.
    pub(crate) wholes_are_stale: bool,
}

/// Gives a rank of the first copy its part of the first values of a parameter that is sharded.
pub(crate) type Loader<'a, B> = dyn Fn(&Spec) -> Result<B> + 'a;

impl<B: Buffer> Model<B> {
    /// Checks that all ranks have the same parameters and options, and gives them rank 0's values. Collective.
    ///
    /// Without `load`, it is alone and its shares are empty: a joiner gets them later, from its peers.
    pub(crate) fn distribute(
        comm: &B::Comm,
        mut parameters: Vec<Parameter<B>>,
        (options, position): (&Options, Position),
        load: Option<&Loader<B>>,
    ) -> Result<(Self, Groups<B::Comm>)> {
        let host = comm.host();
        parameters.sort_by(|a, b| a.spec.name.cmp(&b.spec.name));
        let with_role = |Parameter { spec, values }| (Spec { role: spec.role_under(options), ..spec }, values);
        let (specs, wholes): (Vec<_>, Vec<_>) = parameters.into_iter().map(with_role).unzip();
        check_same(host, &options.settings(), 1)?;
        spec::check_same_everywhere(host, &specs)?;
        let layout = if load.is_some() { position.layout } else { Layout::default() };
        if_all_succeed(host, check(host.world_size() / layout.parts(), &specs, &wholes, options))?;

        let groups = Groups::new(comm, options.strategy, layout, &specs)?;
        let data = groups.data();
        let shard = Shard::new(options.strategy, data.host().rank(), data.host().world_size());
        let share = |(spec, whole): (&Spec, &Option<B>)| {
            let is_sharded = !spec.resident || (options.strategy != Strategy::NoShard && spec.role == Role::Trained);
            let needed = is_sharded && spec.is_here();
            let Some(load) = load else { return needed.then(|| B::zeros(comm, spec.element_type, &[0])).transpose() };
            let first =
                || if data.host().rank() == 0 { load(spec) } else { B::zeros(comm, spec.element_type, &spec.shape) };
            let whole =
                if spec.resident { whole.clone() } else { if_all_succeed(host, needed.then(first).transpose())? };
            let Some(whole) = whole else { return Ok(None) };
            broadcast(data, &whole, 0)?;
            copies::equalize(&groups, spec, &whole)?;
            needed.then(|| converted(comm, &whole.slice(shard.share(spec.len())), spec.element_type)).transpose()
        };
        let shares = specs.iter().zip(&wholes).map(share).collect::<Result<_>>()?;
        Ok((Self { specs: specs.into(), position, shard, wholes, shares, wholes_are_stale: false }, groups))
    }

    /// The elements of its part of a trained parameter that this rank updates.
    pub(crate) fn held(&self, index: usize) -> Range<usize> {
        self.shard.share(self.specs[index].len())
    }

    /// Those of them that it [owns](Spec::owned), counted from the first that it updates.
    pub(crate) fn owned(&self, index: usize) -> Range<usize> {
        let held = self.held(index);
        let owned = overlap(&held, &self.specs[index].owned());
        owned.start - held.start..owned.end - held.start
    }

    pub(crate) fn index_of(&self, name: &str) -> Option<usize> {
        self.specs.binary_search_by_key(&name, |spec| &spec.name).ok()
    }

    /// What this rank updates: the parameter, or this rank's share of it. `None` unless it is trained.
    pub(crate) fn trained(&self, index: usize) -> Option<&B> {
        let values = self.shares.get(index)?.as_ref().or(self.wholes[index].as_ref());
        values.filter(|_| self.specs[index].role == Role::Trained)
    }

    /// All that this rank updates, with each parameter's index.
    pub(crate) fn all_trained(&self) -> impl Iterator<Item = (usize, &B)> {
        (0..self.specs.len()).filter_map(|index| Some((index, self.trained(index)?)))
    }

    pub(crate) fn trains_f16(&self) -> bool {
        self.specs.iter().any(|spec| spec.role == Role::Trained && spec.element_type == ElementType::F16)
    }

    /// The tensors that the forward pass itself changes.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &B> {
        self.specs.iter().zip(&self.wholes).filter(|(spec, _)| spec.role == Role::Buffer).flat_map(|(_, whole)| whole)
    }

    /// Where a sharded parameter is also kept whole, the model may have been given new values there.
    pub(crate) fn follow_wholes(&self) -> Result<()> {
        self.wholes.iter().zip(&self.shares).try_for_each(|pair| match pair {
            (Some(whole), Some(own)) if !self.wholes_are_stale => {
                own.copy_from(&whole.slice(self.shard.share(whole.len())))
            }
            _ => Ok(()),
        })
    }
}

fn check<B: Buffer>(ranks: usize, specs: &[Spec], values: &[Option<B>], options: &Options) -> Result<()> {
    if let Some(twins) = specs.windows(2).find(|pair| pair[0].name == pair[1].name) {
        return Err(DdpError::invalid(format!("two parameters have the name `{}`", twins[0].name)));
    }
    for (Spec { name, shape, .. }, values) in specs.iter().zip(values) {
        if let Some(len) = values.as_ref().map(B::len).filter(|len| *len != shape.iter().product::<usize>()) {
            return Err(DdpError::invalid(format!("parameter `{name}` has the shape {shape:?}, but {len} values")));
        }
    }
    options.check(ranks, &specs.iter().flat_map(Spec::names).collect())?;
    if !specs.iter().any(|spec| spec.role == Role::Trained) {
        return Err(DdpError::invalid("the model has no trainable parameter: build it before distributing it"));
    }
    Ok(())
}
