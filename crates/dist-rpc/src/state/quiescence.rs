//! Finds out when all ranks are quiet.
//!
//! The lowest living rank coordinates. In each wave, every rank waits until it is shutting down and has no call under
//! way, then reports how many calls it has ever made or received. If two waves in a row have the same total, nothing
//! happened between them, so there was a moment at which all were quiet, and nothing can start again, unless
//! the holder of a responder starts it. So the *last* waves follow, in which a rank also waits for its responders.

use std::collections::BTreeSet;
use std::time::Instant;

use super::Effects;
use crate::link::wire::{Note, ShutdownResult};

pub(crate) struct Quiescence {
    rank: usize,
    alive: Vec<bool>,
    has_said_goodbye: Vec<bool>,
    /// Who was late when some rank's time was up, and when this rank heard of it.
    pub(crate) late: Option<(Instant, Vec<usize>)>,
    /// The wave in which this rank has yet to report.
    owed: Option<u64>,
    is_last: bool,
    /// Whom this rank has said that it waits for, and whom the coordinator has said that all wait for.
    awaited: Vec<usize>,
    held_up_by: Option<Vec<usize>>,
    shutdown_result: Option<ShutdownResult>,
    // The coordinator's part:
    wave: u64,
    reports: Vec<Option<u64>>,
    waits: Vec<Vec<usize>>,
    previous_total: Option<u64>,
}

impl Quiescence {
    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        let (alive, reports) = (vec![true; ranks], vec![None; ranks]);
        Self {
            rank,
            alive,
            has_said_goodbye: vec![false; ranks],
            late: None,
            owed: Some(0),
            is_last: false,
            awaited: Vec::new(),
            held_up_by: None,
            shutdown_result: None,
            wave: 0,
            reports,
            waits: vec![Vec::new(); ranks],
            previous_total: None,
        }
    }

    /// Ranks have joined, which owe a report for the first wave, unless they hear of a later one.
    pub(crate) fn grow(&mut self, ranks: usize, effects: &mut Effects) {
        let joiners = (self.alive.len()..ranks).filter(|_| (1..u64::MAX).contains(&self.wave));
        joiners.for_each(|rank| effects.note(rank, Note::Probe { wave: self.wave, last: self.is_last }));
        self.alive.resize(ranks, true);
        self.has_said_goodbye.resize(ranks, false);
        self.reports.resize(ranks, None);
        self.waits.resize(ranks, Vec::new());
        self.previous_total = None;
    }

    pub(crate) fn coordinator(&self) -> usize {
        self.alive.iter().position(|&alive| alive).unwrap_or(self.rank)
    }

    pub(crate) fn shutdown_result(&self) -> Option<&ShutdownResult> {
        self.shutdown_result.as_ref()
    }

    /// The ranks that the shutdown waited for when the coordinator was last asked, or it, if it has not answered.
    pub(crate) fn held_up_by(&self) -> Vec<usize> {
        self.held_up_by.clone().unwrap_or_else(|| vec![self.coordinator()])
    }

    /// This rank is shutting down, and has nothing under way but calls to these ranks. None says that it has more.
    pub(crate) fn wait_for(&mut self, callees: Vec<usize>, effects: &mut Effects) {
        if self.awaited != callees {
            self.awaited.clone_from(&callees);
            effects.note(self.coordinator(), Note::WaitsFor(callees));
        }
    }

    /// This rank is shutting down and quiet.
    pub(crate) fn report(&mut self, activity: u64, has_responders: bool, effects: &mut Effects) {
        if let Some(wave) = self.owed.take_if(|_| !(self.is_last && has_responders)) {
            effects.note(self.coordinator(), Note::Report { wave, activity });
        }
    }

    pub(crate) fn accept(&mut self, from: usize, note: Note, now: Instant, effects: &mut Effects) {
        match note {
            _ if self.shutdown_result.is_some() => {}
            // A report may come before this rank has learnt that it now coordinates.
            Note::Report { wave, activity } if wave == self.wave => {
                self.reports[from] = Some(activity);
                self.close_wave(effects);
            }
            Note::GiveUp if self.coordinator() == self.rank => {
                // The others may be about to give up too, by when this rank may have stopped. It hears it last.
                let others = self.living().filter(|&rank| from == self.rank && rank != from);
                let late = Note::ShutdownResult(ShutdownResult::Late { late: self.late() });
                others.chain([from]).for_each(|rank| effects.note(rank, late.clone()));
            }
            Note::Goodbye => self.has_said_goodbye[from] = true,
            Note::ShutdownResult(ShutdownResult::Late { late }) => self.late = Some((now, late)),
            Note::WaitsFor(callees) => self.waits[from] = callees,
            Note::WhoIsLate if self.coordinator() == self.rank => effects.note(from, Note::HeldUp(self.late())),
            Note::HeldUp(late) if from == self.coordinator() => self.held_up_by = Some(late),
            Note::Probe { wave, last } if from == self.coordinator() => (self.owed, self.is_last) = (Some(wave), last),
            Note::ShutdownResult(shutdown_result) if from == self.coordinator() => {
                self.shutdown_result = Some(shutdown_result)
            }
            _ => {}
        }
    }

    pub(crate) fn lose(&mut self, rank: usize, effects: &mut Effects) {
        if rank == self.coordinator() {
            (self.owed, self.awaited, self.held_up_by) = (Some(0), Vec::new(), None);
        }
        self.alive[rank] = false;
        self.previous_total = None;
        self.close_wave(effects);
    }

    pub(crate) fn living(&self) -> impl Iterator<Item = usize> {
        (0..self.alive.len()).filter(|&rank| self.alive[rank])
    }

    fn unreported(&self) -> impl Iterator<Item = usize> {
        self.living().filter(|&rank| self.reports[rank].is_none())
    }

    /// The ranks that hold the wave up, and none that only wait for those.
    fn late(&self) -> Vec<usize> {
        let mut unseen = Vec::from_iter(self.unreported());
        let mut seen = BTreeSet::new();
        while let Some(rank) = unseen.pop() {
            if self.alive.get(rank) == Some(&true) && seen.insert(rank) {
                unseen.extend(&self.waits[rank]);
            }
        }
        let ends = Vec::from_iter(seen.iter().copied().filter(|&rank| self.waits[rank].is_empty()));
        if ends.is_empty() { seen.into_iter().collect() } else { ends }
    }

    fn close_wave(&mut self, effects: &mut Effects) {
        if self.shutdown_result.is_some() || self.coordinator() != self.rank || self.unreported().next().is_some() {
            return;
        }
        let total = self.living().filter_map(|rank| self.reports[rank]).fold(0, u64::wrapping_add);
        if self.previous_total.replace(total) == Some(total) && std::mem::replace(&mut self.is_last, true) {
            let lost =
                (0..self.alive.len()).filter(|&rank| !self.alive[rank] && !self.has_said_goodbye[rank]).collect();
            return self.announce(ShutdownResult::Quiet { lost }, effects);
        }
        self.wave += 1;
        self.reports.fill(None);
        self.living().for_each(|rank| effects.note(rank, Note::Probe { wave: self.wave, last: self.is_last }));
    }

    fn announce(&mut self, shutdown_result: ShutdownResult, effects: &mut Effects) {
        // This rank hears it last, and so does not stop before the others' copies are on their way.
        let others = self.living().filter(|&rank| rank != self.rank);
        others.chain([self.rank]).for_each(|rank| effects.note(rank, Note::ShutdownResult(shutdown_result.clone())));
        self.reports.fill(None);
        self.wave = u64::MAX;
    }
}
