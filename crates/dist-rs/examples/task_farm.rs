//! Rank 0 hands tasks to whichever worker is free, and gives those of a lost worker to another.
//!
//! `distrun -n 4 --min-ranks 2 task_farm`, and kill a worker.

use std::collections::HashMap;
use std::time::Duration;

use dist::{Any, Communicator};

const TASKS: u64 = 40;
const WORK: u32 = 1;
const STOP: u32 = 2;

/// The sum of all tasks' results.
fn manage(comm: &Communicator) -> dist::Result<u64> {
    let (mut tasks, mut idle) = (Vec::from_iter(0..TASKS), Vec::from_iter(1..comm.world_size()));
    let (mut running, mut sum) = (HashMap::new(), 0);
    while !(tasks.is_empty() && running.is_empty()) {
        while let Some(&task) = tasks.last()
            && let Some(worker) = idle.pop()
        {
            if comm.send_tagged(&[task], worker, WORK).is_ok() {
                running.insert(worker, task);
                tasks.pop();
            }
        }
        let mut result = [0u64];
        match comm.recv_tagged(&mut result, Any, WORK) {
            Ok(status) => {
                sum += result[0];
                running.remove(&status.rank);
                idle.push(status.rank);
            }
            Err(error) => {
                let task = error.rank().filter(|_| error.is_survivable()).and_then(|lost| running.remove(&lost));
                // With nobody left, the error comes again and again.
                if task.is_none() && running.is_empty() && idle.is_empty() || !error.is_survivable() {
                    return Err(error.into());
                }
                tasks.extend(task);
            }
        }
    }
    // A worker that is lost by now is not missed.
    idle.into_iter().for_each(|worker| drop(comm.send_tagged(&[0u64], worker, STOP)));
    Ok(sum)
}

fn work(comm: &Communicator, mut compute: impl FnMut(u64) -> u64) -> dist::Result<()> {
    let mut task = [0];
    while comm.recv_tagged(&mut task, 0, Any)?.tag == WORK {
        comm.send_tagged(&[compute(task[0])], 0, WORK)?;
    }
    Ok(())
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    if comm.rank() > 0 {
        return work(&comm, |task| (std::thread::sleep(Duration::from_millis(500)), task * task).1);
    }
    assert!(comm.world_size() > 1, "a farm needs workers: start it with distrun");
    println!("the squares add up to {}", manage(&comm)?);
    Ok(())
}

#[test]
fn the_farm_outlives_a_killed_worker() {
    let ends = dist::testing::Processes::new(4).run(|backend| {
        let comm = Communicator::new(backend);
        match comm.rank() {
            0 => assert_eq!(manage(&comm).unwrap(), (0..TASKS).map(|task| task * task).sum::<u64>()),
            2 => work(&comm, |_| std::process::abort()).unwrap(),
            _ => work(&comm, |task| task * task).unwrap(),
        }
        String::new()
    });
    assert_eq!(Vec::from_iter(ends.iter().map(Result::is_ok)), [true, true, false, true]);
}
