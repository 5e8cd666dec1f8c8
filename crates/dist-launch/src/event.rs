//! Everything that wakes the launcher's main thread, in one queue.

use std::cell::Cell;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use rustix::process::Signal;
use signal_hook::iterator::Signals;

use crate::error::{Context, Result};
use crate::messages::{Hello, Message};
use crate::unix;

pub(crate) enum Event {
    /// A child ended, froze or thawed.
    Child,
    /// A signal that ends the job.
    Stop(Signal),
    /// A signal that is only passed on.
    Forward(Signal),
    /// Ctrl-Z.
    Suspend,
    /// A launcher that has proved the secret wants to join, or has been reached.
    Connected(Result<NewConnection>),
    Message {
        node: u32,
        message: Message,
    },
    NodeLost {
        node: u32,
        reason: String,
    },
}

/// A connection whose other end has proved the secret, with the joining launcher's hello.
pub(crate) struct NewConnection(pub(crate) dist_rendezvous::handshake::Stream, pub(crate) Hello);

pub(crate) struct Events {
    sender: SyncSender<Event>,
    receiver: Receiver<Event>,
    stopped: Cell<bool>,
}

impl Events {
    /// Takes over the process's signals.
    pub(crate) fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(256);
        let mut wanted = vec![SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP];
        // Under `nohup` the job is meant to outlive its terminal.
        wanted.extend((!unix::is_ignored(SIGHUP)).then_some(SIGHUP));
        let mut signals = Signals::new(wanted).doing("handle signals")?;
        let queue = sender.clone();
        spawn(move || {
            let mut events = signals.forever().filter_map(Signal::from_named_raw).map(|signal| match signal {
                Signal::CHILD => Event::Child,
                Signal::USR1 | Signal::USR2 => Event::Forward(signal),
                Signal::TSTP => Event::Suspend,
                _ => Event::Stop(signal),
            });
            let _ = events.try_for_each(|event| queue.send(event));
        })?;
        Ok(Self { sender, receiver, stopped: Cell::new(false) })
    }

    pub(crate) fn sender(&self) -> SyncSender<Event> {
        self.sender.clone()
    }

    pub(crate) fn next(&self, max_wait: Duration) -> Option<Event> {
        let event = self.receiver.recv_timeout(max_wait).ok();
        self.stopped.set(self.stopped.get() || matches!(event, Some(Event::Stop(_))));
        event
    }

    /// Whether any event so far was a [`Event::Stop`].
    pub(crate) fn has_stopped(&self) -> bool {
        self.stopped.get()
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().spawn(work).doing("start a thread")
}
