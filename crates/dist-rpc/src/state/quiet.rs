//! Finds out when all ranks are quiet.
//!
//! The lowest living rank coordinates. In each wave, every rank waits until it is shutting down and has no call under
//! way, then reports how many calls it has ever made or received. If two waves in a row have the same total, nothing
//! happened between them, so there was a moment at which all were quiet, and nothing can start again.

use super::Effects;
use crate::link::wire::{Note, Verdict};

pub(crate) struct Quiet {
    rank: usize,
    alive: Vec<bool>,
    /// The wave in which this rank has yet to report.
    owed: Option<u64>,
    verdict: Option<Verdict>,
    // The coordinator's part:
    wave: u64,
    reports: Vec<Option<u64>>,
    previous_total: Option<u64>,
}

impl Quiet {
    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        let (alive, reports) = (vec![true; ranks], vec![None; ranks]);
        Self { rank, alive, owed: Some(0), verdict: None, wave: 0, reports, previous_total: None }
    }

    pub(crate) fn coordinator(&self) -> usize {
        self.alive.iter().position(|&alive| alive).unwrap_or(self.rank)
    }

    pub(crate) fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }

    /// This rank is shutting down and quiet.
    pub(crate) fn report(&mut self, activity: u64, effects: &mut Effects) {
        if let Some(wave) = self.owed.take() {
            effects.note(self.coordinator(), Note::Report { wave, activity });
        }
    }

    pub(crate) fn accept(&mut self, from: usize, note: Note, effects: &mut Effects) {
        match note {
            _ if self.verdict.is_some() => {}
            // A report may come before this rank has learnt that it now coordinates.
            Note::Report { wave, activity } if wave == self.wave => {
                self.reports[from] = Some(activity);
                self.close_wave(effects);
            }
            Note::GiveUp if self.coordinator() == self.rank => {
                self.announce(Verdict::Late { late: self.unreported().collect() }, effects);
            }
            Note::Probe { wave } if from == self.coordinator() => self.owed = Some(wave),
            Note::Verdict(verdict) if from == self.coordinator() => self.verdict = Some(verdict),
            _ => {}
        }
    }

    pub(crate) fn lose(&mut self, rank: usize, effects: &mut Effects) {
        if rank == self.coordinator() {
            self.owed = Some(0);
        }
        self.alive[rank] = false;
        self.previous_total = None;
        self.close_wave(effects);
    }

    fn living(&self) -> impl Iterator<Item = usize> {
        (0..self.alive.len()).filter(|&rank| self.alive[rank])
    }

    fn unreported(&self) -> impl Iterator<Item = usize> {
        self.living().filter(|&rank| self.reports[rank].is_none())
    }

    fn close_wave(&mut self, effects: &mut Effects) {
        if self.verdict.is_some() || self.coordinator() != self.rank || self.unreported().next().is_some() {
            return;
        }
        let total = self.living().filter_map(|rank| self.reports[rank]).fold(0, u64::wrapping_add);
        if self.previous_total.replace(total) == Some(total) {
            let lost = (0..self.alive.len()).filter(|&rank| !self.alive[rank]).collect();
            return self.announce(Verdict::Quiet { lost }, effects);
        }
        self.wave += 1;
        self.reports.fill(None);
        self.living().for_each(|rank| effects.note(rank, Note::Probe { wave: self.wave }));
    }

    fn announce(&mut self, verdict: Verdict, effects: &mut Effects) {
        // This rank hears it last, and so does not stop before the others' copies are on their way.
        let others = self.living().filter(|&rank| rank != self.rank);
        others.chain([self.rank]).for_each(|rank| effects.note(rank, Note::Verdict(verdict.clone())));
        self.reports.fill(None);
        self.wave = u64::MAX;
    }
}
