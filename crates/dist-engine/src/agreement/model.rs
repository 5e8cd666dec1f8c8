//! A model checker for the agreement: every order of events in small jobs, and seeded walks through larger ones.
//!
//! Any rank may suspect any other at any moment, and any message may wait for ever. That covers freezes and partitions.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use dist_core::membership::{JoinRequest, View};

use super::{Action, Agreement, Message};
use crate::mix;

/// How much may still happen.
#[derive(Clone, Copy, Debug, Default, Hash)]
struct Budget {
    generations: u64,
    suspicions: u8,
    crashes: u8,
    joins: u8,
    /// A flaw for the checker to find: a rank's end counts even for those that it excluded.
    forgets_exclusions: bool,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Enter { rank: usize, with_join_request: bool },
    Deliver { from: usize, to: usize },
    Suspect { rank: usize, other: usize },
    Crash { rank: usize },
    SeeExit { rank: usize, other: usize },
}

#[derive(Clone, Hash)]
struct World {
    /// By job rank. A rank that has crashed, or has yet to hear that it has joined, has none.
    ranks: Vec<Option<Arc<Agreement>>>,
    crashed: Vec<usize>,
    channels: BTreeMap<(usize, usize), VecDeque<Message>>,
    /// Each generation, as the first rank to install it saw it.
    views: Vec<Arc<View>>,
    budget: Budget,
}

impl World {
    fn new(ranks: usize, budget: Budget) -> Self {
        let view = Arc::new(View::first(ranks));
        let ranks = (0..ranks).map(|rank| Some(Arc::new(Agreement::new(rank, Arc::clone(&view))))).collect();
        Self { ranks, crashed: Vec::new(), channels: BTreeMap::new(), views: vec![view], budget }
    }

    fn running(&self) -> impl Iterator<Item = &Agreement> {
        self.ranks.iter().flatten().map(|rank| &**rank).filter(|rank| !rank.has_stopped)
    }

    fn events(&self) -> Vec<Event> {
        let mut events: Vec<_> = self.channels.keys().map(|&(from, to)| Event::Deliver { from, to }).collect();
        for agreement in self.running() {
            let rank = agreement.rank;
            if self.budget.crashes > 0 {
                events.push(Event::Crash { rank });
            }
            if agreement.view.generation == self.budget.generations {
                continue;
            }
            if agreement.round.join_requests.is_none() {
                let choices = if self.budget.joins > 0 { &[false, true][..] } else { &[false] };
                events.extend(choices.iter().map(|&with_join_request| Event::Enter { rank, with_join_request }));
            }
            for &other in agreement.view.ranks.iter().filter(|&&other| other != rank) {
                let has_crashed = self.crashed.contains(&other);
                if !agreement.suspects.contains(&other) && (has_crashed || self.budget.suspicions > 0) {
                    events.push(Event::Suspect { rank, other });
                }
                // A rank that crashes may never have sent the rest of a channel, but it excludes before it votes.
                let is_excluded =
                    self.channels.get(&(other, rank)).is_some_and(|rest| rest.contains(&Message::Exclude));
                let is_new = !agreement.round.exited.contains(&other) && !agreement.excluded_by.contains(&other);
                if has_crashed && is_new && (!is_excluded || self.budget.forgets_exclusions) {
                    events.push(Event::SeeExit { rank, other });
                }
            }
        }
        events
    }

    fn apply(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::Enter { rank, with_join_request } => {
                let join_request = JoinRequest { token: [self.budget.joins; 16], ..JoinRequest::default() };
                self.budget.joins -= u8::from(with_join_request);
                self.act(rank, |agreement| {
                    agreement.enter(with_join_request.then_some(join_request).into_iter().collect())
                })
            }
            Event::Deliver { from, to } => {
                let channel = self.channels.get_mut(&(from, to)).unwrap();
                let message = channel.pop_front().unwrap();
                self.channels.retain(|_, channel| !channel.is_empty());
                self.act(to, |agreement| agreement.receive(from, message))
            }
            Event::Suspect { rank, other } => {
                self.budget.suspicions -= u8::from(!self.crashed.contains(&other));
                self.act(rank, |agreement| agreement.suspect(&[other], &[]))
            }
            Event::Crash { rank } => {
                self.budget.crashes -= 1;
                self.ranks[rank] = None;
                self.crashed.insert(self.crashed.partition_point(|&other| other < rank), rank);
                self.channels.retain(|&(_, to), _| to != rank);
                Ok(())
            }
            Event::SeeExit { rank, other } => {
                self.channels.remove(&(other, rank));
                self.act(rank, |agreement| agreement.suspect(&[other], &[other]))
            }
        }
    }

    /// Gives a rank an input, carries out its actions, and checks that no generation has two views.
    fn act(&mut self, rank: usize, input: impl FnOnce(&mut Agreement)) -> Result<(), String> {
        let Some(agreement) = self.ranks[rank].as_mut().map(Arc::make_mut) else { return Ok(()) };
        input(agreement);
        let actions: Vec<_> = std::iter::from_fn(|| agreement.next_action()).collect();
        for action in actions {
            match action {
                Action::Send(to, message) if self.running().any(|other| other.rank == to) => {
                    self.channels.entry((rank, to)).or_default().push_back(message);
                }
                Action::Install(view) => match self.views.get(view.generation as usize) {
                    Some(first) if *first != view => return Err(format!("two groups: {first:?} and {view:?}")),
                    Some(_) => {}
                    None => {
                        let start = |(rank, _)| Some(Arc::new(Agreement::new(rank, Arc::clone(&view))));
                        self.ranks.extend(view.joiner_ranks().map(start));
                        self.views.push(view);
                    }
                },
                Action::Send(..) | Action::Vote(_) | Action::Excluded(_) => {}
            }
        }
        Ok(())
    }

    /// With no further fault, every rank that has entered gets its generation, is excluded, or finds that it has no
    /// quorum and stops. Heartbeats end where a rank stops or suspects another, so that one suspects it in turn.
    fn check_progress(mut self) -> Result<(), String> {
        self.budget.suspicions = u8::MAX;
        while let Some(event) = self.next_fair_event() {
            self.apply(event)?;
        }
        let waiting: Vec<&Agreement> = self.running().filter(|rank| rank.round.join_requests.is_some()).collect();
        if let Some(rank) = waiting.iter().find(|rank| !rank.has_quorum(&[])).map(|rank| rank.rank) {
            return self.act(rank, Agreement::stop).and_then(|()| self.check_progress());
        }
        waiting.first().map_or(Ok(()), |stuck| Err(format!("a rank waits for ever: {stuck:?}")))
    }

    fn next_fair_event(&self) -> Option<Event> {
        let delivery = self.channels.keys().next().map(|&(from, to)| Event::Deliver { from, to });
        delivery.or_else(|| {
            self.running().find_map(|agreement| {
                let rank = agreement.rank;
                let is_silent = |&other: &usize| {
                    let other = self.running().find(|running| running.rank == other);
                    other.is_none_or(|other| other.suspects.contains(&rank) || !other.view.contains(rank))
                };
                let is_wanted = agreement.has_begun() && agreement.round.join_requests.is_none();
                let suspicion = agreement.trusted().find(is_silent).map(|other| Event::Suspect { rank, other });
                suspicion.or(is_wanted.then_some(Event::Enter { rank, with_join_request: false }))
            })
        })
    }
}

/// Visits every state, and gives how many there are.
fn explore(ranks: usize, budget: Budget) -> Result<usize, String> {
    fn visit(world: &World, seen: &mut HashSet<u64>) -> Result<(), String> {
        if !seen.insert(BuildHasherDefault::<DefaultHasher>::default().hash_one(world)) {
            return Ok(());
        }
        if world.channels.is_empty() {
            world.clone().check_progress()?;
        }
        world.events().into_iter().try_for_each(|event| {
            let mut next = world.clone();
            next.apply(event).and_then(|()| visit(&next, seen)).map_err(|flaw| format!("{event:?}\n{flaw}"))
        })
    }
    let mut seen = HashSet::new();
    visit(&World::new(ranks, budget), &mut seen).map(|()| seen.len())
}

fn check(ranks: usize, generations: u64, suspicions: u8, crashes: u8, joins: u8) {
    let budget = Budget { generations, suspicions, crashes, joins, forgets_exclusions: false };
    let states = explore(ranks, budget).unwrap_or_else(|flaw| panic!("{ranks} ranks, {budget:?}:\n{flaw}"));
    println!("{ranks} ranks, {budget:?}: {states} states");
}

#[test]
fn every_history_of_a_small_job_agrees_and_ends() {
    check(3, 1, 1, 1, 0);
}

#[test]
#[ignore = "takes a minute; `cargo xtask integration --model` runs it"]
fn every_history_of_a_larger_job_agrees_and_ends() {
    check(2, 2, 2, 2, 1);
    check(3, 1, 2, 0, 1);
    check(3, 1, 1, 2, 0);
    check(3, 1, 2, 1, 0);
}

#[test]
fn the_checker_finds_two_groups_if_every_exit_counts() {
    let budget = Budget { generations: 1, suspicions: 1, crashes: 1, joins: 0, forgets_exclusions: true };
    assert!(explore(2, budget).unwrap_err().contains("two groups"));
}

#[test]
fn seeded_histories_of_up_to_seven_ranks_agree_and_end() {
    let mut generations = 0;
    for seed in 0..2000 {
        let mut random = seed;
        let mut draw = |below: usize| {
            random = mix(random, 1);
            (random >> 16) as usize % below
        };
        let (suspicions, crashes, joins) = (draw(4) as u8, draw(5) as u8, draw(4) as u8);
        let mut world =
            World::new(2 + draw(6), Budget { generations: 4, suspicions, crashes, joins, forgets_exclusions: false });
        for _ in 0..draw(400) {
            // Faults are rare, so that they also strike late.
            let is_fault = |event: &Event| matches!(event, Event::Crash { .. } | Event::Suspect { .. });
            let mut events = world.events();
            if draw(12) > 0 {
                events.retain(|event| !is_fault(event));
            }
            if !events.is_empty() {
                world.apply(events[draw(events.len())]).unwrap_or_else(|flaw| panic!("seed {seed}: {flaw}"));
            }
        }
        generations += world.views.len() - 1;
        world.check_progress().unwrap_or_else(|flaw| panic!("seed {seed}: {flaw}"));
    }
    assert!(generations > 2000, "only {generations} generations were reached");
}
