//! Asking every rank what it is doing. A background thread answers, so a busy rank does too.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::Endpoint;
use super::waits::BlockedCall;
use crate::control::message::ControlMessage;
use crate::status::{Answers, Status};

/// A rank that has not answered by now counts as silent.
const ANSWER_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct StatusQueries {
    next: AtomicU64,
    open: Mutex<HashMap<u64, Answers>>,
    last_table: AtomicU64,
}

impl StatusQueries {
    pub(crate) fn add_answer(&self, query: u64, peer: usize, status: Status) {
        if let Some(answers) = self.open.lock().get_mut(&query) {
            answers.insert(peer, status);
        }
    }

    /// Several ranks may reach one result at once. They all send their table to one, which prints the first.
    pub(crate) fn print_once(&self, channel: u64, table: &str) {
        if self.last_table.swap(channel, Relaxed) != channel {
            dist_core::log::warn(table);
        }
    }
}

impl Endpoint {
    /// Asks all ranks, itself too. Stops early once `settled`.
    pub(crate) fn query_status(&self, channel: u64, number: u64, settled: impl Fn() -> bool) -> Answers {
        let query = self.status_queries.next.fetch_add(1, Relaxed);
        self.status_queries.open.lock().insert(query, Answers::new());
        let asked = || self.ranks().filter(|&rank| self.is_present(rank));
        asked().for_each(|rank| self.send_control(rank, &ControlMessage::Ask { query, channel, number }));
        self.control_events.wait_for(ANSWER_TIME, || {
            settled()
                || self.status_queries.open.lock().get(&query).is_none_or(|got| asked().all(|r| got.contains_key(&r)))
        });
        let mut answers = self.status_queries.open.lock().remove(&query).unwrap_or_default();
        // A rank that made the call and then left is not late for it.
        for rank in self.ranks() {
            if let Some(tail) = self.peers[rank].goodbye.get().and_then(|goodbye| goodbye.history.tail(channel)) {
                answers.insert(rank, Status::after(tail, number, "left"));
            }
        }
        answers
    }

    pub(crate) fn status(&self, channel: u64, number: u64) -> Status {
        let mut status = Status::default();
        let call_logs = self.call_logs.lock();
        if let Some(closed) = call_logs.get_closed(channel) {
            status = Status::after(&closed.tail, number, "dropped the communicator");
        } else if let Some(call_log) = call_logs.get(channel).filter(|call_log| call_log.is_collective()) {
            status.calls = call_log.calls();
            status.signature = call_log.entry(number).map(|(signature, _)| signature);
            status.call = if status.calls == 0 { String::new() } else { call_log.describe_call(status.calls) };
        }
        let calls = call_logs.collective_calls();
        drop(call_logs);
        let blocked_calls = self.waits.blocked_calls.lock();
        let here = blocked_calls.iter().any(|blocked_call| blocked_call.call_log.channel == channel);
        let holds_up = |blocked_call: &&BlockedCall| match here {
            true => blocked_call.call_log.channel == channel,
            false => !blocked_call.is_listener(calls),
        };
        // A thread that waits for several peers is held up by the first.
        for blocked_call in
            blocked_calls.chunk_by(|a, b| a.thread == b.thread).map(|entries| &entries[0]).filter(holds_up)
        {
            status.waits_for.push(blocked_call.peer);
            status.call = blocked_call.call();
            if !here && blocked_call.call_log.is_collective() {
                status.call.push_str(", on another communicator");
            }
        }
        status
    }
}
