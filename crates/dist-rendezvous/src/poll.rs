//! Sleeping until one of several sockets is ready, or until a moment.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use dist_core::process::clock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// What to wait for.
#[derive(Default)]
pub(crate) struct PollSet<'a> {
    sockets: Vec<PollFd<'a>>,
    until: Option<Instant>,
}

impl<'a> PollSet<'a> {
    pub(crate) fn readable(&mut self, socket: &'a impl AsFd) {
        self.sockets.push(PollFd::new(socket, PollFlags::IN));
    }

    pub(crate) fn writable(&mut self, socket: &'a impl AsFd) {
        self.sockets.push(PollFd::new(socket, PollFlags::OUT));
    }

    pub(crate) fn readable_or_writable(&mut self, socket: &'a impl AsFd) {
        self.sockets.push(PollFd::new(socket, PollFlags::IN | PollFlags::OUT));
    }

    /// Ends the wait at `moment`, unless an earlier one was given.
    pub(crate) fn until(&mut self, moment: Instant) {
        self.until = Some(self.until.map_or(moment, |earlier| earlier.min(moment)));
    }

    /// Sleeps. It may end early, and may call a socket ready that is not.
    pub(crate) fn wait(mut self) -> Ready {
        // Some systems take milliseconds in an `int`.
        const LONGEST: Duration = Duration::from_secs(86_400);
        let left = self.until.map(|until| until.saturating_duration_since(clock::now()).min(LONGEST));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let failed = poll(&mut self.sockets, timeout.as_ref()).is_err_and(|error| error != Errno::INTR);
        if failed {
            // The kernel is short of memory. Trying every socket now and then is slow, but right.
            std::thread::sleep(Duration::from_millis(10));
        }
        let ready = self.sockets.iter().filter(|socket| failed || !socket.revents().is_empty());
        Ready(ready.map(|socket| socket.as_fd().as_raw_fd()).collect())
    }
}

/// The sockets that are worth a try.
pub(crate) struct Ready(HashSet<RawFd>);

impl Ready {
    pub(crate) fn has(&self, socket: &impl AsFd) -> bool {
        self.0.contains(&socket.as_fd().as_raw_fd())
    }
}
