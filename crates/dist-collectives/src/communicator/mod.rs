//! The communicator: its handles and settings. Its operations are in the modules beside this one.

mod asynchronous;
mod background;
mod call;
mod claim;
mod collectives;
mod envelope;
mod groups;
mod messages;
#[cfg(feature = "serde")]
mod nested_options;
mod pending;
mod regroup;
mod requests;
mod uneven_collectives;
#[cfg(feature = "serde")]
mod values;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dist_engine::{Children, Lock, Messages, Origin, Sequence};
use dist_transport::Backend;

pub use call::calls_of_this_thread;
pub use envelope::{Any, Source, Status, Tag};
pub use groups::Mesh;
pub use messages::Batch;
pub use pending::Pending;
pub use requests::{Request, wait_all, wait_any};

#[cfg(feature = "serde")]
pub use values::EncodedValue;

use crate::kernel::Table;
use crate::layout::Layout;
use crate::memory::{Scratch, Segments};
use crate::path::Paths;
use crate::select::{Facts, Selector};
use crate::signature::{self, describe};
use crate::{Algorithm, CollectiveError, Element, Operation, Result, SharedBuffer};

/// Collective operations among the ranks of a [`Backend`].
///
/// Every rank must make the same calls in the same order. That is always checked: ranks that differ in operation, type,
/// length, root or reduction get an error that shows both calls.
///
/// A clone, like the result of each `with_` method, is another handle on the same order of calls. Calls from two
/// threads that overlap fail it with [`ConcurrentUse`](crate::CollectiveError::ConcurrentUse); give each thread a
/// [`duplicate`](Self::duplicate).
#[derive(Clone)]
pub struct Communicator {
    shared: Arc<Shared>,
    settings: Settings,
}

#[derive(Debug, Clone, Copy)]
struct Settings {
    timeout: Option<Duration>,
    algorithm: Option<Algorithm>,
    reproducible: bool,
    any_thread: bool,
}

struct Shared {
    rank: usize,
    ranks: usize,
    layout: Layout,
    selector: Selector,
    kernels: &'static Table,
    /// Held for the length of a call, and never waited for.
    state: Lock<State>,
    queue: background::Queue,
    claims: claim::Claims,
    /// The calls of two threads have overlapped.
    has_overlapped: AtomicBool,
    messages: Messages,
    /// The sequence's id, and the communicators that are made from this one.
    id: u64,
    children: Children,
    backend: Arc<dyn Backend>,
}

struct State {
    sequence: Sequence,
    scratch: Scratch,
    paths: Paths,
    lists: Lists,
}

/// Lists that calls need, kept so that the next call need not allocate.
#[derive(Default)]
struct Lists {
    segments: Segments,
    /// Where each rank's share starts, in what is sent and in what is received.
    send_starts: Vec<usize>,
    recv_starts: Vec<usize>,
    /// Counts as they travel.
    send_counts: Vec<u64>,
    recv_counts: Vec<u64>,
}

impl Communicator {
    /// Opens a channel of its own on `backend`, without communicating. The communicators of a backend pair up across
    /// ranks in the order in which they are made, so one thread makes them, as with [`duplicate`](Self::duplicate).
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let channels = (backend.group().sequence(describe), backend.group().messages());
        Self::on(backend, channels)
    }

    fn on(backend: Arc<dyn Backend>, (sequence, messages): (Sequence, Messages)) -> Self {
        let (group, id, children) = (backend.group(), sequence.id(), sequence.children());
        let layout = Layout::new(group.hosts());
        let selector = Selector::new(Facts {
            ranks: group.size(),
            layout: &layout,
            all_shared_memory: group.all_shared_memory(),
            oversubscribed: group.oversubscribed(),
            max_piece: group.max_piece(),
        });
        let (scratch, paths) = (Scratch::new(group.max_piece()), Paths::new(group));
        let state = State { sequence, scratch, paths, lists: Lists::default() };
        let settings =
            Settings { timeout: None, algorithm: None, reproducible: group.config().reproducible, any_thread: false };
        let shared = Shared {
            rank: group.rank(),
            ranks: group.size(),
            layout,
            selector,
            kernels: Table::best(),
            state: Lock::new(state),
            queue: background::Queue::default(),
            claims: claim::Claims::default(),
            has_overlapped: AtomicBool::new(false),
            messages,
            id,
            children,
            backend,
        };
        Self { shared: Arc::new(shared), settings }
    }

    /// A communicator with the same ranks and settings, whose calls are independent of this one's. It does not
    /// communicate: the duplicates of one communicator pair up across ranks in the order in which they are made.
    ///
    /// So make them on one thread, and hand them out. Two threads that both make one fail the job with
    /// [`ConcurrentUse`](dist_transport::TransportError::ConcurrentUse). To catch that in time, the first `duplicate`
    /// on another thread than the one that made or last called this communicator waits half a second.
    #[must_use]
    pub fn duplicate(&self) -> Self {
        let channels = self.backend().group().channels_from(self.next_origin(), describe);
        Self { settings: self.settings, ..Self::on(Arc::clone(self.backend()), channels) }
    }

    /// Jobs run beside their caller, so the two count apart.
    fn next_origin(&self) -> Origin {
        let in_job = self.shared.queue.is_in_job();
        self.shared.children.next(in_job.into(), !in_job && !self.settings.any_thread)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.shared.ranks
    }

    /// This rank's number among those on its host.
    pub fn local_rank(&self) -> usize {
        self.shared.backend.local_rank()
    }

    /// The number of ranks on this host.
    pub fn local_world_size(&self) -> usize {
        self.shared.backend.local_world_size()
    }

    /// This rank's part of `0..len`, as [`share`](crate::share) cuts it.
    pub fn share(&self, len: usize) -> Range<usize> {
        crate::share(len, self.rank(), self.world_size())
    }

    /// A buffer of `len` zeros that the other ranks of this host can map, which makes large calls on it faster. It
    /// does not communicate, and outlives the communicator. Making one costs page faults, so keep it for many calls.
    ///
    /// ```
    /// # use dist_collectives::{Communicator, ReduceOp};
    /// # dist_transport::testing::Simulation::new(2).run(|backend| {
    /// # let comm = Communicator::new(backend);
    /// let mut data = comm.alloc::<f32>(100_000).unwrap();
    /// data.fill(1.0);
    /// comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
    /// assert_eq!(data[0], comm.world_size() as f32);
    /// # });
    /// ```
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let group = self.backend().group();
        group.check_process()?;
        let bytes = len.checked_mul(size_of::<T>()).and_then(|bytes| group.endpoint().arena.alloc(bytes).ok());
        bytes
            .map(SharedBuffer::new)
            .ok_or(CollectiveError::OutOfMemory { rank: self.job_rank(), elements: len as u128 })
    }

    /// The backend beneath.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.shared.backend
    }

    /// Whether `other` is a handle on the same order of calls: a clone, and no [`duplicate`](Self::duplicate).
    #[doc(hidden)]
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// A handle on which each call may take `timeout`, in place of `DIST_TIMEOUT`.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(Settings { timeout: Some(timeout), ..self.settings })
    }

    /// A handle whose calls all run `algorithm`. A call that it cannot run is refused, never given another algorithm.
    /// Barriers, [`split`](Self::split) and [`mesh`](Self::mesh) are not affected.
    #[must_use]
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        self.with(Settings { algorithm: Some(algorithm), ..self.settings })
    }

    /// A handle whose reductions fold in rank order only, or are free again. Results in rank order have the same bits
    /// whatever the transport, the hosts, the algorithm, and the way a buffer is cut into calls.
    #[must_use]
    pub fn with_reproducible(&self, reproducible: bool) -> Self {
        self.with(Settings { reproducible, ..self.settings })
    }

    /// A handle on which a thread may make calls while another's asynchronous calls are outstanding, and any thread
    /// may make duplicates. The caller then answers for their order, as one task does that its runtime moves between
    /// threads.
    #[must_use]
    pub fn with_any_thread(&self, any_thread: bool) -> Self {
        self.with(Settings { any_thread, ..self.settings })
    }

    fn with(&self, settings: Settings) -> Self {
        Self { shared: Arc::clone(&self.shared), settings }
    }

    /// The algorithm that `operation` would run on a whole buffer of `len` elements, with a
    /// [`ReduceOp`](crate::ReduceOp) if it reduces. Does not communicate.
    pub fn algorithm_for<T: Element>(&self, operation: Operation, len: usize) -> Result<Algorithm> {
        let request = signature::Request::new(operation, T::TYPE, len);
        self.choose(&request).map(|choice| choice.algorithm).ok_or_else(|| self.refusal(&request))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
