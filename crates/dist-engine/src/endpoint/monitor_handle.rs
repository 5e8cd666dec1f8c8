//! What a rank's threads share with its background work (`monitor`): the control pipes, the fabric, and a list of
//! tasks.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::fabric::Fabric;
use crate::carrier::pipe::Pipe;
use crate::control::Control;
use crate::control::message::ControlMessage;
use crate::event_count::EventCount;
use crate::lane::Lane;
use crate::table::Table;

pub struct MonitorHandle {
    pub(crate) controls: Table<Mutex<Control>>,
    /// There is none over a user's pipes, nor after the rank has left.
    pub(crate) fabric: Mutex<Option<Box<dyn Fabric>>>,
    tasks: Arc<TaskList>,
    /// Whether there is a `Monitor`, and the signal of its end.
    pub(crate) is_running: AtomicBool,
    pub(crate) ended: EventCount,
    pub(super) thread: Mutex<Option<JoinHandle<()>>>,
}

/// Something that needs a look.
#[derive(Clone, Copy)]
pub(crate) enum MonitorTask {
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
    pub fn new(ranks: usize, driver: Waker) -> Arc<Self> {
        let tasks = Arc::new(TaskList { list: Mutex::default(), round: 1.into(), driver });
        let (fabric, is_running, ended, thread) = Default::default();
        Arc::new(Self { controls: Table::new(ranks), fabric, tasks, is_running, ended, thread })
    }

    pub fn set_fabric(&self, fabric: Box<dyn Fabric>) {
        *self.fabric.lock() = Some(fabric);
    }

    pub(crate) fn with_fabric<T>(&self, action: impl FnOnce(&mut dyn Fabric) -> T) -> Option<T> {
        self.fabric.lock().as_mut().map(|fabric| action(&mut **fabric))
    }

    pub fn attach(&self, peer: usize, pipe: Box<dyn Pipe>) {
        self.controls[peer].lock().attach(pipe, self.waker(MonitorTask::Control { peer }));
    }

    /// Gets a control message to the peer's `Endpoint::handle`, in order.
    pub(crate) fn send_control(&self, peer: usize, message: &ControlMessage) {
        self.controls[peer].lock().send(message);
    }

    pub(crate) fn add_task(&self, task: MonitorTask) {
        // In a world that stays one, nobody would take it.
        if self.is_running.load(SeqCst) {
            self.tasks.add(task);
        }
    }

    pub(crate) fn waker(&self, task: MonitorTask) -> Waker {
        Arc::new(TaskWaker { tasks: Arc::clone(&self.tasks), task, listed_in: 0.into() }).into()
    }

    /// `spare` is an empty list, whose room the next tasks use.
    pub(crate) fn take_tasks(&self, spare: &mut Vec<MonitorTask>) {
        std::mem::swap(&mut *self.tasks.list.lock(), spare);
        self.tasks.round.fetch_add(1, SeqCst);
    }

    /// Stops all background work; if `linger`, only once the peers have what was sent or are given up. This rank knows
    /// of the job ranks below `ranks`.
    pub(crate) fn stop(&self, linger: bool, ranks: usize) {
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
