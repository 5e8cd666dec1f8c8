//! The thread on rank 0 that gathers the ranks, and afterwards turns away those that come twice.

mod gathering;
mod guests;
mod scout;

use std::cell::RefCell;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::Mutex;

use self::gathering::Gathering;
use self::guests::Guests;
use super::door::Door;
use super::line::Line;
use super::messages::Join;
use super::proof::Key;
use super::venue::{self, Venue};
use super::watch::Watch;
use super::{address, fresh_token, seek};
use crate::config::Config;
use crate::error::{Result, TransportError};

thread_local! {
    /// The masters that this thread has started. One that is still there gives way to the thread's next job.
    static STARTED: RefCell<Vec<Weak<Master>>> = const { RefCell::new(Vec::new()) };
}

/// Dropping it closes the master's port.
pub(super) struct Master {
    venue: Venue,
    /// Closing this ends the thread, once the job has met.
    stop: UnixStream,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Master {
    /// Starts the master, and gives the line on which rank 0 takes part like any other rank.
    pub(super) fn start(config: &Config, started: Instant, join: Join) -> Result<(Arc<Self>, Line)> {
        let venue = Venue::of(config);
        let earlier: Vec<_> = STARTED.take().iter().filter_map(Weak::upgrade).collect();
        earlier.iter().filter(|master| master.venue == venue).for_each(|master| master.stop());
        STARTED.set(earlier.iter().map(Arc::downgrade).collect());

        let listeners = venue.listen()?;
        if listeners.iter().any(venue::is_exposed) {
            venue::warn_of_exposure(config);
        }
        let store = match (&venue, listeners.iter().find_map(address::local_end)) {
            (Venue::Store { host, port }, Some(ours)) => {
                Some((seek::find_store(config, started, host, *port)?, ours.port()))
            }
            _ => None,
        };
        let door = Door::new(listeners, Key::new(config.secret.as_deref()), config.world_size);

        let failed = |error| TransportError::io("start the thread that gathers the ranks", error);
        let (ours, theirs) = Line::pair().map_err(failed)?;
        let (stop, stopped) = UnixStream::pair().map_err(failed)?;
        let job = fresh_token().map_err(failed)?;
        let gathering = Gathering::new(config.clone(), started, door, store, theirs, join);
        let thread = thread::Builder::new().name("dist-master".into()).spawn(move || {
            if let Some((door, guests)) = gathering.run(job) {
                turn_away(door, &guests, &stopped);
            }
        });
        let master = Arc::new(Self { venue, stop, thread: Mutex::new(Some(thread.map_err(failed)?)) });
        STARTED.with_borrow_mut(|started| started.push(Arc::downgrade(&master)));
        Ok((master, ours))
    }

    /// Ends the thread. After a failure it first takes a moment to tell the ranks that are still on their way.
    pub(super) fn stop(&self) {
        let _ = self.stop.shutdown(Shutdown::Write);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Answers the ranks that come while the job runs.
fn turn_away(mut door: Door, guests: &Guests, stopped: &UnixStream) {
    loop {
        let mut watch = Watch::default();
        watch.readable(stopped);
        door.watch(&mut watch);
        let ready = watch.wait();
        if ready.has(stopped) {
            return;
        }
        for (mut line, knock) in door.admit(&ready) {
            if let Some(answer) = guests.answer_while_running(&knock) {
                line.send(&answer);
            }
        }
    }
}
