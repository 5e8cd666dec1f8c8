//! Ending a job that has failed, naming the cause, and starting again.

use crate::harness::{all_ended, distrun, folder, run, start};

#[test]
fn a_failure_ends_the_job_with_that_ranks_status_and_last_output() {
    let job = run("-n 4", "if [ $RANK = 2 ]; then seq 100; exit 7; fi; sleep 60");
    let job = job.expect(7, &["because of rank 2", "status 7", "last output of rank 2:\n    81\n", "    100\n"]);
    assert!(job.stderr.ends_with("each of ranks 0-1, 3 was stopped by distrun\n"), "{job:#?}");
}

#[test]
fn a_signal_that_kills_a_rank_is_named() {
    run("-n 2", "[ $RANK = 1 ] && kill -KILL $$; sleep 60").expect(137, &["because of rank 1", "SIGKILL", "memory"]);
}

#[test]
fn the_cause_is_named_even_when_its_victims_exit_long_before_it() {
    let script =
        "case $RANK in 0) blame 1; exit 1;; 1) blame 2; sleep 0.2; exit 1;; esac; sleep 2; echo at last; exit 9";
    run("-n 3", script).expect(9, &["because of rank 2", "rank 2 let us down", "last output of rank 2:\n    at last"]);
}

#[test]
fn a_rank_that_failed_a_call_is_the_cause_whoever_exits_first() {
    for (caller, callee) in [("sleep 0.3", ":"), (":", "sleep 0.3")] {
        let script =
            format!("if [ $RANK = 0 ]; then report suspects 1 slow; {caller}; else blame 0; {callee}; fi; exit 1");
        run("-n 2", &script).expect(1, &["because of rank 1", "what the job saw: slow"]);
    }
}

#[test]
fn a_rank_that_left_early_is_the_cause_of_a_job_that_still_fails() {
    let job = run("-n 2", "[ $RANK = 1 ] && exit 0; blame 1; exit 3");
    job.expect(3, &["because of rank 1", "which exited with status 0"]);
}

#[test]
fn a_frozen_rank_is_named_and_what_it_says_on_waking_is_ignored() {
    let script = "if [ $RANK = 2 ]; then trap 'blame 1; exit 5' TERM; kill -STOP $$; fi
                  [ $RANK = 1 ] && sleep 60; sleep 0.3; blame 2; exit 1";
    run("-n 3", script).expect(1, &["because of rank 2"]);
}

#[test]
fn a_frozen_rank_does_not_hold_the_job_once_its_victims_have_exited_with_0() {
    let script = r#"if [ $RANK = 1 ]; then echo $$ >new; mv new pid; kill -STOP $$; fi
                    await pid; until grep -q stopped /proc/$(cat pid)/status; do sleep 0.01; done; blame 1"#;
    let job = start(distrun("-n 2", script).current_dir(folder("held"))).finish();
    job.expect(1, &["because of rank 1", "was frozen"]);
}

#[test]
fn a_rank_that_ignores_the_request_is_killed_after_the_grace_period() {
    let job = run("-n 2 --grace-period 0.2", "trap '' TERM; [ $RANK = 0 ] && exit 4; sleep 60");
    job.expect(4, &["rank 1 did not stop in time"]);
}

#[test]
fn children_that_a_rank_leaves_behind_end_with_the_job() {
    let job = start(&mut distrun("-n 2", "sleep 60 & echo pids $!"));
    let pids = job.pids(2);
    job.finish().expect(0, &[]);
    assert!(all_ended(&pids));
}

#[test]
fn quiet_leaves_an_error_to_its_rank_but_still_reports_a_signal() {
    assert_eq!(run("--raw --quiet", "echo no such file >&2; exit 2").expect(2, &[]).stderr, "no such file\n");
    run("--raw --quiet", "kill -TERM $$").expect(143, &["rank 0", "killed by SIGTERM"]);
}

#[test]
fn restarts_have_fresh_run_ids_and_end_with_the_first_success() {
    let job = run("-n 2 --max-restarts 5", "echo $DIST_RUN_ID; [ $RANK = 0 ] || [ $DIST_RESTART_COUNT = 2 ]");
    let job = job.expect(0, &["restart 1 of 5", "restart 2 of 5"]);
    assert_eq!((job.lines().len(), job.distinct().len()), (6, 3));
}

#[test]
fn the_last_restarts_failure_is_the_jobs() {
    run("--max-restarts 2", "exit $((10 + DIST_RESTART_COUNT))").expect(12, &["restart 2 of 2"]);
}
