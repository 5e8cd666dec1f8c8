//! Signals to the launcher.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{DISTRUN, all_ended, distrun, eventually, start, state};

/// A rank with a child, both of which a signal ends.
const FAMILY: &str = r#"sh -c "echo pids $$ \$\$; exec sleep 60"; echo survived"#;

#[test]
fn ctrl_c_ends_ranks_and_their_children_and_is_not_restarted() {
    let job = start(&mut distrun("-n 2 --max-restarts 3", FAMILY));
    let pids = job.pids(2);
    job.signal(Signal::INT);
    assert_eq!(job.finish().expect(130, &[]).stderr, "distrun: stopped by SIGINT\n");
    assert!(all_ended(&pids));
}

#[test]
fn what_ignores_ctrl_c_is_killed_after_the_grace_period() {
    let job = start(&mut distrun("-n 2 --grace-period 1.5", &format!("trap '' INT TERM; {FAMILY}")));
    let pids = job.pids(2);
    let signalled = Instant::now();
    job.signal(Signal::INT);
    job.finish().expect(130, &["ranks 0-1 did not stop in time"]);
    assert!(signalled.elapsed() >= Duration::from_millis(1500) && all_ended(&pids));
}

#[test]
fn a_child_gets_its_grace_even_if_its_rank_has_ended() {
    let script = r#"sh -c "trap 'sleep 1.5; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"; :"#;
    let job = start(&mut distrun("", script));
    job.wait_for(1, "ready");
    job.signal(Signal::TERM);
    assert!(job.finish().stdout.ends_with("saved\n"));
}

#[test]
fn a_second_ctrl_c_does_not_wait() {
    let job = start(&mut distrun("", "trap 'echo heard' INT; echo pids $$; while :; do sleep 0.1; done"));
    let pids = job.pids(1);
    job.signal(Signal::INT);
    job.wait_for(1, "heard");
    job.signal(Signal::INT);
    job.finish().expect(130, &[]);
    assert!(all_ended(&pids));
}

#[test]
fn sigusr1_and_sigterm_are_forwarded_and_a_job_that_saves_itself_succeeds() {
    let script = "trap 'echo heard' USR1; trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done";
    let job = start(&mut distrun("-n 3", script));
    job.wait_for(3, "ready");
    job.signal(Signal::USR1);
    job.wait_for(3, "heard");
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(0, &[]).stdout.matches("saved").count(), 3);
}

#[test]
fn neither_a_rank_nor_its_child_outlives_a_killed_launcher() {
    let job = start(&mut distrun("-n 3", &format!("trap '' INT TERM HUP; {FAMILY}")));
    let pids = job.pids(3);
    job.signal(Signal::KILL);
    assert!(eventually(|| all_ended(&pids)));
}

#[test]
fn ctrl_z_freezes_the_ranks_too() {
    let job = start(&mut distrun("-n 2", FAMILY));
    let pids = [job.pids(2), vec![job.pid()]].concat();
    job.signal(Signal::TSTP);
    assert!(eventually(|| pids.iter().all(|&pid| state(pid) == Some('T'))));
    job.signal(Signal::CONT);
    assert!(eventually(|| pids.iter().all(|&pid| state(pid) == Some('S'))));
}

#[test]
fn a_hangup_ends_the_job_except_under_nohup() {
    for (wrapper, stopped_by, status) in [("env", "SIGHUP", 129), ("nohup", "SIGTERM", 143)] {
        // The tests themselves may be running under nohup.
        let words = ["--default-signal=HUP", wrapper, DISTRUN, "sh", "-c", FAMILY];
        let job = start(Command::new("env").args(words).stdin(Stdio::null()));
        job.pids(1);
        job.signal(Signal::HUP);
        std::thread::sleep(Duration::from_millis(300));
        job.signal(Signal::TERM);
        job.finish().expect(status, &[stopped_by]);
    }
}
