//! The thread on the lowest rank that gathers the ranks, and afterwards serves its port for those that come late.

mod duplicate_check;
mod registry;
mod rounds;

use std::cell::RefCell;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::error::{Result, TransportError};
use dist_core::process::clock;
use parking_lot::Mutex;

use self::rounds::Rounds;
use crate::attempt::Attempt;
use crate::job_key::JobKey;
use crate::listener::Listener;
use crate::master_address::MasterAddress;
use crate::message_socket::MessageSocket;
use crate::messages::{Hello, RankAddress, RankInfo, ToJoiner, ToMember};
use crate::poll::PollSet;
use crate::secret::Secret;
use crate::{address, master_client};

/// How often a rank that takes the port over tries, while another process still has it.
const RETRY: Duration = Duration::from_millis(100);

thread_local! {
    /// The masters that this thread has started. One that is still there gives way to the thread's next job.
    static STARTED: RefCell<Vec<Weak<Master>>> = const { RefCell::new(Vec::new()) };
}

/// Dropping it closes the master's port.
pub(crate) struct Master {
    master_address: MasterAddress,
    /// Closing this ends the thread, once the job has met.
    stop: UnixStream,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Master {
    /// Starts the master, and gives the connection on which this rank takes part like any other, and the job's key.
    pub(crate) fn start(
        attempt: &Attempt,
        secret: Secret,
        join: RankInfo,
    ) -> Result<(Arc<Self>, MessageSocket, JobKey)> {
        let (config, started, rank) = (&attempt.config, attempt.started, attempt.master);
        let master_address = MasterAddress::of(config);
        let earlier: Vec<_> = STARTED.take().iter().filter_map(Weak::upgrade).collect();
        earlier.iter().filter(|master| master.master_address == master_address).for_each(|master| master.stop());
        STARTED.set(earlier.iter().map(Arc::downgrade).collect());

        let listeners = master_address.listen()?;
        let store = match (&master_address, listeners.iter().find_map(address::local_end)) {
            (MasterAddress::Store { host, port, .. }, Some(ours)) => {
                Some((master_client::find_store(config, &secret, started, host, *port)?, ours.port()))
            }
            _ => None,
        };

        let failed = |error| TransportError::io("start the thread that gathers the ranks", error);
        let (ours, theirs) = MessageSocket::pair().map_err(failed)?;
        let key = JobKey::create(&secret).map_err(failed)?.encrypting(config.encrypt);
        let listener =
            Listener::new(listeners, key.clone(), config.world_size).for_master(master_address.host(), &secret);
        let rounds = Rounds::new(attempt.clone(), secret, listener, store, theirs, join);
        let master = Self::spawn(master_address, move |stopped| {
            if let Some((listener, registry)) = rounds.run() {
                serve_port(listener, &registry.entries[rank], stopped, |hello| registry.answer_while_running(hello));
            }
        });
        let master = master.map_err(failed)?;
        STARTED.with_borrow_mut(|started| started.push(Arc::downgrade(&master)));
        Ok((master, ours, key))
    }

    /// Listens on the master's port as soon as it is free, for the rank that listens at `own`.
    pub(crate) fn take_over(config: &Config, key: JobKey, own: RankAddress) -> Option<Arc<Self>> {
        let master_address = MasterAddress::of(config);
        let MasterAddress::Port { host, port } = master_address.clone() else { return None };
        // A job on one host stays off the network.
        let host = if own.ip.is_loopback() { own.ip.to_string() } else { host };
        let master = Self::spawn(master_address, move |stopped| {
            loop {
                if let Ok(listeners) = address::listen(&host, port) {
                    let listener = Listener::new(listeners.into_iter().map(Into::into).collect(), key, 0);
                    return serve_port(listener, &own, stopped, |_| Some(ToMember::Later));
                }
                let mut poll_set = PollSet::default();
                poll_set.readable(stopped);
                poll_set.until(clock::now() + RETRY);
                if poll_set.wait().has(stopped) {
                    return;
                }
            }
        });
        master.ok()
    }

    fn spawn(
        master_address: MasterAddress,
        run: impl FnOnce(&UnixStream) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let (stop, stopped) = UnixStream::pair()?;
        let thread = dist_core::process::spawn_service("dist-master", move || run(&stopped))?;
        Ok(Arc::new(Self { master_address, stop, thread: Mutex::new(Some(thread)) }))
    }

    /// Ends the thread. After a failure it first takes a moment to tell the ranks that are still on their way.
    pub(crate) fn stop(&self) {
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
fn serve_port(
    mut listener: Listener,
    member: &RankAddress,
    stopped: &UnixStream,
    answer: impl Fn(&Hello) -> Option<ToMember>,
) {
    loop {
        let mut poll_set = PollSet::default();
        poll_set.readable(stopped);
        listener.register(&mut poll_set);
        let ready = poll_set.wait();
        if ready.has(stopped) {
            return;
        }
        for (mut connection, hello) in listener.admit_hellos(&ready) {
            if hello.is_joiner() {
                connection.send(&ToMember::Alive);
                connection.send(&ToJoiner::Elsewhere { entry: member.clone() });
            } else if let Some(answer) = answer(&hello) {
                connection.send(&answer);
            }
        }
    }
}
