//! The training that goes on over a communicator, for the calls that are given only that communicator.
//!
//! Samplers, layers and stop signals lie in the user's code, on any thread. Through their communicator they find the
//! group that has replaced it, the ranks that have joined, and the model whose shares other ranks may be waiting for.

mod batches;

use std::sync::{Arc, Weak};

pub(crate) use batches::{BatchLog, BatchReport, Order};
use dist_collectives::Communicator;
use dist_transport::Backend;
use parking_lot::{Mutex, MutexGuard};

use crate::Result;
use crate::announce::{Announced, Call, Numbers};

/// Serves a model's shares until all ranks have come, and then announces a call on the model's own channel, if given one.
pub(crate) type Announcer = dyn Fn(Option<(Call, Numbers)>) -> Result<Option<Announced>> + Send + Sync;

/// One for each live model of this process, oldest first.
static CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

pub(crate) struct Context(Mutex<State>);

pub(crate) struct State {
    /// The ranks that train now.
    comm: Communicator,
    /// The groups that `comm` has replaced.
    earlier: Vec<Weak<dyn Backend>>,
    /// How many consecutive ranks make one copy of the model, and so get the same examples.
    pub(crate) parts: usize,
    /// Whether ranks may call `join`.
    may_join: bool,
    pub(crate) announcer: Option<Arc<Announcer>>,
    /// The ranks that have not joined, once any has.
    pub(crate) active: Option<Vec<usize>>,
    /// Among how many ranks an evaluation has been shared out since the last announcement, or 0.
    pub(crate) evaluators: usize,
    /// How many calls other than steps have been announced.
    pub(crate) other_calls: u64,
    pub(crate) batches: BatchLog,
}

impl Context {
    pub(crate) fn new(comm: &Communicator, parts: usize, may_join: bool) -> Arc<Self> {
        let (comm, earlier, batches) = (comm.clone(), Vec::new(), BatchLog::default());
        let state = State {
            comm,
            earlier,
            parts,
            may_join,
            announcer: None,
            active: None,
            evaluators: 0,
            other_calls: 0,
            batches,
        };
        let context = Arc::new(Self(Mutex::new(state)));
        let mut all = CONTEXTS.lock();
        all.retain(|context| context.strong_count() > 0);
        all.push(Arc::downgrade(&context));
        context
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// From now on, `comm` stands for all communicators that the model has had.
    pub(crate) fn regroup(&self, comm: &Communicator) {
        let mut state = self.lock();
        let old = std::mem::replace(&mut state.comm, comm.clone());
        state.earlier.retain(|backend| backend.strong_count() > 0);
        state.earlier.push(Arc::downgrade(old.backend()));
        state.batches.regroup();
    }
}

impl State {
    fn has_replaced(&self, comm: &Communicator) -> bool {
        self.earlier.iter().any(|old| std::ptr::addr_eq(old.as_ptr(), Arc::as_ptr(comm.backend())))
    }

    fn has_ranks_of(&self, comm: &Communicator) -> bool {
        Arc::ptr_eq(self.comm.backend(), comm.backend())
    }
}

fn all() -> Vec<Arc<Context>> {
    CONTEXTS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// The communicator that a trainer has replaced `comm` with, or else `comm` itself.
pub(crate) fn current(comm: &Communicator) -> Communicator {
    let successor =
        |context: &Arc<Context>| Some(context.lock()).filter(|s| s.has_replaced(comm)).map(|s| s.comm.clone());
    all().iter().find_map(successor).unwrap_or_else(|| comm.clone())
}

/// Lets `visit` see each model that is trained by the ranks of `comm`, or by their successors, with those ranks.
pub(crate) fn for_each_model(comm: &Communicator, mut visit: impl FnMut(&Communicator, &mut State)) {
    for context in all() {
        let state = &mut *context.lock();
        if state.has_ranks_of(comm) || state.has_replaced(comm) {
            visit(&state.comm.clone(), state);
        }
    }
}

/// The models that were made from `comm`, each with whether its ranks may call `join`.
fn models_of(comm: &Communicator) -> Vec<(Arc<Announcer>, bool)> {
    let mut models = Vec::new();
    // A duplicate's calls are independent of the model's, and may come from another thread.
    for_each_model(comm, |own, state| {
        models.extend(state.announcer.clone().filter(|_| own.is_same(comm)).map(|model| (model, state.may_join)));
    });
    models
}

/// Has the models that were made from `comm` serve their shares, until all ranks have come here. Collective.
#[cfg(feature = "candle")]
pub(crate) fn serve(comm: &Communicator) -> Result<()> {
    models_of(comm).iter().try_for_each(|(announcer, _)| announcer(None).map(drop))
}

/// Announces a call that has only a communicator. Collective.
///
/// Meanwhile the models that were made from `comm` serve their shares, and ranks in `join` take part.
pub(crate) fn announce(comm: &Communicator, call: Call, numbers: Numbers) -> Result<Announced> {
    let (comm, mut announced) = (current(comm), None);
    for (announcer, may_join) in models_of(&comm) {
        let own = announcer((may_join && announced.is_none()).then_some((call, numbers)))?;
        announced = announced.or(own);
    }
    // A trainer's model does not hear of the call itself.
    for_each_model(&comm, |_, state| state.other_calls += u64::from(call != Call::ShouldStop));
    announced.map_or_else(|| crate::announce::announce(&comm, call, numbers, 0), Ok)
}
