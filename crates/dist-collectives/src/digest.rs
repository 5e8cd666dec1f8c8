//! Lists and names that ranks compare, cut down to fit a signature.

/// 32 bits, never 0, that stand for a list of numbers. The same in every build.
pub(crate) fn digest(numbers: impl IntoIterator<Item = usize>) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |state: u64, number: u64| (state.rotate_left(29) ^ number).wrapping_mul(ODD);
    let state = numbers.into_iter().fold(ODD, |state, number| mix(state, number as u64));
    (mix(state, 0) >> 32).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_depend_on_order_and_on_zeros() {
        let lists: [&[usize]; 6] = [&[], &[0], &[0, 0], &[1, 2], &[2, 1], &[1, 2, 0]];
        let digests: std::collections::HashSet<u64> = lists.iter().map(|list| digest(list.iter().copied())).collect();
        assert_eq!(digests.len(), lists.len());
    }
}
