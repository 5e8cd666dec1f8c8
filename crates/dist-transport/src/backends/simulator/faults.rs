//! What goes wrong in a simulated job. No rank is told: each has to find out as a real one would.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::{Duration, Instant};

use dist_core::config::BEATS;
use dist_core::process::{is_service_thread, spawn_service};
use dist_engine::carrier::pipe::Readiness;
use dist_engine::{Failure, longest_silence, mix};

use super::Network;
use super::connection::{Connection, Key};

#[derive(Clone, Debug, Default)]
pub(crate) struct FaultPlan {
    pub seed: u64,
    pub max_delay: Duration,
    /// What a rank writes on the control lane, and as it leaves, counts as pieces too.
    pub counts_control_messages: bool,
    pub faults: Vec<Fault>,
}

/// Strikes when the first of `ranks` is about to send piece number `piece`, from 0.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: Kind,
    pub ranks: Vec<usize>,
    pub piece: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Crash,
    Exit,
    Freeze,
    Suspend(Duration),
    Partition,
    Reset(Connection),
    Stall(Connection, Duration),
    Join,
}

/// The faults that have struck, some with their ends.
#[derive(Default)]
pub(super) struct Faults {
    /// One side of each partition.
    partitions: Vec<Vec<usize>>,
    reset: Vec<Key>,
    stalled: Vec<(Key, Instant)>,
    suspended: Vec<(usize, Instant)>,
    /// Of the pipes that wait for a stall or a suspension to end.
    wakers: Vec<Waker>,
}

impl Faults {
    fn are_apart(&self, [a, b]: [usize; 2]) -> bool {
        self.partitions.iter().any(|side| side.contains(&a) != side.contains(&b))
    }

    pub(super) fn is_suspended(&self, rank: usize) -> bool {
        self.suspended.iter().any(|&(suspended, _)| suspended == rank)
    }

    pub(super) fn next_end(&self) -> Option<Instant> {
        self.stalled.iter().map(|&(_, end)| end).chain(self.suspended.iter().map(|&(_, end)| end)).min()
    }
}

impl Network {
    /// Whether a partition lies between two of the job's first ranks.
    pub(super) fn are_apart(&self, a: usize, b: usize) -> bool {
        self.faults.lock().are_apart([a, b])
    }

    fn is_stalled(&self, faults: &Faults, key: Key) -> bool {
        faults.are_apart(key.ranks.map(|rank| self.beside(rank)))
            || faults.stalled.iter().any(|&(other, _)| other == key)
    }

    pub(super) fn reset_if_stalled(&self, key: Key) {
        let mut faults = self.faults.lock();
        if self.is_stalled(&faults, key) {
            faults.reset.push(key);
        }
    }

    /// Whether `rank` can use its end of a connection. If it has to wait, `waker` is woken when that may have changed.
    pub(super) fn check_connection(
        &self,
        key: Key,
        rank: usize,
        ready: Readiness,
        waker: Option<&Waker>,
    ) -> io::Result<()> {
        if self.plan.faults.is_empty() {
            return Ok(());
        }
        let mut faults = self.faults.lock();
        let is_stalled = self.is_stalled(&faults, key);
        if faults.is_suspended(rank) || is_stalled && ready == Readiness::Readable {
            let new = waker.filter(|waker| !faults.wakers.iter().any(|known| known.will_wake(waker)));
            faults.wakers.extend(new.cloned());
            Err(ErrorKind::WouldBlock.into())
        } else if !is_stalled && faults.reset.contains(&key) {
            Err(ErrorKind::ConnectionReset.into())
        } else {
            Ok(())
        }
    }

    /// Ends the stalls and suspensions whose time is up.
    pub(super) fn end_faults(&self, now: Instant) {
        let mut faults = self.faults.lock();
        if faults.next_end().is_some_and(|end| end <= now) {
            faults.stalled.retain(|&(_, end)| end > now);
            faults.suspended.retain(|&(_, end)| end > now);
            let wakers = std::mem::take(&mut faults.wakers);
            drop(faults);
            wakers.into_iter().for_each(Waker::wake);
            (0..self.count()).for_each(|rank| self.scheduler.wake(rank));
            self.let_time_pass();
        }
    }

    /// Plays the plan for a rank's next write.
    pub(super) fn before_write(self: &Arc<Self>, rank: usize, connection: Connection) {
        let FaultPlan { seed, max_delay, counts_control_messages, ref faults } = self.plan;
        if faults.is_empty() && max_delay.is_zero() || !self.ranks[rank].has_started.load(SeqCst) {
            return;
        }
        let Some(endpoint) = self.endpoint(rank) else { return };
        if !counts_control_messages && (connection == Connection::Control || endpoint.has_left()) {
            return;
        }
        let piece = self.ranks[rank].pieces.fetch_add(1, Relaxed);
        let random = mix(mix(seed, rank as u64), piece);
        let share = (random >> 32) as f64 / f64::from(u32::MAX);
        if random.is_multiple_of(4) && !max_delay.is_zero() && connection != Connection::Control && !is_service_thread()
        {
            std::thread::sleep(max_delay.mul_f64(share));
        }
        for fault in faults.iter().filter(|fault| fault.ranks[0] == rank && fault.piece == piece) {
            self.inject(fault, share);
            self.let_time_pass();
        }
    }

    /// `share` is a random number from 0 to 1.
    fn inject(self: &Arc<Self>, fault: &Fault, share: f64) {
        let (rank, now, timeout) = (fault.ranks[0], self.scheduler.now(), self.config.heartbeat_timeout);
        let end = |time: Duration| now + time.min(Duration::from_secs(1 << 30));
        let suspend = |time| self.faults.lock().suspended.extend(fault.ranks.iter().map(|&rank| (rank, end(time))));
        match fault.kind {
            Kind::Crash => self.kill(rank, "it crashed (simulated)"),
            Kind::Exit => {
                let (network, endpoint) =
                    (Arc::clone(self), self.ranks[rank].endpoint.get().and_then(|it| it.upgrade()));
                let exit = move || {
                    endpoint.iter().for_each(|endpoint| endpoint.leave(false));
                    network.kill(rank, "it has exited (simulated)");
                };
                spawn_service("dist-exit", exit).expect("cannot start a thread");
            }
            Kind::Freeze => suspend(longest_silence(timeout) + (timeout / BEATS).mul_f64(0.1 + share)),
            Kind::Suspend(time) => suspend(time),
            Kind::Partition => self.faults.lock().partitions.push(fault.ranks.clone()),
            Kind::Reset(connection) => {
                let key = Key::new(rank, fault.ranks[1], connection);
                self.faults.lock().reset.push(key);
                self.wake_readers(key);
            }
            Kind::Stall(connection, time) => {
                self.faults.lock().stalled.push((Key::new(rank, fault.ranks[1], connection), end(time)));
            }
            Kind::Join => self.start_joiner(self.beside(rank)),
        }
    }

    /// A thread cannot be killed, so the rank's own calls fail, which ends its closure.
    fn kill(&self, rank: usize, reason: &str) {
        let endpoint = self.ranks[rank].endpoint.get().and_then(|endpoint| endpoint.upgrade());
        self.end_process(rank);
        endpoint.iter().for_each(|endpoint| endpoint.record_failure(Failure::lost(rank, reason)));
    }
}
