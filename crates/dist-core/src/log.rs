//! Words for errors, and warnings that a user must see even if the program never set up `tracing`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::{Dispatch, Level, dispatcher};

use crate::process::{PerProcess, WriteQueue, is_service_thread};

/// How long a thread of the program waits for its words to be out, since it may be about to end the process.
const FLUSH_TIME: Duration = Duration::from_millis(500);

static QUEUE: PerProcess<WriteQueue> = PerProcess::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// Sends a warning to the `tracing` subscriber, or to standard error if no subscriber takes it. Either may be stuck,
/// so another thread does the writing.
pub fn warn(text: &str) {
    let text = text.to_owned();
    emit(move || {
        write_warning(&text);
        match DROPPED.swap(0, Relaxed) {
            0 => {}
            count => write_warning(&format!("{count} messages were dropped while the output was stuck")),
        }
    });
}

fn write_warning(text: &str) {
    if tracing::event_enabled!(target: "dist", Level::WARN) {
        tracing::warn!(target: "dist", "{text}");
    } else {
        // One write, so that the lines of ranks that share a terminal do not mix. The macro lets a test capture it.
        let line = format!("dist: {text}\n");
        eprint!("{line}");
    }
}

/// Tells the subscriber, if there is one, of a failure that a call is about to return.
pub fn failure(rank: usize, culprit: Option<usize>, text: String) {
    if tracing::level_enabled!(Level::ERROR) {
        emit(move || tracing::error!(target: "dist", rank, culprit, "{text}"));
    } else {
        flush();
    }
}

/// Gives what has been logged a little time to come out.
pub fn flush() {
    if !is_service_thread() {
        QUEUE.get().flush(FLUSH_TIME);
    }
}

fn emit(write: impl FnOnce() + Send + 'static) {
    // Setting a subscriber where there has never been one would turn off `tracing`'s way out through the `log` crate.
    let subscriber = dispatcher::has_been_set().then(|| dispatcher::get_default(Dispatch::clone));
    let is_queued = QUEUE.get().push(move || match subscriber {
        Some(subscriber) => dispatcher::with_default(&subscriber, write),
        None => write(),
    });
    DROPPED.fetch_add(usize::from(!is_queued), Relaxed);
    flush();
}

/// Writes sorted ranks as `rank 3`, or `rank 1, rank 4 and rank 5`; a long list ends with a count.
pub fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let mut names: Vec<String> = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
    if ranks.len() > SHOWN {
        names.push(format!("{} more", ranks.len() - SHOWN));
    }
    match names.split_last() {
        None => "no rank".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
    }
}

/// The text of a panic.
pub fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic without a message")
}
