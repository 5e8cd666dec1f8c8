//! Collectives in which the ranks' shares differ in length. Where receivers do not know the lengths, the call first
//! runs the same operation on the counts.

use super::Communicator;
use super::call::Running;
use crate::digest::digest;
use crate::kernel::Kernel;
use crate::memory::Buffers;
use crate::plan::{Shares, Task};
use crate::signature::{Form, Request};
use crate::{CollectiveError, Element, ElementType, Operation, Reduction, Result};

/// Each rank's share of a list of counts.
const ONE_EACH: Shares<'static> = Shares::Even(1);

impl Communicator {
    /// An [`all_gather`](Self::all_gather) in which each rank's share already lies in its `whole`. `counts` holds every
    /// rank's length, and is the same on all.
    #[track_caller]
    pub fn all_gather_in_place<T: Element>(&self, whole: &mut [T], counts: &[usize]) -> Result<()> {
        self.check_counts("all_gather_in_place", counts, whole.len())?;
        let request = Request::new(Operation::AllGather, T::TYPE, whole.len());
        let request = Request { form: Form::InPlace, shape: digest(counts.iter().copied()), ..request };
        self.call(&request, |running, kernel, lists| {
            let shares = shares_of(counts, &mut lists.recv_starts);
            running.run(&Task::AllGather { shares, in_place: true }, Buffers::in_place(whole), kernel)
        })
    }

    /// Resizes `whole` on every rank to hold all ranks' `part`, in rank order. Returns each rank's length.
    #[track_caller]
    pub fn all_gather_uneven<T: Element>(&self, part: &[T], whole: &mut Vec<T>) -> Result<Vec<usize>> {
        self.all_gather_any(uneven::<T>(Operation::AllGather, 0), part, whole)
    }

    #[track_caller]
    pub(super) fn all_gather_any<T: Element>(
        &self,
        request: Request<'_>,
        part: &[T],
        whole: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        self.call(&request, |running, kernel, lists| {
            let task = Task::AllGather { shares: ONE_EACH, in_place: false };
            swap_counts(running, &task, &[part.len() as u64], &mut lists.recv_counts, self.world_size())?;
            let counts = self.make_room(&lists.recv_counts, whole)?;
            let shares = shares_of(&counts, &mut lists.recv_starts);
            running.choose_for(whole.len(), &request);
            running.run(&Task::AllGather { shares, in_place: false }, Buffers::new(part, whole), kernel)?;
            Ok(counts)
        })
    }

    /// Resizes `whole` on `root` to hold all ranks' `part`, in rank order, and returns each rank's length there. On the
    /// other ranks `whole` does not change, and the result is empty.
    #[track_caller]
    pub fn gather_uneven<T: Element>(&self, part: &[T], whole: &mut Vec<T>, root: usize) -> Result<Vec<usize>> {
        self.call(&uneven::<T>(Operation::Gather, root), |running, kernel, lists| {
            let task = Task::Gather { shares: ONE_EACH, root };
            swap_counts(running, &task, &[part.len() as u64], &mut lists.recv_counts, self.world_size())?;
            let (mut counts, mut shares) = (Vec::new(), Shares::Even(part.len()));
            if self.rank() == root {
                counts = self.make_room(&lists.recv_counts, whole)?;
                shares = shares_of(&counts, &mut lists.recv_starts);
            }
            running.run(&Task::Gather { shares, root }, Buffers::new(part, whole), kernel)?;
            Ok(counts)
        })
    }

    /// Resizes each rank's `part` to hold its share of `whole` on `root`, whose `counts` holds each rank's length. The
    /// other ranks' `whole` and `counts` are ignored.
    #[track_caller]
    pub fn scatter_uneven<T: Element>(
        &self,
        whole: &[T],
        counts: &[usize],
        part: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        let is_root = self.rank() == root;
        if is_root {
            self.check_counts("scatter_uneven", counts, whole.len())?;
        }
        self.call(&uneven::<T>(Operation::Scatter, root), |running, kernel, lists| {
            let sent = to_wire(if is_root { counts } else { &[] }, &mut lists.send_counts);
            swap_counts(running, &Task::Scatter { shares: ONE_EACH, root }, sent, &mut lists.recv_counts, 1)?;
            self.resize(part, lists.recv_counts[0].into())?;
            let shares = match is_root {
                true => shares_of(counts, &mut lists.send_starts),
                false => Shares::Even(part.len()),
            };
            running.run(&Task::Scatter { shares, root }, Buffers::new(whole, part), kernel)
        })
    }

    /// Fills each rank's `part` with its share of the reduction of all ranks' `whole`. `counts` holds every rank's
    /// length, and is the same on all.
    #[track_caller]
    pub fn reduce_scatter_uneven<T: Element>(
        &self,
        whole: &[T],
        counts: &[usize],
        part: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.check_counts("reduce_scatter_uneven", counts, whole.len())?;
        if part.len() != counts[self.rank()] {
            let reason = format!("part has {} elements, but this rank's count is {}", part.len(), counts[self.rank()]);
            return Err(self.refuse_argument("reduce_scatter_uneven", reason));
        }
        let request = Request::new(Operation::ReduceScatter, T::TYPE, whole.len()).by(op.reducer());
        let request = Request { form: Form::Uneven, shape: digest(counts.iter().copied()), ..request };
        self.call(&request, |running, kernel, lists| {
            let shares = shares_of(counts, &mut lists.send_starts);
            running.run(&Task::ReduceScatter { shares }, Buffers::new(whole, part), kernel)
        })
    }

    /// Sends each rank the next `counts[rank]` elements of `send`, and resizes `recv` to hold what each rank sent
    /// to this one, in rank order. Returns how many elements came from each.
    #[track_caller]
    pub fn all_to_all_uneven<T: Element>(&self, send: &[T], counts: &[usize], recv: &mut Vec<T>) -> Result<Vec<usize>> {
        self.check_counts("all_to_all_uneven", counts, send.len())?;
        self.call(&uneven::<T>(Operation::AllToAll, 0), |running, kernel, lists| {
            let (task, sent) =
                (Task::AllToAll { send: ONE_EACH, recv: ONE_EACH }, to_wire(counts, &mut lists.send_counts));
            swap_counts(running, &task, sent, &mut lists.recv_counts, self.world_size())?;
            let arrived = self.make_room(&lists.recv_counts, recv)?;
            let task = Task::AllToAll {
                send: shares_of(counts, &mut lists.send_starts),
                recv: shares_of(&arrived, &mut lists.recv_starts),
            };
            running.run(&task, Buffers::new(send, recv), kernel)?;
            Ok(arrived)
        })
    }

    fn check_counts(&self, operation: &'static str, counts: &[usize], len: usize) -> Result<()> {
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        let reason = if counts.len() != self.world_size() {
            format!("there are {} counts for {} ranks", counts.len(), self.world_size())
        } else if total != len as u128 {
            format!("the counts add up to {total}, but the buffer has {len} elements")
        } else {
            return Ok(());
        };
        Err(self.refuse_argument(operation, reason))
    }

    /// Resizes `buffer` for the peers' `counts`, which then all fit a `usize`.
    fn make_room<T: Element>(&self, counts: &[u64], buffer: &mut Vec<T>) -> Result<Vec<usize>> {
        self.resize(buffer, counts.iter().map(|&count| u128::from(count)).sum())?;
        Ok(counts.iter().map(|&count| count as usize).collect())
    }

    /// The length comes from peers, so one that cannot be had is an error, not an abort.
    pub(super) fn resize<T: Element>(&self, buffer: &mut Vec<T>, elements: u128) -> Result<()> {
        match usize::try_from(elements) {
            Ok(len) if buffer.try_reserve(len.saturating_sub(buffer.len())).is_ok() => {
                buffer.resize(len, T::default());
                Ok(())
            }
            _ => Err(CollectiveError::OutOfMemory { rank: self.job_rank(), elements }),
        }
    }
}

fn uneven<T: Element>(operation: Operation, root: usize) -> Request<'static> {
    Request { form: Form::Uneven, root, ..Request::new(operation, T::TYPE, 0) }
}

/// Runs `task` on counts, of which `len` arrive.
fn swap_counts(
    running: &mut Running<'_, '_>,
    task: &Task<'_>,
    send: &[u64],
    recv: &mut Vec<u64>,
    len: usize,
) -> Result<()> {
    recv.resize(len, 0);
    running.run(task, Buffers::new(send, recv), &Kernel::moving(ElementType::U64))
}

fn to_wire<'a>(counts: &[usize], room: &'a mut Vec<u64>) -> &'a [u64] {
    room.clear();
    room.extend(counts.iter().map(|&count| count as u64));
    room
}

fn shares_of<'a>(counts: &[usize], starts: &'a mut Vec<usize>) -> Shares<'a> {
    starts.clear();
    starts.push(0);
    starts.extend(counts.iter().scan(0, |end, count| {
        *end += count;
        Some(*end)
    }));
    Shares::Uneven(starts)
}
