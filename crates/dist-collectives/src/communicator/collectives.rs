//! Collectives in which every rank has as many elements.

use super::Communicator;
use crate::digest::digest;
use crate::memory::Buffers;
use crate::plan::{Shares, Task};
use crate::signature::{Form, Request};
use crate::{Element, ElementType, Operation, Reduction, Result};

impl Communicator {
    /// Replaces `data` on every rank with the reduction of all ranks' `data`. All ranks get the same bits.
    #[track_caller]
    pub fn allreduce<T: Element>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let len = data.len();
        let request = Request::new(Operation::Allreduce, T::TYPE, len).by(op.reducer());
        self.perform(&request, &Task::Allreduce { len }, Buffers::in_place(data))
    }

    /// The [`allreduce`](Self::allreduce) of one number.
    #[track_caller]
    pub fn allreduce_scalar<T: Element>(&self, mut value: T, op: impl Reduction<T>) -> Result<T> {
        self.allreduce(std::slice::from_mut(&mut value), op)?;
        Ok(value)
    }

    /// One [`allreduce`](Self::allreduce) over separate buffers, as if they lay end to end. They are sent from and
    /// reduced into where they are. Every rank must pass buffers of the same lengths.
    #[track_caller]
    pub fn allreduce_many<T: Element>(&self, buffers: &mut [&mut [T]], op: impl Reduction<T>) -> Result<()> {
        let lengths = buffers.iter().map(|buffer| buffer.len());
        let request = Request::new(Operation::Allreduce, T::TYPE, lengths.clone().sum()).by(op.reducer());
        let request = Request { form: Form::Many, shape: digest(lengths), ..request };
        self.call(&request, |running, kernel, lists| {
            running.run(&Task::Allreduce { len: request.len }, Buffers::many(buffers, &mut lists.segments), kernel)
        })
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`. The other ranks' buffers do not change.
    #[track_caller]
    pub fn reduce<T: Element>(&self, data: &mut [T], op: impl Reduction<T>, root: usize) -> Result<()> {
        let len = data.len();
        let request = Request { root, ..Request::new(Operation::Reduce, T::TYPE, len).by(op.reducer()) };
        self.perform(&request, &Task::Reduce { len, root }, Buffers::in_place(data))
    }

    /// Replaces `data` on every rank with that of `root`.
    #[track_caller]
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        let len = data.len();
        let request = Request { root, ..Request::new(Operation::Broadcast, T::TYPE, len) };
        self.perform(&request, &Task::Broadcast { len, root }, Buffers::in_place(data))
    }

    /// Fills `whole` on every rank with all ranks' `part`, in rank order.
    #[track_caller]
    pub fn all_gather<T: Element>(&self, part: &[T], whole: &mut [T]) -> Result<()> {
        self.check_whole("all_gather", whole.len(), part.len())?;
        let task = Task::AllGather { shares: Shares::Even(part.len()), in_place: false };
        self.perform(&Request::new(Operation::AllGather, T::TYPE, whole.len()), &task, Buffers::new(part, whole))
    }

    /// Fills `whole` on `root` with all ranks' `part`, in rank order. The other ranks' `whole` is ignored.
    #[track_caller]
    pub fn gather<T: Element>(&self, part: &[T], whole: &mut [T], root: usize) -> Result<()> {
        if self.rank() == root {
            self.check_whole("gather", whole.len(), part.len())?;
        }
        let request = Request { root, ..Request::new(Operation::Gather, T::TYPE, part.len() * self.world_size()) };
        self.perform(&request, &Task::Gather { shares: Shares::Even(part.len()), root }, Buffers::new(part, whole))
    }

    /// Fills each rank's `part` with its share of `whole` on `root`. The other ranks' `whole` is ignored.
    #[track_caller]
    pub fn scatter<T: Element>(&self, whole: &[T], part: &mut [T], root: usize) -> Result<()> {
        if self.rank() == root {
            self.check_whole("scatter", whole.len(), part.len())?;
        }
        let request = Request { root, ..Request::new(Operation::Scatter, T::TYPE, part.len() * self.world_size()) };
        self.perform(&request, &Task::Scatter { shares: Shares::Even(part.len()), root }, Buffers::new(whole, part))
    }

    /// Fills each rank's `part` with its share of the reduction of all ranks' `whole`.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(&self, whole: &[T], part: &mut [T], op: impl Reduction<T>) -> Result<()> {
        self.check_whole("reduce_scatter", whole.len(), part.len())?;
        let request = Request::new(Operation::ReduceScatter, T::TYPE, whole.len()).by(op.reducer());
        self.perform(&request, &Task::ReduceScatter { shares: Shares::Even(part.len()) }, Buffers::new(whole, part))
    }

    /// Sends each rank its share of `send`, and fills `recv` with what each rank sent to this one, in rank order.
    #[track_caller]
    pub fn all_to_all<T: Element>(&self, send: &[T], recv: &mut [T]) -> Result<()> {
        let (len, ranks) = (send.len(), self.world_size());
        if len != recv.len() || len % ranks != 0 {
            let reason = format!("send has {len} elements and recv {}, not one multiple of {ranks} ranks", recv.len());
            return Err(self.refuse_argument("all_to_all", reason));
        }
        let task = Task::AllToAll { send: Shares::Even(len / ranks), recv: Shares::Even(len / ranks) };
        self.perform(&Request::new(Operation::AllToAll, T::TYPE, len), &task, Buffers::new(send, recv))
    }

    /// Replaces `data` with the reduction of the `data` of this rank and those before it.
    #[track_caller]
    pub fn scan<T: Element>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let len = data.len();
        let request = Request::new(Operation::Scan, T::TYPE, len).by(op.reducer());
        self.perform(&request, &Task::Scan { len, exclusive: false }, Buffers::in_place(data))
    }

    /// Replaces `data` with the reduction of the `data` of the ranks before this one. Rank 0's buffer does not change.
    #[track_caller]
    pub fn exclusive_scan<T: Element>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let len = data.len();
        let request = Request::new(Operation::ExclusiveScan, T::TYPE, len).by(op.reducer());
        self.perform(&request, &Task::Scan { len, exclusive: true }, Buffers::in_place(data))
    }

    /// Returns once every rank has made this call, and all before it alike.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.barrier_with(Form::Plain, 0)
    }

    /// A barrier that also compares `shape`.
    #[track_caller]
    pub(super) fn barrier_with(&self, form: Form, shape: u64) -> Result<()> {
        let request = Request { form, shape, ..Request::new(Operation::Barrier, ElementType::U8, 0) };
        self.call(&request, |running, _, _| Ok(running.call.barrier()?))
    }

    #[inline]
    fn check_whole(&self, operation: &'static str, whole: usize, part: usize) -> Result<()> {
        let ranks = self.world_size();
        if part.checked_mul(ranks) == Some(whole) {
            return Ok(());
        }
        Err(self.refuse_argument(operation, format!("whole has {whole} elements, not {ranks} parts of {part}")))
    }
}
