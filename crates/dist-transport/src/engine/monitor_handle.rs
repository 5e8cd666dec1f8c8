//! What a rank's threads share with its background work (`monitor`): the control pipes, the fabric, and a list of
//! tasks.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::SpinPolicy;
use super::control::Control;
use super::control_message::ControlMessage;
use super::endpoint::{Endpoint, Lane};
use super::event_count::EventCount;
use super::fabric::Fabric;
use super::group::Group;
use super::monitor::Monitor;
use crate::agreement::View;
use crate::carrier::pipe::Pipe;
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::net::Topology;
use crate::process::clock::{TICK, Ticker};
use crate::process::{at_exit, spawn_service};
use crate::table::Table;

pub(crate) struct MonitorHandle {
    pub(super) controls: Table<Mutex<Control>>,
    /// There is none over a user's pipes, nor after the rank has left.
    pub(super) fabric: Mutex<Option<Box<dyn Fabric>>>,
    tasks: Arc<TaskList>,
    /// Whether there is a `Monitor`, and the signal of its end.
    pub(super) is_running: AtomicBool,
    pub(super) ended: EventCount,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Something that needs a look.
#[derive(Clone, Copy)]
pub(super) enum MonitorTask {
    Control {
        peer: usize,
    },
    Link {
        peer: usize,
        lane: Lane,
    },
    /// A generation has been installed.
    Generation,
    /// A regrouping lacks its quorum.
    AskForExits,
    /// The rank has said goodbye or, without `linger`, has panicked.
    Stop {
        linger: bool,
    },
}

struct TaskList {
    list: Mutex<Vec<MonitorTask>>,
    /// Rises once the list has been taken, and before its tasks are done.
    round: AtomicU64,
    /// Gets `Monitor::poll` called.
    driver: Waker,
}

impl TaskList {
    fn add(&self, task: MonitorTask) {
        self.list.lock().push(task);
        self.driver.wake_by_ref();
    }
}

struct TaskWaker {
    tasks: Arc<TaskList>,
    task: MonitorTask,
    /// The `round` in which it was last listed. Once in a round is enough, which bounds the list.
    listed_in: AtomicU64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let round = self.tasks.round.load(SeqCst);
        if self.listed_in.swap(round, SeqCst) != round {
            self.tasks.add(self.task);
        }
    }
}

impl MonitorHandle {
    /// `driver` is woken whenever the rank's `Monitor` should be polled.
    pub(crate) fn new(ranks: usize, driver: Waker) -> Arc<Self> {
        let tasks = Arc::new(TaskList { list: Mutex::default(), round: 1.into(), driver });
        let (fabric, is_running, ended, thread) = Default::default();
        Arc::new(Self { controls: Table::new(ranks), fabric, tasks, is_running, ended, thread })
    }

    /// Starts a real rank as a member of `view`. `connect` attaches the pipes and links that there are so far.
    pub(crate) fn start(
        config: Config,
        topology: Topology,
        view: View,
        connect: impl FnOnce(&Arc<Endpoint>, &Arc<Self>) -> Result<Option<Box<dyn Fabric>>>,
    ) -> Result<Group> {
        let signal = Arc::new(EventCount::default());
        let monitor = Self::new(view.next_rank, Arc::clone(&signal).into());
        let spin_policy =
            if topology.oversubscribed[config.rank] { SpinPolicy::OVERSUBSCRIBED } else { SpinPolicy::DEDICATED };
        let endpoint = Endpoint::new(config, Arc::new(topology), Arc::new(view), spin_policy, Arc::clone(&monitor))?;
        connect(&endpoint, &monitor)?.into_iter().for_each(|fabric| monitor.set_fabric(fabric));
        let group = Group::world(Arc::clone(&endpoint));
        if group.size() > 1 {
            let (polled, ticker) = (Monitor::new(Arc::clone(&endpoint), Instant::now()), Ticker::new());
            let thread = spawn_service("dist-monitor", move || drive(polled, &signal, &ticker));
            *monitor.thread.lock() = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            at_exit(&endpoint);
            endpoint.await_exclusion_addresses();
        }
        Ok(group)
    }

    pub(crate) fn set_fabric(&self, fabric: Box<dyn Fabric>) {
        *self.fabric.lock() = Some(fabric);
    }

    pub(super) fn with_fabric<T>(&self, action: impl FnOnce(&mut dyn Fabric) -> T) -> Option<T> {
        self.fabric.lock().as_mut().map(|fabric| action(&mut **fabric))
    }

    pub(crate) fn attach(&self, peer: usize, pipe: Box<dyn Pipe>) {
        self.controls[peer].lock().attach(pipe, self.waker(MonitorTask::Control { peer }));
    }

    /// Gets a control message to the peer's `Endpoint::handle`, in order.
    pub(super) fn send_control(&self, peer: usize, message: &ControlMessage) {
        self.controls[peer].lock().send(message);
    }

    pub(super) fn add_task(&self, task: MonitorTask) {
        // In a world of one nobody would take it.
        if self.is_running.load(SeqCst) {
            self.tasks.add(task);
        }
    }

    pub(super) fn waker(&self, task: MonitorTask) -> Waker {
        Arc::new(TaskWaker { tasks: Arc::clone(&self.tasks), task, listed_in: 0.into() }).into()
    }

    /// `spare` is an empty list, whose room the next tasks use.
    pub(super) fn take_tasks(&self, spare: &mut Vec<MonitorTask>) {
        std::mem::swap(&mut *self.tasks.list.lock(), spare);
        self.tasks.round.fetch_add(1, SeqCst);
    }

    /// Stops all background work; if `linger`, only once the peers have what was sent or are given up. This rank knows
    /// of the job ranks below `ranks`.
    pub(super) fn stop(&self, linger: bool, ranks: usize) {
        self.add_task(MonitorTask::Stop { linger });
        // The monitor keeps the deadline.
        self.ended.wait_for(Duration::MAX, || !self.is_running.load(SeqCst));
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        (0..ranks).for_each(|peer| self.controls[peer].lock().close());
        let fabric = self.fabric.lock().take();
        drop(fabric);
    }
}

/// The thread of a real rank.
fn drive(mut monitor: Monitor, signal: &EventCount, ticker: &Ticker) {
    let mut waiter = signal.listen();
    while let Some(wake) = monitor.poll(Instant::now()) {
        waiter.sleep(Some(wake.min(Instant::now() + TICK)));
        ticker.tick();
    }
}
