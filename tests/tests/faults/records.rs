//! What a job tells of its calls: the table, events, counters and the timeline.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::Duration;

use dist::ReduceOp;
use dist_core::log::warn;
use serde_json::Value;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::harness::{Job, Spec, folder, on_each_transport, ranks_run};

const LATE_BY: Duration = Duration::from_secs(1);

/// The rows of the job's one table, with single spaces between words.
fn table(job: &mut Job, ranks: usize) -> Vec<String> {
    let output = Vec::from_iter((0..ranks).map(|rank| job.exit(rank).1)).join("\n");
    let tables = Vec::from_iter(output.split("current or last call\n").skip(1));
    job.check(tables.len() == 1, || format!("{} tables were printed", tables.len()));
    let rows = tables[0].lines().take_while(|line| line.starts_with("  "));
    rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect()
}

#[test]
fn a_timeout_prints_one_table_of_who_waits_for_whom() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 2 {
            sleep(4 * LATE_BY);
            return Ok(());
        }
        // In a chain, each rank waits for the one before it.
        comm.with_timeout(LATE_BY).with_algorithm(dist::Algorithm::Chain).broadcast(&mut [0u8; 9], 2)
    });
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        let waits = |rank, peer| format!("{rank} waits for rank {peer} call 2, broadcast of 9 u8 with root 2");
        let rows = Vec::from_iter(table(&mut job, 4).iter().map(|row| row.split(" as ").next().unwrap().to_owned()));
        assert_eq!(rows, [waits(0, 3), waits(1, 0), "2 waits for nobody call 1, barrier".into(), waits(3, 2)]);
    }
}

#[test]
fn a_mismatch_prints_one_table_of_which_call_each_rank_is_in() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 0 {
            sleep(LATE_BY);
            return comm.allreduce(&mut [0i64; 7], ReduceOp::Max);
        }
        comm.barrier()
    });
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        (0..4).for_each(|rank| drop(job.blames(rank, "end", 0, "disagree on call 2")));
        let rows = table(&mut job, 4);
        assert!(rows[0].starts_with("0 ") && rows[0].contains("call 2, allreduce of 7 i64"), "{rows:#?}");
        assert!(rows.len() > 1 && rows[1..].iter().all(|row| row.contains("call 2, barrier")), "{rows:#?}");
    }
}

/// Prints each event as a line, unless it filters them all out.
struct Printer {
    is_enabled: bool,
}

impl Subscriber for Printer {
    fn event(&self, event: &Event<'_>) {
        let mut line = format!("{} {}:", event.metadata().level(), event.metadata().target());
        event.record(&mut |field: &Field, value: &dyn Debug| line += &format!(" {field}={value:?}"));
        println!("{line}");
    }
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        self.is_enabled
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn calls_and_failures_go_through_tracing() {
    ranks_run(|comm| {
        tracing::subscriber::set_global_default(Printer { is_enabled: true }).unwrap();
        comm.barrier()?;
        if comm.rank() == 1 { Ok(()) } else { comm.barrier() }
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        let output = job.exit(0).1;
        let has = |start: &str, words: &str| output.lines().any(|line| line.starts_with(start) && line.contains(words));
        assert!(has("TRACE dist:", "call 1, barrier") && has("ERROR dist:", "culprit=1"), "{output}");
    }
}

#[test]
fn a_warning_that_no_subscriber_takes_goes_to_standard_error() {
    ranks_run(|comm| {
        let printer = |is_enabled| Printer { is_enabled };
        tracing::subscriber::with_default(printer(true), || warn("taken"));
        warn("after a subscriber");
        tracing::subscriber::set_global_default(printer(false)).unwrap();
        warn("filtered out");
        comm.barrier()
    });
    let output = Spec::new(1, dist::Transport::Auto).start().exit(0).1;
    let lines = Vec::from_iter(output.lines().filter(|line| line.contains("dist:")));
    assert_eq!(lines, ["WARN dist: message=taken", "dist: after a subscriber", "dist: filtered out"]);
}

#[test]
fn counters_give_calls_bytes_and_time_waited() {
    ranks_run(|comm| {
        comm.barrier()?;
        let before = comm.backend().counters();
        let mut data = vec![0u32; 250_000];
        if comm.rank() == 0 {
            sleep(2 * LATE_BY);
        }
        comm.broadcast(&mut data, 0)?;
        comm.barrier()?;
        let after = comm.backend().counters();
        assert_eq!(after.calls - before.calls, 2);
        let bytes = [after.bytes_sent - before.bytes_sent, after.bytes_received - before.bytes_received];
        assert_eq!(bytes, if comm.rank() == 0 { [1_000_000, 0] } else { [0, 1_000_000] });
        assert_eq!(after.waited - before.waited > LATE_BY, comm.rank() == 1, "{after:?}");
        Ok(())
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
fn one_timeline_shows_who_was_late() {
    ranks_run(|comm| {
        for step in 0..5 {
            if (comm.rank(), step) == (2, 3) {
                sleep(2 * LATE_BY);
            }
            comm.allreduce(&mut [1.0f32; 16], ReduceOp::Sum)?;
        }
        Ok(())
    });
    let folder = folder("timeline");
    let file = |transport| folder.join(format!("{transport}.json"));
    let jobs = on_each_transport(|transport| {
        // As a file of settings that was saved on Windows gives it.
        Spec::new(3, transport).env("DIST_TIMELINE", format!(" {} \r", file(transport).display()))
    });
    for (mut job, transport) in jobs.into_iter().zip(crate::harness::TRANSPORTS) {
        (0..3).for_each(|rank| assert_eq!(job.exit(rank).0, Some(0)));
        // The Trace Event format: a list, in which "X" marks a slice with a start and a length in microseconds.
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(file(transport)).unwrap()).unwrap();
        let [first, second, late] = [0, 1, 2].map(|rank| {
            let calls = Vec::from_iter(events.iter().filter(|event| event["ph"] == "X" && event["pid"] == rank));
            assert_eq!(Vec::from_iter(calls.iter().map(|call| &call["args"]["call"])), [1, 2, 3, 4, 5]);
            assert!(calls.iter().all(|call| call["name"].as_str().unwrap().starts_with("allreduce of 16 f32")));
            calls[3]
        });
        let seconds = |call: &Value, field: &str| call[field].as_f64().unwrap() / 1e6;
        for early in [first, second] {
            assert!(seconds(early, "dur") > 1.0 && seconds(late, "ts") - seconds(early, "ts") > 1.0, "{early} {late}");
        }
        assert!([first, second].iter().any(|early| early["args"]["waited_for_rank"] == 2));
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2);
}
