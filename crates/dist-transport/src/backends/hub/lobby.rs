//! Simulated processes that wait to join.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{Connection, Hub};
use crate::agreement::{Applicant, View};
use crate::engine::Group;
use crate::error::Result;
use crate::net::{Roster, StartError};

/// How often a waiting process looks whether the job is still there.
const LOOK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Lobby {
    tickets: AtomicUsize,
    waiting: Mutex<HashMap<[u8; 16], Guest>>,
    admitted: Condvar,
    /// Starts a thread for a process that has applied, given its token.
    starter: OnceLock<Box<dyn Fn([u8; 16]) + Send + Sync>>,
}

struct Guest {
    beside: usize,
    group: Option<Result<Group>>,
}

impl Hub {
    pub(crate) fn on_new_process(&self, start: impl Fn([u8; 16]) + Send + Sync + 'static) {
        self.lobby.starter.get_or_init(|| Box::new(start));
    }

    pub(super) fn send_for_process(&self, beside: usize) {
        self.lobby.starter.get().iter().for_each(|start| start(self.apply(beside)));
    }

    /// Applies to each rank that it can reach, and gives its token.
    pub(super) fn apply(&self, beside: usize) -> [u8; 16] {
        let token = (self.lobby.tickets.fetch_add(1, SeqCst) as u128).to_le_bytes();
        self.lobby.waiting.lock().insert(token, Guest { beside, group: None });
        let applicant =
            Applicant { token, host: self.hosts[beside], shared: self.shared(beside), ..Applicant::default() };
        self.reachable(beside).for_each(|endpoint| endpoint.add_applicant(applicant.clone()));
        token
    }

    fn reachable(&self, beside: usize) -> impl Iterator<Item = Arc<crate::engine::Endpoint>> {
        let endpoints = self.endpoints().filter(move |(rank, _)| !self.are_apart(beside, self.beside(*rank)));
        endpoints.filter(|(rank, endpoint)| !endpoint.is_lost(*rank)).map(|(_, endpoint)| endpoint)
    }

    /// Waits until the job admits the process, or is gone.
    pub(crate) fn await_admission(&self, token: [u8; 16]) -> Result<Group> {
        let started = Instant::now();
        let mut waiting = self.lobby.waiting.lock();
        let beside = waiting[&token].beside;
        let mut is_gone = false;
        while waiting[&token].group.is_none() && !is_gone && started.elapsed() < self.config.timeout {
            self.lobby.admitted.wait_for(&mut waiting, LOOK_EVERY);
            is_gone = !self.reachable(beside).any(|endpoint| endpoint.has_applicant(token));
        }
        let group = waiting.remove(&token).and_then(|guest| guest.group);
        drop(waiting);
        self.endpoints().for_each(|(_, endpoint)| endpoint.remove_applicant(token));
        let error = match is_gone {
            true => StartError::JobGone { addresses: "the simulator".to_owned() },
            false => StartError::JoinRefused { reason: "the job did not regroup in time".to_owned() },
        };
        let group = group.ok_or(error)??;
        group.endpoint().await_shun_addresses();
        self.ranks[group.endpoint().rank()].has_started.store(true, SeqCst);
        group.settle_in()
    }

    /// Makes a generation's newcomers, if no other member has, and connects `member` to them.
    pub(super) fn admit(self: &Arc<Self>, member: usize, view: &Arc<View>, roster: &Arc<Roster>) {
        let Some(endpoint) = self.endpoint(member).filter(|_| !view.newcomers.is_empty()) else { return };
        let mut waiting = self.lobby.waiting.lock();
        for (rank, newcomer) in view.arrivals().filter(|(rank, _)| self.ranks[*rank].endpoint.get().is_none()) {
            match waiting.get_mut(&newcomer.token) {
                Some(guest) => guest.group = Some(self.add(rank, guest.beside, view, roster)),
                None => self.end_process(rank),
            }
        }
        drop(waiting);
        self.lobby.admitted.notify_all();
        for (rank, _) in view.arrivals() {
            endpoint.monitor.attach(rank, self.pipe(member, rank, Connection::Control));
        }
        // A newcomer may lie beyond a partition.
        self.let_time_pass();
    }
}
