//! Where the ranks' output goes.

use std::io::Read;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{distrun, eventually, folder, run, start};

#[test]
fn lines_are_tagged_and_keep_their_stream() {
    let job = run("-n 1", r"echo out; echo err >&2; printf 'not text \377, and no end'");
    assert_eq!(job.stdout, "[rank 0] out\n[rank 0] not text \u{fffd}, and no end\n");
    assert_eq!(job.stderr, "[rank 0] err\n");
}

#[test]
fn long_lines_of_busy_ranks_do_not_mix() {
    let job = run("-n 4", r#"yes $(head -c 9000 /dev/zero | tr '\0' $RANK) | head -n 100"#).expect(0, &[]);
    let expected: Vec<_> =
        (0..400).map(|i| format!("[rank {}] {}", i / 100, (i / 100).to_string().repeat(9000))).collect();
    // A rank that has to wait for a core in the middle of a line also shows that part.
    assert!(job.lines().into_iter().filter(|line| line.len() >= expected[0].len()).eq(&expected));
}

#[test]
fn a_prompt_and_a_progress_bar_show_before_their_lines_end() {
    let folder = folder("unfinished");
    let script = r"printf 'name? '; await 1; printf 'ok\n\r10%%'; await 2; printf '\r20%%\r'; await 3; echo";
    let job = start(distrun("", script).current_dir(&folder));
    for (file, shown) in ["name? ", "10%", "20%"].into_iter().enumerate() {
        job.wait_for(1, shown);
        std::fs::write(folder.join((file + 1).to_string()), "").unwrap();
    }
    assert_eq!(job.finish().stdout, "[rank 0] name? ok\n[rank 0] \r[rank 0] 10%\r[rank 0] 20%\r\n");
}

#[test]
fn an_unfinished_line_that_another_rank_interrupts_is_shown_whole_at_its_end() {
    let folder = folder("interrupted");
    let script = "if [ $RANK = 0 ]; then printf loading; await 2; echo ' done'; else await 1; echo hello; fi";
    let job = start(distrun("-n 2", script).current_dir(&folder));
    for (file, shown) in [("1", "loading"), ("2", "hello")] {
        job.wait_for(1, shown);
        std::fs::write(folder.join(file), "").unwrap();
    }
    assert_eq!(job.finish().stdout, "[rank 0] loading\n[rank 1] hello\n[rank 0] loading done\n");
}

#[test]
fn raw_output_has_no_tags_and_no_pipe_between() {
    let job = run("--raw -n 2", "[ /proc/$$/fd/1 -ef /proc/$PPID/fd/1 ] && echo direct");
    assert_eq!(job.stdout, "direct\ndirect\n");
}

#[test]
fn logs_keep_every_rank_and_attempt_while_the_console_shows_some() {
    let folder = folder("logs");
    let script = "echo try $DIST_RESTART_COUNT of $RANK >&$((RANK + 1)); [ $RANK$DIST_RESTART_COUNT != 10 ]";
    let mut command = distrun("-n 2 --max-restarts 1 --log-dir new/logs --show-ranks 0", script);
    let job = start(command.current_dir(&folder)).finish().expect(0, &["last output of rank 1:\n    try 0 of 1"]);
    assert_eq!(job.stdout, "[rank 0] try 0 of 0\n[rank 0] try 1 of 0\n");
    assert!(!job.stderr.contains("[rank 1]"));
    for rank in 0..2 {
        let log = std::fs::read_to_string(folder.join(format!("new/logs/rank-{rank}.log"))).unwrap();
        assert_eq!(log, format!("try 0 of {rank}\ndistrun: restart 1\ntry 1 of {rank}\n"));
    }
}

#[test]
fn a_full_disk_ends_the_log_but_not_the_job() {
    let folder = folder("full");
    std::os::unix::fs::symlink("/dev/full", folder.join("rank-0.log")).unwrap();
    let job = start(distrun("--log-dir .", "echo a; echo b").current_dir(folder)).finish();
    assert_eq!(job.expect(0, &["the log of rank 0 stops here"]).lines(), ["[rank 0] a", "[rank 0] b"]);
}

#[test]
fn a_slow_reader_loses_nothing() {
    let mut child = distrun("--grace-period 0", "seq 12000").stdout(Stdio::piped()).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let mut text = String::new();
    child.stdout.take().unwrap().read_to_string(&mut text).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!((text.lines().count(), text.lines().last()), (12000, Some("[rank 0] 12000")));
}

#[test]
fn a_reader_that_leaves_ends_the_job_as_in_any_pipeline() {
    let mut child = distrun("-n 2", "yes").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert!(eventually(|| child.try_wait().unwrap().is_some()));
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGPIPE));
}

#[test]
fn a_reader_that_is_stuck_does_not_keep_a_signal_from_ending_the_job() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut command = distrun("--grace-period 0", "yes");
    let mut child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    reader.read_exact(&mut [0; 100]).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert!(eventually(|| child.try_wait().unwrap().is_some()));
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGTERM));
}
