//! Jobs that go on when they lose a rank.

use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::{Running, all_ended, distrun, eventually, folder, run, start};

/// A rank that has met the others, or as a replacement is admitted as rank 9.
const MEMBER: &str = r#"[ "$DIST_JOIN" ] && RANK=9; report member $RANK"#;

/// Starts a job in an empty folder.
fn begin(name: &str, flags: &str, script: &str) -> (Running, PathBuf) {
    let folder = folder(name);
    (start(distrun(flags, script).current_dir(&folder)), folder)
}

fn release(folder: &std::path::Path) {
    std::fs::write(folder.join("end"), "").unwrap();
}

#[test]
fn the_survivors_hear_of_the_exit_and_finish_the_job() {
    let script = format!(
        "{MEMBER}; if [ $RANK = 0 ]; then report votes 3; kill -KILL $$; fi
         read line </dev/fd/$DIST_EXITS_FD; echo $DIST_MIN_RANKS $line; touch $RANK; await 1; await 2; report votes 4"
    );
    let job = begin("survivors", "-n 3 --min-ranks 2", &script).0.finish();
    let job = job.expect(0, &["finished without some of its ranks\n  rank 0 was killed by SIGKILL"]);
    assert_eq!(job.lines(), ["[rank 1] 2 exited 0 3", "[rank 2] 2 exited 0 3"]);
}

#[test]
fn nobody_is_told_of_an_exit_while_the_member_behind_a_script_lives() {
    let script = format!(
        "{MEMBER}; if [ $RANK = 1 ]; then read line </dev/fd/$DIST_EXITS_FD; ls; exit 0; fi
         sh -c 'trap \"\" TERM; touch begun; sleep 0.5; touch ended' & await begun; exit 1"
    );
    let job = begin("script", "-n 2 --min-ranks 1", &script).0.finish().expect(0, &[]);
    assert_eq!(job.lines(), ["[rank 1] begun", "[rank 1] ended"]);
}

#[test]
fn too_few_ranks_end_the_job_and_a_restart_has_all_again() {
    let script = "[ $DIST_RESTART_COUNT = 1 ] && exit 0; [ $RANK -ge 2 ] && exit 7; sleep 60";
    let words = ["too few ranks were left: 2, with --min-ranks 3", "each of ranks 0-1 was stopped by distrun"];
    let jobs = ["", "--max-restarts 1"].map(|more| start(&mut distrun(&format!("-n 4 --min-ranks 3 {more}"), script)));
    for (job, status) in jobs.into_iter().zip([7, 0]) {
        job.finish().expect(status, &words);
    }
    start(distrun("-n 2", "").env("DIST_MIN_RANKS", "3"))
        .finish()
        .expect(2, &["--min-ranks is 3, but the job has only 2"]);
}

#[test]
fn a_rank_that_fails_after_the_others_finished_fails_the_job() {
    let script = format!("{MEMBER}; [ $RANK = 1 ] && exit 0; read line </dev/fd/$DIST_EXITS_FD; exit 5");
    run("-n 2 --min-ranks 1", &script).expect(5, &["because of rank 0", "no rank carried on to the end"]);
}

#[test]
fn a_replacement_takes_the_place_of_a_lost_rank_but_not_of_one_that_left() {
    let script = format!(
        r#"{MEMBER}; place="$LOCAL_RANK $(grep Cpus_allowed_list /proc/self/status)"
           case $RANK in
           0) report contacts a:1; touch told; await end;;
           1) await told; sleep 0.2; echo $place; exit 3;;
           9) echo $place; echo $DIST_ELASTIC $DIST_JOIN >&2; touch end;;
           esac"#
    );
    let job = begin("replacement", "-n 3 --elastic --bind-cores", &script).0.finish();
    let job = job.expect(0, &["status 3; replacing it", "joined in place of rank 1", "[rank 9] 1 a:1,127.0.0.1:"]);
    assert_eq!((job.lines().len(), job.distinct().len()), (2, 1), "{job:#?}");
    assert_eq!(job.stderr.matches("replacing").count(), 1);
}

#[test]
fn replacements_that_keep_crashing_slow_down_and_run_out() {
    let script = "[ $RANK = 0 ] && report contacts a:1 && sleep 60; echo try; exit 4";
    let job = run("-n 2 --min-ranks 2 --elastic --max-replacements 3", script);
    let job = job.expect(4, &["it in 100ms", "it in 200ms", "no more replacements", "too few ranks were left: 1"]);
    assert_eq!(job.lines(), ["[joining] try", "[joining] try", "[joining] try", "[rank 1] try"]);
}

#[test]
fn whoever_waits_to_join_when_the_job_finishes_is_sent_away() {
    let script = r#"[ "$DIST_JOIN" ] && echo pids $$ && exec sleep 60
                    case $RANK in 0) report contacts a:1; report out 2; await end;; 1) exit 1;; 2) echo pids $$; exec sleep 60;; esac"#;
    let (job, folder) = begin("waiting", "-n 3 --min-ranks 3 --elastic", script);
    let pids = job.pids(2);
    release(&folder);
    job.finish().expect(0, &["rank 2 was stopped by distrun"]);
    assert!(all_ended(&pids));
}

#[test]
fn a_frozen_rank_that_is_blamed_is_killed_but_a_live_one_may_rejoin() {
    let script = format!(
        "{MEMBER}; case $RANK in
         0) await pid; until grep -q stopped /proc/$(cat pid)/status; do sleep 0.01; done; blame 1; blame 2
            read line </dev/fd/$DIST_EXITS_FD; report out 1; report out 2; touch out; await back;;
         1) echo $$ >new; mv new pid; kill -STOP $$;;
         2) await out; sleep 0.2; report member 3; echo back; touch back; sleep 0.3; echo done;;
         esac"
    );
    let job = begin("frozen", "-n 3 --min-ranks 1", &script).0.finish();
    let job = job.expect(0, &["rank 1 was frozen, so distrun killed it", "has joined again, as rank 3"]);
    assert_eq!(job.lines(), ["[rank 3] back", "[rank 3] done"]);
}

#[test]
fn a_rank_that_is_out_and_does_not_come_back_is_replaced() {
    let script = format!("{MEMBER}; case $RANK in 0) report out 1; await end;; 1) sleep 60;; 9) touch end;; esac");
    let job = start(distrun("-n 2 --elastic", &script).current_dir(folder("hung")).env("DIST_TIMEOUT", "0.3"));
    job.finish().expect(0, &["was stopped by distrun; replacing it"]);
}

#[test]
fn a_signal_stops_the_replacing_and_a_job_that_saves_itself_succeeds() {
    let script = r#"[ "$DIST_JOIN" ] && echo pids $$ && exec sleep 60; [ $RANK = 1 ] && exit 1
                    trap 'exit 0' TERM; report contacts a:1; echo pids $$; await end"#;
    let (job, _) = begin("saving", "-n 2 --elastic", script);
    let pids = job.pids(2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(0, &[]).stderr.matches("replacing").count(), 1);
    assert!(all_ended(&pids));
}

#[test]
fn the_launchers_open_files_and_threads_do_not_grow_with_replacements() {
    let script = "report contacts a:1; echo pids $$; exec sleep 60";
    let job = start(&mut distrun("-n 9 --elastic", script));
    let count = || ["fd", "task"].map(|what| std::fs::read_dir(format!("/proc/{}/{what}", job.pid())).unwrap().count());
    let first = job.pids(9);
    std::thread::sleep(std::time::Duration::from_millis(100));
    let before = count();
    for &pid in &first[1..] {
        rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    }
    job.pids(17);
    assert!(eventually(|| count().iter().zip(before).all(|(&now, before)| now <= before)), "{before:?} {:?}", count());
}
