//! Simulated processes that wait to join.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dist_core::error::{Result, StartError};
use dist_core::membership::{JoinRequest, View};
use dist_core::topology::Topology;
use dist_engine::LeaveGuard;
use parking_lot::{Condvar, Mutex};

use super::{Connection, Network};

/// How often a waiting process looks whether the job is still there.
const LOOK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct JoinQueue {
    tickets: AtomicUsize,
    waiting: Mutex<HashMap<[u8; 16], Waiting>>,
    admitted: Condvar,
    /// Starts a thread for a process that has applied, given its token.
    starter: OnceLock<Box<dyn Fn([u8; 16]) + Send + Sync>>,
}

struct Waiting {
    beside: usize,
    admitted: Option<Result<LeaveGuard>>,
}

impl Network {
    pub(crate) fn on_new_process(&self, start: impl Fn([u8; 16]) + Send + Sync + 'static) {
        self.join_queue.starter.get_or_init(|| Box::new(start));
    }

    pub(super) fn start_joiner(&self, beside: usize) {
        self.join_queue.starter.get().iter().for_each(|start| start(self.apply(beside)));
    }

    /// Applies to each rank that it can reach, and gives its token.
    pub(super) fn apply(&self, beside: usize) -> [u8; 16] {
        let token = (self.join_queue.tickets.fetch_add(1, SeqCst) as u128).to_le_bytes();
        self.join_queue.waiting.lock().insert(token, Waiting { beside, admitted: None });
        let join_request =
            JoinRequest { token, host: self.hosts[beside], shared: self.shared(beside), ..JoinRequest::default() };
        self.reachable(beside).for_each(|endpoint| endpoint.add_join_request(join_request.clone()));
        token
    }

    fn reachable(&self, beside: usize) -> impl Iterator<Item = Arc<dist_engine::Endpoint>> {
        let endpoints = self.endpoints().filter(move |(rank, _)| !self.are_apart(beside, self.beside(*rank)));
        endpoints.filter(|(rank, endpoint)| !endpoint.is_lost(*rank)).map(|(_, endpoint)| endpoint)
    }

    /// Waits until the job admits the process, or is gone.
    pub(crate) fn await_admission(&self, token: [u8; 16]) -> Result<LeaveGuard> {
        let started = Instant::now();
        let mut waiting = self.join_queue.waiting.lock();
        let beside = waiting[&token].beside;
        let mut is_gone = false;
        while waiting[&token].admitted.is_none() && !is_gone && started.elapsed() < self.config.timeout {
            self.join_queue.admitted.wait_for(&mut waiting, LOOK_EVERY);
            is_gone = !self.reachable(beside).any(|endpoint| endpoint.has_join_request(token));
        }
        let admitted = waiting.remove(&token).and_then(|waiter| waiter.admitted);
        drop(waiting);
        self.endpoints().for_each(|(_, endpoint)| endpoint.remove_join_request(token));
        let error = match is_gone {
            true => StartError::JobGone { addresses: "the simulator".to_owned() },
            false => StartError::JoinRefused { reason: "the job did not regroup in time".to_owned() },
        };
        let admitted = admitted.ok_or(error)??;
        admitted.0.await_exclusion_addresses();
        self.ranks[admitted.0.rank()].has_started.store(true, SeqCst);
        Ok(admitted)
    }

    /// Makes a generation's joiners, if no other member has, and connects `member` to them.
    pub(super) fn admit(self: &Arc<Self>, member: usize, view: &Arc<View>, topology: &Arc<Topology>) {
        let Some(endpoint) = self.endpoint(member).filter(|_| !view.joiners.is_empty()) else { return };
        let mut waiting = self.join_queue.waiting.lock();
        for (rank, joiner) in view.joiner_ranks().filter(|(rank, _)| self.ranks[*rank].endpoint.get().is_none()) {
            match waiting.get_mut(&joiner.token) {
                Some(waiter) => waiter.admitted = Some(self.add(rank, waiter.beside, view, topology)),
                None => self.end_process(rank),
            }
        }
        drop(waiting);
        self.join_queue.admitted.notify_all();
        for (rank, _) in view.joiner_ranks() {
            endpoint.monitor.attach(rank, self.pipe(member, rank, Connection::Control));
        }
        // A joiner may lie beyond a partition.
        self.let_time_pass();
    }
}
