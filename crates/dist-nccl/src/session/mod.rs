//! One NCCL communicator from start to end, with the two threads that keep it from hanging.
//!
//! A call puts its work on the stream and returns. Behind it, the *checker* compares the call with the other ranks'
//! over the host, and the *watchdog* looks for NCCL's own errors, lost ranks and work that never ends. Whoever finds a
//! failure fails the host group, so every rank hears the first cause. Each rank's watchdog then aborts its
//! communicator.

#![allow(unsafe_code)]

mod checker;
mod join;
mod start;
mod watchdog;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use dist_collectives::CollectiveError;
use dist_core::log::warn;
use dist_core::process::clock;
use dist_engine::Group;
use dist_transport::TransportError;
use parking_lot::{Mutex, MutexGuard};

use crate::call::{Call, describe};
use crate::handle::{END_WAIT, Handle, Progress};
use crate::library::Library;
use crate::{NcclError, Result};
use checker::Check;
pub(crate) use start::{agree, exchange, prepare};

/// The most calls that may be unchecked. The next one waits.
const MAX_UNCHECKED: usize = 4096;
/// The most that may be unfinished: too few to fill the driver's queue, which would block a thread inside NCCL.
const MAX_IN_FLIGHT: usize = 128;
/// How much later than the host's timeout our own comes, because the host's knows better whom to blame.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Session {
    shared: Arc<Shared>,
    /// The lowest major compute capability among the ranks' GPUs, and who has it, by rank in the job.
    pub oldest_gpu: (u8, usize),
    checker: Option<JoinHandle<()>>,
    watchdog: Option<JoinHandle<()>>,
    /// Held for the length of a call, and never waited for.
    turn: Mutex<()>,
}

struct Shared {
    group: Group,
    /// The groups that it was split from. They fail with it, since an abort spoils buffers that their calls use too.
    ancestors: Vec<Group>,
    library: &'static Library,
    context: Arc<CudaContext>,
    /// `None` once aborted or closed.
    handle: Mutex<Option<Handle>>,
    /// Set before the communicator is aborted, so work that ended by the abort is never taken for done.
    failure: OnceLock<NcclError>,
    state: Mutex<State>,
    /// Held by the one thread that asks the driver which work has ended.
    reaping: Mutex<()>,
    /// Held by the one that aborts, so that another does not take a slow abort for a thread that is stuck.
    aborting: Mutex<()>,
}

#[derive(Default)]
struct State {
    unchecked: VecDeque<Check>,
    /// How many checks have been asked for, and how many have passed.
    asked: u64,
    passed: u64,
    /// The checker must be woken. While calls keep coming it sleeps only briefly, which saves each of them a system
    /// call.
    checker_asleep: bool,
    in_flight: VecDeque<InFlight>,
    spare_events: Vec<Arc<CudaEvent>>,
    /// A caller has been given the failure.
    reported: bool,
    closing: bool,
}

impl State {
    /// How many of the oldest calls in flight are on one stream, up to `most`, and the end of the last of them.
    fn oldest_run(&self, most: usize) -> Option<(usize, Arc<CudaEvent>)> {
        let stream = &self.in_flight.front()?.stream;
        let run = self.in_flight.iter().take(most).take_while(|work| work.stream == *stream);
        run.enumerate().last().map(|(index, work)| (index + 1, work.end.clone()))
    }
}

/// Work on a stream that is not known to have ended.
struct InFlight {
    end: Arc<CudaEvent>,
    /// Holding it also keeps cudarc ordering the buffers' later uses: see `lease`.
    stream: Arc<CudaStream>,
    call: Call,
    /// `State::asked` after its own checks.
    checks: u64,
    /// Since when it has been the oldest, with its checks passed.
    due_since: Option<Instant>,
}

impl Session {
    /// Puts `calls` on `stream` as one group.
    ///
    /// # Safety
    ///
    /// Their addresses must hold their counts, on this GPU, until the stream has passed them.
    pub(crate) unsafe fn launch(&self, calls: &[Call], stream: &Arc<CudaStream>) -> Result<()> {
        let _turn = self.turn.try_lock().ok_or(CollectiveError::ConcurrentUse)?;
        let shared = &*self.shared;
        // The checks go first: NCCL connects on first use, and would wait there for a rank that disagrees.
        self.ask(|unchecked| Check::list(calls, unchecked))?;
        let Some(call) = calls.iter().find(|call| call.moves_data()) else { return Ok(()) };
        let launch = || {
            shared.context.bind_to_thread()?;
            // SAFETY: the caller vouches for the addresses.
            shared.drive(|| describe(call.signature(0)), |handle| unsafe { handle.enqueue(calls, stream) })?;
            let spare = shared.state.lock().spare_events.pop();
            let end = spare.map_or_else(|| shared.context.new_event(None).map(Arc::new), Ok)?;
            end.record(stream)?;
            let mut state = shared.state.lock();
            let checks = state.asked;
            state.in_flight.push_back(InFlight { end, stream: stream.clone(), call: *call, checks, due_since: None });
            Ok(())
        };
        // NCCL may be about to launch from a thread of its own, and must not once the caller has the buffers back.
        launch().map_err(|error| self.report(shared.fail(error))).inspect_err(|_| shared.abort())
    }

    /// Counts a collective call that was refused for its arguments, so that ranks which made it do not wait for it.
    pub(crate) fn refuse(&self) {
        let _ = self.ask(|unchecked| unchecked.push_back(Check::Refused));
    }

    /// Waits until all calls so far have been checked and have ended.
    pub(crate) fn settle(&self) -> Result<()> {
        self.wake_checker();
        self.wait(|state| state.passed == state.asked && state.in_flight.is_empty())?;
        // Work can end with an error, which the watchdog may be about to find. So this look must not be left out.
        let mut pause = Pause::default();
        let mut look = || {
            while !self.shared.poll_nccl()? {
                self.shared.check()?;
                pause.take();
            }
            self.shared.check()
        };
        look().map_err(|error| self.report(error))
    }

    fn ask(&self, add: impl FnOnce(&mut VecDeque<Check>)) -> Result<()> {
        self.wait(|state| state.unchecked.len() < MAX_UNCHECKED && state.in_flight.len() < MAX_IN_FLIGHT)?;
        let mut state = self.shared.state.lock();
        let before = state.unchecked.len();
        add(&mut state.unchecked);
        state.asked += (state.unchecked.len() - before) as u64;
        if std::mem::take(&mut state.checker_asleep) {
            self.wake_checker();
        }
        Ok(())
    }

    /// It needs no deadline of its own, since the checker's and the watchdog's end it.
    fn wait(&self, ready: impl Fn(&State) -> bool) -> Result<()> {
        let is_ready = || {
            let is_ready = ready(&self.shared.state.lock());
            self.shared.check().map(|()| is_ready).map_err(|error| self.report(error))
        };
        let mut pause = Pause::default();
        while !is_ready()? {
            self.shared.reap().map_err(|error| self.report(self.shared.fail(error)))?;
            if !ready(&self.shared.state.lock()) {
                pause.take();
            }
        }
        Ok(())
    }

    fn wake_checker(&self) {
        self.checker.iter().for_each(|checker| checker.thread().unpark());
    }

    #[cold]
    fn report(&self, error: NcclError) -> NcclError {
        self.shared.state.lock().reported = true;
        error
    }
}

impl Drop for Session {
    /// Waits for the calls that are under way, since their other ranks need this one.
    fn drop(&mut self) {
        let shared = &*self.shared;
        let (unfinished, reported) = {
            let state = shared.state.lock();
            (state.passed < state.asked || !state.in_flight.is_empty(), state.reported)
        };
        if thread::panicking() && unfinished {
            shared.fail(TransportError::RankLost { rank: shared.job_rank(), reason: "it panicked".into() }.into());
        }
        let closed = self.settle().map(|()| shared.close());
        if let (Err(error), true, false) = (closed, unfinished, reported) {
            warn(&format!("the last GPU calls of rank {} did not succeed: {error}", shared.job_rank()));
        }
        shared.state.lock().closing = true;
        shared.abort();
        for thread in [self.checker.take(), self.watchdog.take()].into_iter().flatten() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn job_rank(&self) -> usize {
        self.group.job_rank(self.group.rank())
    }

    #[inline]
    fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None => self.group.check().map_err(|error| self.fail(error.into())),
        }
    }

    /// Tells all ranks, and gives the first cause.
    #[cold]
    fn fail(&self, error: NcclError) -> NcclError {
        let first = self.failure.get_or_init(|| {
            let (cause, own) = match (self.group.check(), error) {
                (Err(earlier), _) => (earlier, None),
                (Ok(()), NcclError::Collective(CollectiveError::Transport(error))) => (self.group.fail(error), None),
                (Ok(()), error) => {
                    let lost = TransportError::RankLost { rank: self.job_rank(), reason: error.to_string() };
                    (self.group.fail(lost), Some(error))
                }
            };
            self.ancestors.iter().for_each(|ancestor| drop(ancestor.fail(cause.clone())));
            own.unwrap_or(cause.into())
        });
        first.clone()
    }

    /// Two threads must not drive two communicators of one GPU at once.
    fn lock_gpu(&self) -> MutexGuard<'static, ()> {
        static GPUS: [Mutex<()>; 64] = [const { Mutex::new(()) }; _];
        GPUS[self.context.ordinal() % GPUS.len()].lock()
    }

    /// Makes a request of NCCL, and waits until it has been carried out.
    fn drive(&self, name: impl Fn() -> String, request: impl FnOnce(&mut Handle) -> Progress) -> Result<()> {
        let _gpu = self.lock_gpu();
        let mut handle = self.handle.lock();
        let Some(handle) = &mut *handle else { return self.check() };
        let (mut progress, mut pause) = (request(handle), Pause::default());
        while !progress.map_err(|code| self.nccl_error(name(), code))? {
            self.check()?;
            if pause.take() > self.group.config().timeout.saturating_add(GRACE) {
                return Err(self.stalled(name(), pause.take(), None));
            }
            progress = handle.state();
        }
        Ok(())
    }

    /// Looks for an error that NCCL has met in the background, and tells whether it could: not while another thread
    /// is in NCCL.
    fn poll_nccl(&self) -> Result<bool> {
        let state = self.handle.try_lock().map(|mut handle| handle.as_mut().map(Handle::state));
        let Some(Some(Err(code))) = state else { return Ok(state.is_some()) };
        let running = self.state.lock().in_flight.front().map(|work| describe(work.call.signature(0)));
        Err(self.fail(self.nccl_error(running.unwrap_or_else(|| "the background".into()), code)))
    }

    /// NCCL may notice a dead peer before the host does, and cannot name it. So the host is given a moment.
    #[cold]
    fn nccl_error(&self, call: String, code: i32) -> NcclError {
        let error = NcclError::Nccl { rank: self.job_rank(), call, code, reason: self.library.explain(code) };
        let max_wait = Duration::from_millis(if code == crate::sys::ncclRemoteError { 2000 } else { 200 });
        let mut pause = Pause::default();
        while self.group.check().is_ok() && pause.take() < max_wait {}
        error
    }

    /// The error for work that all ranks asked for and NCCL did not end. With no peer to blame, this rank is named.
    fn stalled(&self, call: String, waited: Duration, peer: Option<usize>) -> NcclError {
        let late = vec![self.group.job_rank(peer.unwrap_or(self.group.rank()))];
        TransportError::Timeout { call: format!("{call} on the GPU"), waited, late }.into()
    }

    /// Forgets the work that has ended. A stream ends its work in order, so a few questions settle all of it.
    fn reap(&self) -> Result<()> {
        let Some(_reaping) = self.reaping.try_lock() else { return Ok(()) };
        self.context.bind_to_thread()?;
        let mut most = usize::MAX;
        loop {
            // The driver may block, so it is asked without the lock on `state`, which the checker needs in order to
            // abort.
            let Some((count, end)) = self.state.lock().oldest_run(most) else { return Ok(()) };
            if !end.try_is_complete()? {
                most = count / 2;
                continue;
            }
            let ended: Vec<_> = self.state.lock().in_flight.drain(..count).collect();
            self.state.lock().spare_events.extend(ended.iter().map(|work| work.end.clone()));
        }
    }

    /// Closes NCCL cleanly, unless that fails or waits for ranks that go on. All work has ended, so an abort does too.
    fn close(&self) {
        let Some(mut handle) = self.handle.lock().take() else { return };
        let (gpu, mut pause) = (self.lock_gpu(), Pause::default());
        let mut progress = if self.context.bind_to_thread().is_ok() { handle.finalize() } else { return };
        while progress == Ok(false) && pause.take() < END_WAIT {
            progress = handle.state();
        }
        drop(gpu);
        if progress == Ok(true) {
            handle.destroy();
        }
    }

    fn abort(&self) {
        let _aborting = self.aborting.lock();
        let Some(handle) = self.handle.try_lock_for(3 * GRACE).map(|mut handle| handle.take()) else {
            // A thread is stuck inside NCCL, only an abort could free it, and NCCL allows none while it is there.
            let cause = self.failure.get().map(ToString::to_string).unwrap_or_default();
            warn(&format!("rank {} is stuck inside NCCL, and ends itself. The cause: {cause}", self.job_rank()));
            std::process::abort();
        };
        drop(handle);
    }
}

/// Waits between two looks at something that cannot wake us: first by yielding, then by sleeping.
#[derive(Default)]
struct Pause(Option<Instant>);

impl Pause {
    /// Gives the time since the first.
    fn take(&mut self) -> Duration {
        let waited = clock::now() - *self.0.get_or_insert_with(clock::now);
        match waited.as_millis() {
            0..2 => thread::yield_now(),
            _ => thread::sleep((waited / 64).min(Duration::from_millis(1))),
        }
        waited
    }
}
