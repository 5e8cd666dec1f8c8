//! What every collective call does: take its turn, choose, announce its signature, run plans and finish.

use dist_transport::TransportError;
use dist_transport::engine::Call;
use parking_lot::MutexGuard;

use super::{Communicator, Lists, Shared, State};
use crate::executor::Executor;
use crate::kernel::Kernel;
use crate::memory::{Buffers, Memory, Scratch};
use crate::plan::{Plan, Task};
use crate::reduction::Reducer;
use crate::select::Choice;
use crate::signature::Request;
use crate::{Algorithm, CollectiveError, Operation, Result};

/// A call that has begun.
pub(super) struct Running<'a> {
    pub(super) call: Call<'a>,
    /// How plans are run. An uneven call chooses again once it knows the lengths.
    pub(super) choice: Choice,
    shared: &'a Shared,
    scratch: &'a mut Scratch,
}

impl Running<'_> {
    /// Neither generic nor inlined, so that all the plans are compiled once, in this crate.
    #[inline(never)]
    pub(super) fn run(&mut self, task: &Task<'_>, mut buffers: Buffers<'_>, kernel: &Kernel<'_>) -> Result<()> {
        let Choice { algorithm, piece_bytes, depth } = self.choice;
        let Shared { rank, ranks, ref layout, .. } = *self.shared;
        let piece = piece_bytes >> kernel.size(true).trailing_zeros();
        let memory = Memory::new(&mut buffers, kernel, self.scratch);
        let plan = Plan { algorithm, layout, rank, ranks, piece, depth };
        Ok(plan.run(task, &mut Executor { call: &mut self.call, memory })?)
    }
}

impl Communicator {
    /// A call of one plan.
    pub(super) fn perform(&self, request: &Request<'_>, task: &Task<'_>, buffers: Buffers<'_>) -> Result<()> {
        self.call(request, |running, kernel, _| running.run(task, buffers, kernel))
    }

    #[inline]
    pub(super) fn call<R>(
        &self,
        request: &Request<'_>,
        body: impl FnOnce(&mut Running<'_>, &Kernel<'_>, &mut Lists) -> Result<R>,
    ) -> Result<R> {
        let mut state = self.take_turn()?;
        let State { sequence, scratch, lists } = &mut *state;
        let (choice, kernel) = match self.prepare(request) {
            Ok(prepared) => prepared,
            Err(error) => {
                sequence.refuse();
                return Err(error);
            }
        };
        let signature = request.signature(self.forced(request), self.settings.reproducible);
        let call = sequence.begin(signature, self.settings.timeout)?;
        let mut running = Running { call, choice, shared: &self.shared, scratch };
        let result = body(&mut running, &kernel, lists)?;
        if request.operation.is_confirmed() {
            running.call.finish();
        } else {
            running.call.finish_unconfirmed()?;
        }
        Ok(result)
    }

    /// Counts a call that cannot be made, so that ranks which do make it are not paired with this rank's next.
    #[cold]
    pub(super) fn refuse(&self, error: CollectiveError) -> CollectiveError {
        match self.take_turn() {
            Ok(mut state) => state.sequence.refuse(),
            Err(busy) => return busy,
        }
        error
    }

    #[cold]
    pub(super) fn refuse_argument(&self, operation: &'static str, reason: String) -> CollectiveError {
        self.refuse(CollectiveError::InvalidArgument { rank: self.job_rank(), operation, reason })
    }

    #[inline]
    fn take_turn(&self) -> Result<MutexGuard<'_, State>> {
        if !self.shared.queue.is_empty() {
            return self.take_turn_after_queue();
        }
        self.try_turn()
    }

    #[inline]
    pub(super) fn try_turn(&self) -> Result<MutexGuard<'_, State>> {
        match self.shared.state.try_lock() {
            Some(state) => Ok(state),
            None => Err(CollectiveError::ConcurrentUse),
        }
    }

    #[inline(always)]
    fn prepare<'a>(&self, request: &Request<'a>) -> Result<(Choice, Kernel<'a>)> {
        let Request { operation, element, root, .. } = *request;
        if root >= self.world_size() {
            return Err(TransportError::InvalidRank { rank: root, world_size: self.world_size() }.into());
        }
        let contributions = match operation {
            Operation::Scan => self.rank() + 1,
            Operation::ExclusiveScan => self.rank(),
            _ => self.world_size(),
        };
        let kernel = match request.reducer {
            None => Kernel::moving(element),
            Some(reducer) => Kernel::reducing(self.shared.kernels, element, reducer, contributions)
                .map_err(|op| CollectiveError::UnsupportedReduction { rank: self.job_rank(), op, element })?,
        };
        Ok((self.choose(request)?, kernel))
    }

    #[inline]
    fn forced(&self, request: &Request<'_>) -> Option<Algorithm> {
        self.settings.algorithm.filter(|_| request.operation != Operation::Barrier)
    }

    #[inline(always)]
    pub(super) fn choose(&self, request: &Request<'_>) -> Result<Choice> {
        let bytes = request.len.saturating_mul(request.element.size());
        let rank_order = self.settings.reproducible || matches!(request.reducer, Some(Reducer::Custom { .. }));
        match self.forced(request) {
            None => Ok(self.shared.selector.choose(request.operation, bytes, rank_order)),
            Some(algorithm) => self.force(request.operation, bytes, algorithm, rank_order),
        }
    }

    fn force(&self, operation: Operation, bytes: usize, algorithm: Algorithm, rank_order: bool) -> Result<Choice> {
        let is_allowed = |algorithm: &Algorithm| !rank_order || operation.keeps_rank_order(*algorithm);
        if operation.algorithms().contains(&algorithm) && is_allowed(&algorithm) {
            return Ok(self.shared.selector.force(operation, bytes, algorithm));
        }
        let allowed: Vec<Algorithm> = operation.algorithms().iter().copied().filter(is_allowed).collect();
        let cause = match operation.algorithms().contains(&algorithm) {
            true => "reproducible and custom reductions must fold in rank order",
            false => "there is no such plan",
        };
        let reason = format!("{cause}; choose from {}", Algorithm::list(&allowed));
        Err(CollectiveError::UnsupportedAlgorithm { rank: self.job_rank(), operation, algorithm, reason })
    }
}
