use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::link::Payload;
use crate::link::wire::ShutdownResult;

fn reply(id: u64) -> Outcome {
    Outcome::Response(Status::Ok, Payload { body: id.to_le_bytes().into(), buffers: vec![] })
}

fn call(callee: usize, deadline: Instant) -> NewCall<'static> {
    NewCall { callee, deadline, cost: Cost::Bytes(0), one_way: None, nested: None, keep: None }
}

#[test]
fn a_call_that_timed_out_keeps_its_room_until_its_late_response() {
    let (now, mut effects) = (Instant::now(), Effects::default());
    let deadline = now + Duration::from_secs(1);
    let mut calls = Calls::new(0, 2, &RpcOptions::default().window_calls(1), u64::MAX);
    let first = calls.begin(&call(1, deadline)).unwrap();
    calls.watch(first, Waker::noop(), Some(deadline), &mut effects);
    assert_eq!(calls.next_timer(), Some(deadline));
    calls.expire(deadline, &mut effects);
    assert!(matches!(calls.take(first), Some(Outcome::Expired)));
    assert_eq!(
        (effects.wakers.len(), &effects.outbound[..]),
        (1, &[(1, Outbound::Note(Note::Cancel { id: first }))][..])
    );
    assert_eq!(calls.begin(&call(1, deadline)), Err(NoRoom::WindowFull));

    calls.answer(1, first, reply(first), deadline, &mut effects);
    let second = calls.begin(&call(1, deadline)).unwrap();
    calls.answer(1, first, reply(first), now, &mut effects);
    calls.answer(0, second, reply(second), now, &mut effects);
    assert!(calls.take(second).is_none(), "neither an old id nor another rank answers it");
}

#[test]
fn a_one_way_call_that_may_not_have_run_is_reported() {
    let (now, mut effects) = (Instant::now(), Effects::default());
    let mut calls = Calls::new(0, 3, &RpcOptions::default(), 0);
    let ids = [1, 1, 2].map(|callee| calls.begin(&NewCall { one_way: Some("log"), ..call(callee, now) }).unwrap());
    calls.answer(1, ids[0], reply(ids[0]), now, &mut effects);
    calls.fail(Some(2), &RpcError::Internal { reason: String::new() }, &mut effects);
    calls.sweep(now, &mut effects);
    assert!(matches!(effects.failures[..], [(2, _, Outcome::Failed(_)), (1, _, Outcome::Expired)]));
}

#[test]
fn cancelling_a_carried_call_tells_its_callee() {
    let (mut calls, mut effects) = (Calls::new(0, 2, &RpcOptions::default(), 0), Effects::default());
    let id = calls.begin(&NewCall { cost: Cost::Carried, ..call(1, Instant::now()) }).unwrap();
    calls.give_up(id, &mut effects);
    assert_eq!(effects.outbound, [(1, Outbound::Note(Note::Cancel { id }))]);
}

/// Ranks that call each other while they shut down. A call is served in two steps, and may make one more.
struct World {
    quiet: Vec<Quiescence>,
    activity: Vec<u64>,
    /// Caller, callee, how many calls will follow, and whether it has arrived.
    calls: Vec<(usize, usize, usize, bool)>,
    /// For each pair of ranks, the notes on their way; `None` tells of the sender's death.
    links: Vec<VecDeque<Option<Note>>>,
    dead: Option<usize>,
}

const RANKS: usize = 4;

impl World {
    fn act(&mut self, rank: usize, act: impl FnOnce(&mut Quiescence, &mut Effects)) {
        let mut effects = Effects::default();
        if self.dead != Some(rank) {
            act(&mut self.quiet[rank], &mut effects);
        }
        for (to, message) in effects.outbound {
            let Outbound::Note(note) = message else { unreachable!() };
            self.links[rank * RANKS + to].push_back(Some(note));
        }
    }

    fn step(&mut self, choice: usize) {
        let (kind, which) = (choice % 8, choice / 8);
        if kind == 0 && !self.calls.is_empty() {
            let (caller, callee, more, arrived) = self.calls.swap_remove(which % self.calls.len());
            let next = (callee + 1 + which / 4 % 3) % RANKS;
            if !arrived || more > 0 && self.dead != Some(next) {
                self.activity[callee] += 1;
                self.calls.push(if arrived { (callee, next, more - 1, false) } else { (caller, callee, more, true) });
            }
        } else if kind < 3 {
            let (rank, activity) = (which % RANKS, self.activity[which % RANKS]);
            if !self.calls.iter().any(|&(caller, callee, _, arrived)| caller == rank || arrived && callee == rank) {
                self.act(rank, |quiet, effects| quiet.report(activity, false, effects));
            }
        } else if let Some(note) = self.links[which % (RANKS * RANKS)].pop_front() {
            let (from, to) = (which / RANKS % RANKS, which % RANKS);
            self.act(to, |quiet, effects| match note {
                Some(note) => quiet.accept(from, note, Instant::now(), effects),
                None => quiet.lose(from, effects),
            });
        }
    }

    fn kill(&mut self, rank: usize) {
        self.dead = Some(rank);
        self.calls.retain(|&(caller, callee, ..)| caller != rank && callee != rank);
        (0..RANKS).for_each(|to| self.links[rank * RANKS + to].push_back(None));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_call_gets_its_own_outcome_and_leaves_nothing_behind(steps in vec((0..6_u8, any::<usize>()), 0..200)) {
        let (now, effects) = (Instant::now(), &mut Effects::default());
        let mut calls = Calls::new(0, 2, &RpcOptions::default().window_calls(4), 10);
        let (mut held, mut unanswered) = (Vec::new(), Vec::new());
        for (step, pick) in steps {
            match step {
                0 | 1 => match calls.begin(&call(1, now)) {
                    Ok(id) => [&mut held, &mut unanswered].into_iter().for_each(|ids| ids.push(id)),
                    Err(_) => prop_assert_eq!(unanswered.len(), 4),
                },
                2 if !unanswered.is_empty() => {
                    let id = unanswered.swap_remove(pick % unanswered.len());
                    calls.answer(1, id, reply(id), now, effects);
                }
                3 if !held.is_empty() => calls.watch(held[pick % held.len()], Waker::noop(), Some(now), effects),
                4 if !held.is_empty() => calls.detach(held.swap_remove(pick % held.len()), effects),
                5 if !held.is_empty() => {
                    let id = held.swap_remove(pick % held.len());
                    calls.give_up(id, effects);
                    match calls.take(id) {
                        Some(Outcome::Response(_, result)) => prop_assert_eq!(result.body, id.to_le_bytes()),
                        other => prop_assert!(matches!(other, Some(Outcome::Expired)) && unanswered.contains(&id)),
                    }
                }
                _ => {}
            }
            prop_assert!(unanswered.len() <= 4);
        }
        calls.fail(Some(1), &RpcError::Stopped, effects);
        prop_assert!(held.into_iter().all(|id| calls.take(id).is_some()));
        prop_assert!(calls.is_clear());
    }

    #[test]
    fn a_shutdown_ends_but_never_before_the_last_call(seed in any::<u64>(), depth in 0..20_usize, victim in 0..2 * RANKS, when in 0..60) {
        let mut world = World {
            quiet: (0..RANKS).map(|rank| Quiescence::new(rank, RANKS)).collect(),
            activity: vec![0, 0, 0, 1],
            calls: vec![(3, 1, depth, false)],
            links: vec![VecDeque::new(); RANKS * RANKS],
            dead: None,
        };
        let mut random = seed;
        for step in 0..9000 {
            if step == when && victim < RANKS {
                world.kill(victim);
            }
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            world.step((random >> 33) as usize);
            prop_assert!(world.calls.is_empty() || world.quiet.iter().all(|quiet| quiet.shutdown_result().is_none()));
        }
        let expected = ShutdownResult::Quiet { lost: world.dead.into_iter().collect() };
        for rank in (0..RANKS).filter(|&rank| world.dead != Some(rank)) {
            prop_assert_eq!(world.quiet[rank].shutdown_result(), Some(&expected));
        }
    }
}
