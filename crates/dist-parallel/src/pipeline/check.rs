//! Proves that the plans of all ranks end, whatever each pass takes.
//!
//! A send waits for nothing, and a pass only for its message. So if the ranks can finish in one order, they do in any.

use super::plan::{Order, Pass, Size};

/// Fails unless each pass runs once, in the order of its messages, with no more activations alive than `order` promises.
pub(super) fn check(order: Order, size: Size, plans: &[Vec<Pass>]) -> Result<(), String> {
    // By direction and stage, how many micro-batches are done.
    let (mut done, mut next) = ([(); 2].map(|()| vec![0; size.stages]), vec![0; size.ranks]);
    let (mut live, mut has_moved) = (vec![0; size.ranks], true);
    while std::mem::take(&mut has_moved) {
        for (rank, plan) in plans.iter().enumerate() {
            while let Some(&pass @ Pass { is_backward, stage, batch }) = plan.get(next[rank]) {
                let is_done = |it: Pass| it.batch < done[usize::from(it.is_backward)][it.stage];
                if stage % size.ranks != rank || done[usize::from(is_backward)][stage] != batch {
                    return Err(format!("rank {rank} runs {pass:?} out of turn"));
                } else if is_backward && !is_done(Pass { is_backward: false, ..pass }) {
                    return Err(format!("rank {rank} runs {pass:?} before its forward pass"));
                } else if pass.source(size).is_some_and(|source| !is_done(source)) {
                    break;
                }
                done[usize::from(is_backward)][stage] += 1;
                live[rank] = if is_backward { live[rank] - 1 } else { live[rank] + 1 };
                if live[rank] > order.most_live(size, rank) {
                    return Err(format!("rank {rank} holds the activations of {} passes", live[rank]));
                }
                (next[rank], has_moved) = (next[rank] + 1, true);
            }
        }
    }
    if let Some((rank, pass)) = (0..size.ranks).find_map(|rank| Some((rank, plans[rank].get(next[rank])?))) {
        return Err(format!("rank {rank} waits for ever in {pass:?}"));
    }
    let directions = if order == Order::ForwardOnly { 1 } else { 2 };
    match done[..directions].iter().flatten().all(|count| *count == size.batches) {
        true => Ok(()),
        false => Err("a pass is missing".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plans(order: Order, size: Size) -> Vec<Vec<Pass>> {
        (0..size.ranks).map(|rank| order.plan(size, rank)).collect()
    }

    #[test]
    fn every_plan_up_to_nine_ranks_is_sound() {
        for order in [Order::ForwardOnly, Order::GPipe, Order::OneForwardOneBackward] {
            for (ranks, stages) in (1..=9).flat_map(|ranks| (ranks..=4 * ranks).map(move |stages| (ranks, stages))) {
                for size in (0..30).map(|batches| Size { ranks, stages, batches }) {
                    assert_eq!(check(order, size, &plans(order, size)), Ok(()), "{order:?} {size:?}");
                }
            }
        }
    }

    #[test]
    fn the_checker_finds_a_deadlock_too_many_activations_and_a_missing_pass() {
        let (order, size) = (Order::OneForwardOneBackward, Size { ranks: 2, stages: 2, batches: 4 });
        assert_eq!([0, 1].map(|rank| order.most_live(size, rank)), [2, 1]);
        let mut facing = plans(order, size);
        facing[0].swap(1, 2);
        facing[1] = Order::GPipe.plan(size, 1);
        assert!(check(Order::GPipe, size, &facing).unwrap_err().contains("waits for ever"));
        assert!(check(order, size, &plans(Order::GPipe, size)).unwrap_err().contains("activations of 3 passes"));
        let mut short = plans(order, size);
        short[0].pop();
        assert_eq!(check(order, size, &short), Err("a pass is missing".to_owned()));
    }
}
