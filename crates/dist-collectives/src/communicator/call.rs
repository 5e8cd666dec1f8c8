//! What every collective call does: take its turn, choose, announce its signature, run plans and finish.

use std::sync::atomic::Ordering;

use dist_engine::{Call, LockGuard};
use dist_transport::TransportError;

use super::{Communicator, Lists, Shared, State};
use crate::executor::Executor;
use crate::kernel::{DefaultEnvironment, Kernel, Reducer};
use crate::memory::{Buffers, Memory, Scratch};
use crate::path::Paths;
use crate::plan::{Plan, Task};
use crate::select::Choice;
use crate::signature::Request;
use crate::{Algorithm, CollectiveError, Operation, ReduceOp, Result};

thread_local! {
    static CALLS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// How many collective calls this thread has made, which tells whether some code of the user's communicates.
#[doc(hidden)]
pub fn calls_of_this_thread() -> u64 {
    CALLS.get()
}

/// A call that has begun.
pub(super) struct Running<'a, 'call> {
    pub(super) call: &'a mut Call<'call>,
    choice: &'a Choice,
    communicator: &'a Communicator,
    scratch: &'a mut Scratch,
    paths: &'a mut Paths,
}

impl Running<'_, '_> {
    /// Chooses again, for a call that has only now learnt its length.
    pub(super) fn choose_for(&mut self, len: usize, request: &Request<'_>) {
        self.choice = self.communicator.choose(&Request { len, ..*request }).unwrap_or(self.choice);
    }

    /// Neither generic nor inlined, so that all the plans are compiled once, in this crate.
    #[inline(never)]
    pub(super) fn run(&mut self, task: &Task<'_>, mut buffers: Buffers<'_>, kernel: &Kernel<'_>) -> Result<()> {
        let Choice { algorithm, piece_bytes, depth } = *self.choice;
        let Shared { rank, ranks, ref layout, .. } = *self.communicator.shared;
        let piece = piece_bytes >> kernel.size(true).trailing_zeros();
        let _environment = kernel.is_float.then(DefaultEnvironment::enter);
        let path = self.paths.choose(task.operation(), &buffers);
        let plan = Plan { algorithm, layout, rank, ranks, piece, depth };
        let memory = Memory::new(&mut buffers, kernel, self.scratch, path.bypasses_cache);
        Executor { call: self.call, memory, lends: path.lends }.run(&plan, task)?;
        self.paths.end();
        Ok(())
    }
}

impl Communicator {
    /// A call of one plan.
    #[track_caller]
    pub(super) fn perform(&self, request: &Request<'_>, task: &Task<'_>, buffers: Buffers<'_>) -> Result<()> {
        self.call(request, |running, kernel, _| running.run(task, buffers, kernel))
    }

    #[inline]
    #[track_caller]
    pub(super) fn call<R>(
        &self,
        request: &Request<'_>,
        body: impl FnOnce(&mut Running<'_, '_>, &Kernel<'_>, &mut Lists) -> Result<R>,
    ) -> Result<R> {
        CALLS.set(CALLS.get() + 1);
        let mut state = self.take_turn()?;
        let State { sequence, scratch, paths, lists } = &mut *state;
        (0..self.shared.queue.take_dropped()).for_each(|_| sequence.refuse());
        // Errors are made apart: a large error beside these values in a `Result` slows every call.
        let (Ok(kernel), Some(choice), true) =
            (self.kernel(request), self.choose(request), request.root < self.world_size())
        else {
            sequence.refuse();
            return Err(self.refusal(request));
        };
        let signature = request.signature(self.forced(request), self.settings.reproducible);
        let mut call = sequence.begin(signature, self.settings.timeout)?;
        let result =
            body(&mut Running { call: &mut call, choice, communicator: self, scratch, paths }, &kernel, lists)?;
        if request.operation.is_confirmed() {
            call.finish();
        } else {
            call.finish_unconfirmed()?;
        }
        if self.shared.has_overlapped.load(Ordering::Relaxed) {
            return Err(CollectiveError::ConcurrentUse);
        }
        Ok(result)
    }

    /// Counts a call that cannot be made, so that ranks which do make it are not paired with this rank's next.
    #[cold]
    pub(super) fn refuse(&self, error: CollectiveError) -> CollectiveError {
        match self.take_turn() {
            Ok(mut state) => (0..=self.shared.queue.take_dropped()).for_each(|_| state.sequence.refuse()),
            Err(busy) => return busy,
        }
        error
    }

    #[cold]
    pub(super) fn refuse_argument(&self, operation: &'static str, reason: String) -> CollectiveError {
        self.refuse(CollectiveError::InvalidArgument { rank: self.job_rank(), operation, reason })
    }

    #[inline]
    fn take_turn(&self) -> Result<LockGuard<'_, State>> {
        if !(self.shared.queue.is_empty() && self.shared.claims.is_empty()) {
            return self.take_turn_after_queue();
        }
        self.try_turn()
    }

    #[inline]
    pub(super) fn try_turn(&self) -> Result<LockGuard<'_, State>> {
        match self.shared.state.try_lock() {
            Some(state) => Ok(state),
            None => Err(self.concurrent_use()),
        }
    }

    /// The call that came first here may have come second on another rank, so it fails too, and so do all later ones.
    #[cold]
    pub(super) fn concurrent_use(&self) -> CollectiveError {
        let group = self.backend().group();
        if let Err(forked) = group.check_process() {
            return forked.into();
        }
        self.shared.has_overlapped.store(true, Ordering::Relaxed);
        group.fail_for_concurrent_use(self.shared.id);
        CollectiveError::ConcurrentUse
    }

    #[inline(always)]
    fn kernel<'a>(&self, request: &Request<'a>) -> Result<Kernel<'a>, ReduceOp> {
        let Some(reducer) = request.reducer else { return Ok(Kernel::moving(request.element)) };
        let contributions = match request.operation {
            Operation::Scan => self.rank() + 1,
            Operation::ExclusiveScan => self.rank(),
            _ => self.world_size(),
        };
        Kernel::reducing(self.shared.kernels, request.element, reducer, contributions)
    }

    #[inline]
    fn forced(&self, request: &Request<'_>) -> Option<Algorithm> {
        self.settings.algorithm.filter(|_| request.operation != Operation::Barrier)
    }

    #[inline]
    fn needs_rank_order(&self, request: &Request<'_>) -> bool {
        self.settings.reproducible || matches!(request.reducer, Some(Reducer::Custom { .. }))
    }

    /// Gives `None` only if the forced algorithm cannot run the call.
    #[inline(always)]
    pub(super) fn choose(&self, request: &Request<'_>) -> Option<&Choice> {
        let bytes = request.len.saturating_mul(request.element.size());
        self.shared.selector.choose(request.operation, bytes, self.forced(request), self.needs_rank_order(request))
    }

    /// Why a call cannot be made.
    #[cold]
    pub(super) fn refusal(&self, request: &Request<'_>) -> CollectiveError {
        let (Request { operation, element, root, .. }, rank) = (*request, self.job_rank());
        match (self.kernel(request), self.forced(request)) {
            (Err(op), _) => CollectiveError::UnsupportedReduction { rank, op, element },
            (_, Some(algorithm)) if self.choose(request).is_none() => {
                let mut allowed = operation.algorithms().to_vec();
                let cause = match allowed.contains(&algorithm) {
                    true => "reproducible and custom reductions must fold in rank order",
                    false => "there is no such plan",
                };
                allowed.retain(|&other| !self.needs_rank_order(request) || operation.keeps_rank_order(other));
                let reason = format!("{cause}; choose from {}", Algorithm::list(&allowed));
                CollectiveError::UnsupportedAlgorithm { rank, operation, algorithm, reason }
            }
            _ => TransportError::InvalidRank { rank: root, world_size: self.world_size() }.into(),
        }
    }
}
