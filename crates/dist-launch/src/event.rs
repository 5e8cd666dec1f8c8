//! Everything that wakes the launcher's main thread, in one queue.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::error::{Context, Result};
use crate::nodes::{Arrival, Message};
use crate::unix;

pub(crate) enum Event {
    /// A child ended, froze or thawed.
    Child,
    /// A signal that ends the job.
    Stop(i32),
    /// A signal that is only passed on.
    Forward(i32),
    /// Ctrl-Z.
    Suspend,
    /// A launcher that has proved the secret wants to join, or has been reached.
    Arrived(Result<Arrival>),
    Message {
        node: u32,
        message: Message,
    },
    NodeLost {
        node: u32,
        reason: String,
    },
}

pub(crate) struct Events {
    sender: SyncSender<Event>,
    receiver: Receiver<Event>,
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
            let mut events = signals.forever().map(|signal| match signal {
                SIGCHLD => Event::Child,
                SIGUSR1 | SIGUSR2 => Event::Forward(signal),
                SIGTSTP => Event::Suspend,
                _ => Event::Stop(signal),
            });
            let _ = events.try_for_each(|event| queue.send(event));
        })?;
        Ok(Self { sender, receiver })
    }

    pub(crate) fn sender(&self) -> SyncSender<Event> {
        self.sender.clone()
    }

    pub(crate) fn next(&self, patience: Duration) -> Option<Event> {
        self.receiver.recv_timeout(patience).ok()
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().spawn(work).doing("start a thread")
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
