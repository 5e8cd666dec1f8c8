//! Which ranks of a new generation train, and in which order.

/// What a rank brings.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) part: usize,
    pub(super) has_state: bool,
    pub(super) stays: bool,
}

/// As many whole copies of a model of `parts` parts as the ranks that stay make up, one after the other.
pub(super) fn whole_copies(candidates: &[Candidate], parts: usize) -> Vec<usize> {
    let mut by_part = vec![Vec::new(); parts];
    (0..candidates.len())
        .filter(|&rank| candidates[rank].stays)
        .for_each(|rank| by_part[candidates[rank].part].push(rank));
    let copies = by_part.iter().map(Vec::len).min().unwrap_or(0);
    for ranks in &mut by_part {
        ranks.sort_by_key(|&rank| !candidates[rank].has_state);
        ranks.truncate(copies);
        ranks.sort_unstable();
    }
    (0..copies).flat_map(|copy| by_part.iter().map(move |ranks| ranks[copy])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_joiner_takes_its_part_s_place_and_is_the_first_to_be_left_out() {
        let ranks = [(1, true), (0, true), (1, true), (0, false), (0, false)];
        let ranks = ranks.map(|(part, has_state)| Candidate { part, has_state, stays: true });
        assert_eq!(whole_copies(&ranks, 2), [1, 0, 3, 2]);
        assert_eq!(whole_copies(&ranks[..3], 2), [1, 0]);
        assert!(whole_copies(&ranks[..1], 2).is_empty());
    }
}
