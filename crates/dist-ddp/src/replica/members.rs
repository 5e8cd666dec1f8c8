//! Which ranks of a new generation train, and in which order.

use dist_collectives::Communicator;

use crate::Result;
use crate::layout::Layout;

/// Whether this process has joined a running job, and `comm` is the group that admitted it.
pub(super) fn is_joiner(comm: &Communicator) -> bool {
    comm.membership().joined.contains(&comm.job_rank())
}

/// Each rank's part of the model in a new generation. Joiners get those that the fewest have. Collective.
pub(super) fn assign_parts(job: &Communicator, layout: Layout, own: Option<usize>) -> Result<Vec<usize>> {
    if !layout.is_split() {
        return Ok(vec![0; job.world_size()]);
    }
    let (mut all, mut counts) = (vec![0; job.world_size()], vec![0; layout.parts().min(dist_core::config::MAX_RANKS)]);
    job.sub_group((0..job.world_size()).collect())?
        .all_gather(&[own.map_or(u64::MAX, |part| part as u64)], &mut all)?;
    all.iter().for_each(|&part| counts.get_mut(part as usize).into_iter().for_each(|count| *count += 1));
    let assign = |part: u64| {
        let rarest = (0..counts.len()).min_by_key(|&part| counts[part]).unwrap_or(0);
        if (part as usize) < counts.len() { part as usize } else { (counts[rarest] += 1, rarest).1 }
    };
    Ok(all.into_iter().map(assign).collect())
}

/// What a rank brings.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) part: usize,
    pub(crate) has_state: bool,
    pub(crate) stays: bool,
}

/// As many whole copies of a model of `parts` parts as the ranks that stay make up, one after the other.
pub(crate) fn whole_copies(candidates: &[Candidate], parts: usize) -> Vec<usize> {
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
