//! The launcher's own messages, on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::event::{self, Events};

/// Messages that may wait for a slow reader. Later ones are dropped.
const BACKLOG: usize = 8192;
/// How long a signal lets the launcher wait for a reader.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Keeps lines whole when standard output and standard error are the same pipe.
pub(crate) static TURN: Mutex<()> = Mutex::new(());

/// Prints a message, and waits for the reader.
pub(crate) fn say(text: impl Display) {
    // Whoever has the turn may be stuck on standard output alone.
    let _turn = TURN.try_lock_for(LAST_WORDS / 4);
    let _ = io::stderr().write_all(format!("distrun: {text}\n").as_bytes());
}

/// Prints messages from a thread, so that a reader that is stuck cannot keep the launcher from its ranks.
pub(crate) struct Voice {
    queue: SyncSender<String>,
    thread: JoinHandle<()>,
}

impl Voice {
    pub(crate) fn start() -> Result<Self> {
        let (queue, messages) = mpsc::sync_channel(BACKLOG);
        Ok(Self { queue, thread: event::spawn(move || messages.into_iter().for_each(say))? })
    }

    pub(crate) fn say(&self, text: impl Display) {
        let _ = self.queue.try_send(text.to_string());
    }

    /// Waits until all has been printed, but only briefly once a signal has come.
    pub(crate) fn finish(self, events: &Events) {
        drop(self.queue);
        let start = Instant::now();
        while !(self.thread.is_finished() || events.has_stopped() && start.elapsed() > LAST_WORDS) {
            events.next(Duration::from_millis(1));
        }
    }
}
