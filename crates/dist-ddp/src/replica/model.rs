//! What a model consists of, and the check that all ranks have the same one.

use std::collections::{BTreeMap, BTreeSet};

use dist_collectives::{Communicator, ElementType};

use crate::agree::check_equal;
use crate::{Buffer, DdpError, Options, Result};

/// Lending a bucket nests one call for each member, so their number is bounded.
const MAX_BUCKET_MEMBERS: usize = 128;

/// A named tensor of a model.
#[derive(Clone, Debug)]
pub struct Parameter<B> {
    pub(crate) spec: Spec,
    /// `None` where no rank keeps the whole tensor.
    pub(crate) values: Option<B>,
}

impl<B: Buffer> Parameter<B> {
    /// A parameter that is trained in place, in `values`.
    pub fn new(name: impl Into<String>, shape: &[usize], values: B) -> Self {
        Self { spec: Spec::new(name.into(), shape, values.element_type()), values: Some(values) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Trained,
    Frozen,
    Buffer,
}

/// All that the ranks must agree on about a parameter.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) name: String,
    /// Its other names, where the model ties weights.
    pub(crate) aliases: Vec<String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) element_type: ElementType,
    pub(crate) role: Role,
    /// The units that use it, in order.
    pub(crate) units: Vec<usize>,
    /// Whether every rank keeps it whole.
    pub(crate) resident: bool,
}

impl Spec {
    pub(crate) fn new(name: String, shape: &[usize], element_type: ElementType) -> Self {
        let (aliases, units) = (Vec::new(), Vec::new());
        Self { name, aliases, shape: shape.to_vec(), element_type, role: Role::Trained, units, resident: true }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.aliases).map(String::as_str)
    }

    pub(crate) fn role_under(&self, options: &Options) -> Role {
        if !self.element_type.is_float() || self.names().any(|name| options.is_buffer(name)) {
            Role::Buffer
        } else if self.names().any(|name| options.is_frozen(name)) {
            Role::Frozen
        } else {
            Role::Trained
        }
    }

    pub(super) fn describe(&self) -> String {
        let mut text = format!("{} {:?}", self.element_type, self.shape);
        if !self.aliases.is_empty() {
            text += &format!(" tied to `{}`", self.aliases.join("`, `"));
        }
        if !self.units.is_empty() {
            text += &format!(" in units {:?}{}", self.units, if self.resident { "" } else { " only" });
        }
        text
    }
}

/// The type in which a parameter's gradients add up and travel: half precision would lose the small ones.
pub(crate) fn gradient_type(element_type: ElementType) -> ElementType {
    if element_type == ElementType::F64 { ElementType::F64 } else { ElementType::F32 }
}

/// Fails on every rank unless all have the same parameters and options.
pub(super) fn check_same_everywhere(comm: &Communicator, specs: &[Spec], options: &Options) -> Result<()> {
    let own: BTreeMap<_, _> = specs.iter().map(|spec| (spec.name.clone(), spec.describe())).collect();
    let mut reference = own.clone();
    comm.broadcast_value(&mut reference, 0)?;

    let names: BTreeSet<_> = own.keys().chain(reference.keys()).collect();
    let describe = |model: &BTreeMap<String, String>, name| model.get(name).cloned().unwrap_or("missing".into());
    let difference = names.into_iter().find(|name| own.get(*name) != reference.get(*name));
    let difference = difference.map(|name| (name.clone(), describe(&own, name), describe(&reference, name)));
    for (rank, difference) in comm.all_gather_values(&difference)?.into_iter().enumerate() {
        if let Some((parameter, found, expected)) = difference {
            return Err(DdpError::ModelMismatch { rank, parameter, found, expected });
        }
    }
    check_equal("the options", comm.all_gather_values(&format!("{options:?}"))?.into_iter().enumerate())
}

/// Tensors that travel in one call.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Bucket {
    pub(super) members: Vec<usize>,
    pub(super) element_type: ElementType,
}

/// Puts the parameters `indices` into buckets of one unit and one type, which `as_type` derives from their own.
///
/// The buckets are in the order in which a backward pass completes them: from the last unit to the first, and then
/// what is in no unit.
pub(super) fn buckets(
    specs: &[Spec],
    indices: impl Iterator<Item = usize>,
    as_type: fn(ElementType) -> ElementType,
    bucket_bytes: usize,
) -> Vec<Bucket> {
    let kind = |index: usize| (specs[index].units.first(), as_type(specs[index].element_type));
    let mut indices: Vec<_> = indices.collect();
    indices.sort_by_cached_key(|&index| (std::cmp::Reverse(kind(index).0), kind(index).1.to_string()));

    let (mut buckets, mut room) = (Vec::<Bucket>::new(), 0);
    for index in indices {
        let element_type = kind(index).1;
        let bytes = specs[index].len() * element_type.size();
        let fits = |bucket: &&mut Bucket| {
            bytes <= room && bucket.members.len() < MAX_BUCKET_MEMBERS && kind(bucket.members[0]) == kind(index)
        };
        match buckets.last_mut().filter(fits) {
            Some(bucket) => bucket.members.push(index),
            None => {
                buckets.push(Bucket { members: vec![index], element_type });
                room = bucket_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    buckets
}

#[cfg(test)]
mod tests {
    use ElementType::{BF16, F32, F64};

    use super::*;

    #[test]
    fn buckets_keep_to_one_unit_one_type_and_their_size_and_start_at_the_last_unit() {
        let model = [(None, F32, 1), (Some(0), F32, 5), (Some(0), BF16, 5), (Some(0), F32, 1), (Some(0), F64, 1)];
        let model = model.into_iter().chain([(Some(1), F32, 99), (Some(1), F32, 1)]);
        let spec = |(unit, of, len): (Option<usize>, _, _)| Spec {
            units: unit.into_iter().collect(),
            ..Spec::new(String::new(), &[len], of)
        };
        let specs: Vec<_> = model.map(spec).collect();
        let members: Vec<_> = buckets(&specs, 0..7, gradient_type, 40).into_iter().map(|b| b.members).collect();
        assert_eq!(members, [&[5][..], &[6], &[1, 2], &[3], &[4], &[0]]);
    }
}
