//! Seeded histories of small simulated jobs, in which connections are reset or stall, and ranks are suspended, crash,
//! exit or join at any moment. `HISTORIES` sets their number and `HISTORIES_SEED` the first seed.

mod check;
mod plan;
mod rank;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use plan::Plan;

/// A history mostly waits for simulated time to pass, so several run at once.
const AT_ONCE: usize = 8;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn no_history_hangs_splits_the_job_or_loses_a_message() {
    let (first, count) = (setting("HISTORIES_SEED", 0), setting("HISTORIES", 1500));
    let (next, tally, failures) = (AtomicU64::new(first), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|seed| *seed < first + count && failures.lock().unwrap().len() < 5) {
            let plan = Plan::draw(seed);
            match catch_unwind(|| check::check(&plan, &plan.run())) {
                Ok(facts) => facts.into_iter().for_each(|fact| *tally.lock().unwrap().entry(fact).or_insert(0) += 1),
                Err(_) => failures.lock().unwrap().push(format!("{plan:?}")),
            }
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));

    let (tally, failures) = (tally.into_inner().unwrap(), failures.into_inner().unwrap());
    assert!(failures.is_empty(), "`cargo xtask integration --simulate 1 --seed S` repeats:\n{}", failures.join("\n"));
    println!("{count} histories from seed {first}:");
    tally.iter().for_each(|(fact, histories)| println!("{histories:>7}  {fact}"));
    // Faults that all missed their mark would prove nothing.
    assert!(count < 1000 || tally.len() == check::FACTS, "something happened in no history");
}
