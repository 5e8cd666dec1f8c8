//! Finds the fastest of a few ways to make a call, by timing them on the program's own calls.
//!
//! Which way wins depends on the processor, on how far apart the ranks run, and on what the program does with its
//! buffers, and the last two change as it runs. So calls are put in classes by kind and size, and each class now and
//! then holds a *trial*, in which every option takes a few calls in a row. Trials follow from the count of calls alone,
//! so ranks that make the same calls try the same option at the same time.

use std::time::Instant;

/// The most options that a call can have.
const MOST_OPTIONS: usize = 4;
/// In a trial an option takes enough calls to move this much, within these bounds.
const TRIAL_BYTES: usize = 4 << 20;
const FEWEST_CALLS: usize = 2;
const MOST_CALLS: usize = 32;
/// The calls between two trials, as a multiple of those that one option takes: after the first trial, and at most.
const FIRST_REST: usize = 16;
const LONGEST_REST: usize = 256;
/// An option with a score above this takes part only in one of so many trials, and the best runs in its place.
const HOPELESS: f32 = 1.8;
const HOPELESS_EVERY: usize = 4;
/// Where a call leaves its buffers in the caches changes the time that the program takes over them. So the time until
/// the next call counts too, up to this many nanoseconds a byte. A longer one is other work.
const MOST_GAP: f32 = 0.25;

#[derive(Default)]
pub struct Tuner {
    classes: Vec<Class>,
    /// The call of a trial that has not been counted yet.
    sample: Option<Sample>,
}

struct Sample {
    class: usize,
    bytes: usize,
    began: Instant,
    ended: Instant,
}

struct Class {
    /// The kind of call, and the logarithm of its size.
    key: (u8, u32),
    options: usize,
    /// How many calls an option takes in a trial.
    run: usize,
    /// Since the last trial began.
    calls: usize,
    rest: usize,
    trials: usize,
    best: usize,
    /// Nanoseconds a byte: of each call of the current run, and of each option in the current trial.
    samples: [f32; MOST_CALLS],
    costs: [f32; MOST_OPTIONS],
    /// Each option's cost over the lowest, with each trial counting as much as all before it.
    scores: Option<[f32; MOST_OPTIONS]>,
}

impl Tuner {
    /// Chooses among `options`, of which the first should be the likeliest. A `kind` and size always has as many.
    #[inline]
    pub fn choose(&mut self, kind: u8, bytes: usize, options: usize) -> usize {
        self.choose_at(kind, bytes, options, Instant::now)
    }

    /// Is called when the call that was chosen for has ended.
    #[inline]
    pub fn end(&mut self) {
        self.end_at(Instant::now);
    }

    fn choose_at(&mut self, kind: u8, bytes: usize, options: usize, now: impl Fn() -> Instant) -> usize {
        if let Some(Sample { class, bytes, began, ended }) = self.sample.take() {
            let [call, gap] = [ended - began, now() - ended].map(|time| time.as_nanos() as f32 / bytes as f32);
            self.classes[class].count(call + gap.min(MOST_GAP));
        }
        let key = (kind, bytes.ilog2());
        let index = self.classes.iter().position(|class| class.key == key).unwrap_or_else(|| {
            self.classes.push(Class::new(key, options));
            self.classes.len() - 1
        });
        let class = &mut self.classes[index];
        if class.calls == (class.options + class.rest) * class.run {
            (class.calls, class.rest, class.trials) = (0, LONGEST_REST.min(4 * class.rest), class.trials + 1);
        }
        class.calls += 1;
        if class.calls > class.options * class.run {
            return class.best;
        }
        let began = now();
        self.sample = Some(Sample { class: index, bytes, began, ended: began });
        Some((class.calls - 1) / class.run).filter(|&option| class.takes_part(option)).unwrap_or(class.best)
    }

    #[inline]
    fn end_at(&mut self, now: impl Fn() -> Instant) {
        // Calls that had no choice may end before the next that has.
        if let Some(sample) = self.sample.as_mut().filter(|sample| sample.ended == sample.began) {
            sample.ended = now();
        }
    }
}

impl Class {
    fn new(key: (u8, u32), options: usize) -> Self {
        assert!((1..=MOST_OPTIONS).contains(&options));
        let run = (TRIAL_BYTES >> key.1).clamp(FEWEST_CALLS, MOST_CALLS);
        let (samples, costs) = ([0.0; MOST_CALLS], [f32::INFINITY; MOST_OPTIONS]);
        Self { key, options, run, calls: 0, rest: FIRST_REST, trials: 0, best: 0, samples, costs, scores: None }
    }

    fn takes_part(&self, option: usize) -> bool {
        // The first trial meets cold caches and unmapped pages, so the second has all options too.
        self.scores.is_none_or(|scores| scores[option] <= HOPELESS) || self.trials % HOPELESS_EVERY == 1
    }

    /// Takes the cost of the last call.
    fn count(&mut self, cost: f32) {
        let (option, place) = ((self.calls - 1) / self.run, (self.calls - 1) % self.run);
        self.samples[place] = cost.max(f32::MIN_POSITIVE);
        if place + 1 < self.run {
            return;
        }
        // The lower median leaves out the calls that warmed the caches, and those that waited for a late rank.
        self.costs[option] = *self.samples[..self.run].select_nth_unstable_by((self.run - 1) / 2, f32::total_cmp).1;
        if option + 1 == self.options {
            let lowest = self.costs.into_iter().fold(f32::INFINITY, f32::min);
            // One disturbed trial must not count against an option for long.
            let new = self.costs.map(|cost| (cost / lowest).min(2.0));
            let scores = self.scores.map_or(new, |old| {
                std::array::from_fn(|at| if self.takes_part(at) { old[at].midpoint(new[at]) } else { old[at] })
            });
            self.best = (0..self.options).min_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0);
            self.scores = Some(scores);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;

    const BYTES: usize = 1 << 20;

    /// Makes calls that take the microseconds of their option, in the call and after it. Gives the options taken.
    fn run(
        tuner: &mut Tuner,
        clock: &Cell<Instant>,
        calls: usize,
        times: impl Fn(usize, usize) -> [u64; 2],
    ) -> Vec<usize> {
        let call = |number| {
            let option = tuner.choose_at(0, BYTES, 3, || clock.get());
            let [call, gap] = times(number, option).map(Duration::from_micros);
            clock.set(clock.get() + call);
            tuner.end_at(|| clock.get());
            clock.set(clock.get() + gap);
            option
        };
        (0..calls).map(call).collect()
    }

    fn share_of(option: usize, taken: &[usize]) -> f64 {
        taken.iter().filter(|&&other| other == option).count() as f64 / taken.len() as f64
    }

    #[test]
    fn it_follows_the_fastest_option_as_the_machine_changes() {
        let (mut tuner, clock) = (Tuner::default(), Cell::new(Instant::now()));
        for (fastest, costs) in [(1, [50, 30, 90]), (2, [50, 60, 40]), (0, [20, 60, 40])] {
            let taken = run(&mut tuner, &clock, 9000, |_, option| [costs[option], 0]);
            assert!(share_of(fastest, &taken[6000..]) > 0.99, "{costs:?}");
        }
    }

    #[test]
    fn the_work_right_after_a_call_counts_but_long_work_and_late_ranks_do_not() {
        type Times = fn(usize, usize) -> [u64; 2];
        let cases: [(usize, Times); 3] = [
            (2, |_, option| [[10, 60], [30, 30], [40, 10]][option]),
            (1, |number, option| [[30, 20, 40][option], 5000 + 3000 * u64::from(option == 1) + number as u64]),
            (1, |number, option| [[30, 20, 40][option] + 9000 * u64::from(option == 1 && number % 2 == 0), 0]),
        ];
        for (fastest, times) in cases {
            let taken = run(&mut Tuner::default(), &Cell::new(Instant::now()), 1000, times);
            assert!(share_of(fastest, &taken) > 0.95);
        }
    }
}
