//! The thread on rank 0 that gathers the ranks, and afterwards minds its port for those that come late.

mod gathering;
mod guests;
mod scout;

use std::cell::RefCell;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::gathering::Gathering;
use super::door::Door;
use super::job_key::JobKey;
use super::line::Line;
use super::messages::{Entry, Join, Knock, ToJoiner, ToMember};
use super::secret::Secret;
use super::venue::Venue;
use super::watch::Watch;
use super::{address, seek};
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::process::clock;

/// How often a rank that takes the port over tries, while another process still has it.
const RETRY: Duration = Duration::from_millis(100);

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
    /// Starts the master, and gives the line on which rank 0 takes part like any other rank, and the job's key.
    pub(super) fn start(
        config: &Config,
        secret: Secret,
        started: Instant,
        join: Join,
    ) -> Result<(Arc<Self>, Line, JobKey)> {
        let venue = Venue::of(config);
        let earlier: Vec<_> = STARTED.take().iter().filter_map(Weak::upgrade).collect();
        earlier.iter().filter(|master| master.venue == venue).for_each(|master| master.stop());
        STARTED.set(earlier.iter().map(Arc::downgrade).collect());

        let listeners = venue.listen()?;
        let store = match (&venue, listeners.iter().find_map(address::local_end)) {
            (Venue::Store { host, port, .. }, Some(ours)) => {
                Some((seek::find_store(config, &secret, started, host, *port)?, ours.port()))
            }
            _ => None,
        };

        let failed = |error| TransportError::io("start the thread that gathers the ranks", error);
        let (ours, theirs) = Line::pair().map_err(failed)?;
        let key = JobKey::create(&secret).map_err(failed)?;
        let door = Door::new(listeners, key.clone(), config.world_size).of_master(venue.host(), &secret);
        let gathering = Gathering::new(config.clone(), secret, started, door, store, theirs, join);
        let master = Self::spawn(venue, move |stopped| {
            if let Some((door, guests)) = gathering.run() {
                mind(door, &guests.entries[0], stopped, |knock| guests.answer_while_running(knock));
            }
        });
        let master = master.map_err(failed)?;
        STARTED.with_borrow_mut(|started| started.push(Arc::downgrade(&master)));
        Ok((master, ours, key))
    }

    /// Listens on the master's port as soon as it is free, for the rank that listens at `own`.
    pub(super) fn take_over(config: &Config, key: JobKey, own: Entry) -> Option<Arc<Self>> {
        let venue = Venue::of(config);
        let Venue::Port { host, port } = venue.clone() else { return None };
        // A job on one host stays off the network.
        let host = if own.ip.is_loopback() { own.ip.to_string() } else { host };
        let master = Self::spawn(venue, move |stopped| {
            loop {
                if let Ok(listeners) = address::listen(&host, port) {
                    let door = Door::new(listeners.into_iter().map(Into::into).collect(), key, 0);
                    return mind(door, &own, stopped, |_| Some(ToMember::Later {}));
                }
                let mut watch = Watch::default();
                watch.readable(stopped);
                watch.until(clock::now() + RETRY);
                if watch.wait().has(stopped) {
                    return;
                }
            }
        });
        master.ok()
    }

    fn spawn(venue: Venue, run: impl FnOnce(&UnixStream) + Send + 'static) -> std::io::Result<Arc<Self>> {
        let (stop, stopped) = UnixStream::pair()?;
        let thread = crate::process::spawn_service("dist-master", move || run(&stopped))?;
        Ok(Arc::new(Self { venue, stop, thread: Mutex::new(Some(thread)) }))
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

/// While the job runs, sends a process that wants to join to `member`, and gives any other its `answer`.
fn mind(mut door: Door, member: &Entry, stopped: &UnixStream, answer: impl Fn(&Knock) -> Option<ToMember>) {
    loop {
        let mut watch = Watch::default();
        watch.readable(stopped);
        door.watch(&mut watch);
        let ready = watch.wait();
        if ready.has(stopped) {
            return;
        }
        for (mut line, knock) in door.admit::<Knock>(&ready) {
            if knock.is_joiner() {
                line.send(&ToMember::Alive {});
                line.send(&ToJoiner::Elsewhere { entry: member.clone() });
            } else if let Some(answer) = answer(&knock) {
                line.send(&answer);
            }
        }
    }
}
