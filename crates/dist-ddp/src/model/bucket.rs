//! Which tensors travel together.

use dist_collectives::ElementType;

use super::spec::Spec;

/// Lending a bucket nests one call for each member, so their number is bounded.
const MAX_BUCKET_MEMBERS: usize = 128;

/// Tensors that travel in one call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) members: Vec<usize>,
    pub(crate) element_type: ElementType,
}

/// Puts the parameters `indices` into buckets of one unit and one type, which `as_type` derives from their own.
///
/// The buckets are in the order in which a backward pass completes them: from the last unit to the first, and then
/// what is in no unit.
pub(crate) fn buckets(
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
        // All tensor ranks must have the same buckets, to ask for the same transfers.
        let bytes = specs[index].largest_len() * element_type.size();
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
    use crate::buffer::gradient_type;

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
