//! The launcher's standard output and standard error, which its ranks' lines and its own messages share.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::event::{self, Events};

/// Messages that may wait for a slow reader. Later ones are dropped.
const BACKLOG: usize = 8192;
/// How long a signal lets the launcher wait for a reader.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// Locking it keeps lines whole when standard output and standard error are the same pipe.
pub(crate) static CONSOLE: Mutex<Console> = Mutex::new(Console { unfinished: [None; 2] });

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Output,
    Error,
}

pub(crate) struct Console {
    /// For each file, the thread whose unfinished line it ends with.
    unfinished: [Option<ThreadId>; 2],
}

impl Console {
    /// Whether the stream ends with an unfinished line of this thread's.
    pub(crate) fn is_mine(&mut self, stream: Stream) -> bool {
        *self.owner(stream) == Some(thread::current().id())
    }

    /// Writes `bytes` on a new line, unless they `continue` this thread's. They may leave a line `unfinished`.
    pub(crate) fn write(&mut self, stream: Stream, bytes: &[u8], continues: bool, unfinished: bool) -> io::Result<()> {
        let owner = std::mem::replace(self.owner(stream), unfinished.then(|| thread::current().id()));
        let mut file: Box<dyn Write> = match stream {
            Stream::Output => Box::new(io::stdout()),
            Stream::Error => Box::new(io::stderr()),
        };
        file.write_all(if owner.is_some() && !continues { b"\n" } else { b"" })?;
        file.write_all(bytes).and_then(|()| file.flush())
    }

    fn owner(&mut self, stream: Stream) -> &mut Option<ThreadId> {
        static IS_ONE_FILE: LazyLock<bool> = LazyLock::new(|| {
            let identity = |about: rustix::fs::Stat| (about.st_dev, about.st_ino);
            rustix::fs::fstat(io::stdout()).map(identity) == rustix::fs::fstat(io::stderr()).map(identity)
        });
        &mut self.unfinished[if *IS_ONE_FILE { 0 } else { stream as usize }]
    }
}

/// Prints a message, and waits for the reader.
pub(crate) fn say(text: impl Display) {
    let line = format!("distrun: {text}\n");
    // Whoever has the console may be stuck on standard output alone.
    let _ = match CONSOLE.try_lock_for(FLUSH_TIME / 4) {
        Some(mut console) => console.write(Stream::Error, line.as_bytes(), false, false),
        None => io::stderr().write_all(line.as_bytes()),
    };
}

/// Prints messages from a thread, so that a reader that is stuck cannot keep the launcher from its ranks.
pub(crate) struct Logger {
    queue: SyncSender<String>,
    thread: JoinHandle<()>,
}

impl Logger {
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
        while !(self.thread.is_finished() || events.has_stopped() && start.elapsed() > FLUSH_TIME) {
            events.next(Duration::from_millis(1));
        }
    }
}
