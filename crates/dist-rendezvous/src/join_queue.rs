//! A member's side of joining: where new processes wait until the ranks regroup.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use dist_core::config::Config;
use dist_core::error::StartError;
use dist_core::membership::{JoinRequest, View};
use dist_core::topology::Topology;
use dist_core::wire;

use crate::connector::{CONTROL_LANE, Connector, MAX_WAITING, Outcome};
use crate::message_socket::MessageSocket;
use crate::messages::{Hello, RankAddress, RankInfo, RunningJob, Setting, ToJoiner, ToMember, version};
use crate::poll::{PollSet, Ready};
use crate::{Token, messages};

/// What the join queue needs of the engine.
pub trait JoinHandler: Send {
    /// The members that are still there, unless this rank is out.
    fn members(&self) -> Option<Vec<usize>>;
    fn add_join_request(&self, join_request: JoinRequest);
    fn remove_join_request(&self, token: Token);
}

struct Waiting {
    connection: MessageSocket,
    /// Set once it has applied, and once it has been admitted.
    token: Option<Token>,
    rank: Option<usize>,
}

pub(crate) struct JoinQueue {
    run_id: Option<String>,
    settings: Vec<Setting>,
    handler: Box<dyn JoinHandler>,
    generation: (Arc<View>, Arc<Topology>),
    /// A joiner's connection is kept until its control link is up, to show if it dies before that.
    waiting_list: Vec<Waiting>,
    /// Join requests that hung up. Another member may yet have them admitted.
    gone: VecDeque<Token>,
}

impl JoinQueue {
    pub(crate) fn new(
        config: &Config,
        handler: Box<dyn JoinHandler>,
        view: Arc<View>,
        topology: Arc<Topology>,
    ) -> Self {
        let (run_id, settings) = (config.run_id.clone(), messages::settings(config));
        Self {
            run_id,
            settings,
            handler,
            generation: (view, topology),
            waiting_list: Vec::new(),
            gone: VecDeque::new(),
        }
    }

    pub(crate) fn register<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.waiting_list.iter().for_each(|waiting| waiting.connection.register(poll_set));
    }

    pub(crate) fn install(&mut self, view: Arc<View>, topology: Arc<Topology>) {
        self.waiting_list.retain(|waiting| waiting.rank.is_none_or(|rank| view.contains(rank)));
        self.generation = (view, topology);
    }

    pub(crate) fn advance(&mut self, connector: &mut Connector, ready: &Ready, deliver: &mut dyn FnMut(Outcome)) {
        if self.waiting_list.is_empty() && self.gone.is_empty() && connector.hellos.is_empty() {
            return;
        }
        let Some(members) = self.handler.members() else {
            connector.hellos.clear();
            return self.waiting_list.clear();
        };
        for (connection, hello) in std::mem::take(&mut connector.hellos) {
            self.answer_hello(connection, &hello, self.job(connector, members.clone()));
        }
        let view = Arc::clone(&self.generation.0);
        let rank_of = |token| view.joiner_ranks().find(|(_, joiner)| Some(joiner.token) == token).map(|(rank, _)| rank);
        let mut dead = Vec::new();
        for mut waiting in std::mem::take(&mut self.waiting_list) {
            if ready.has(&waiting.connection) && self.hear(&mut waiting).is_err() {
                waiting.token.iter().for_each(|&token| self.handler.remove_join_request(token));
                self.gone.extend(waiting.token.filter(|_| waiting.rank.is_none()));
                dead.extend(waiting.rank);
                continue;
            }
            if let (None, Some(rank)) = (waiting.rank, rank_of(waiting.token)) {
                let job = self.job(connector, view.ranks.clone());
                waiting.connection.send(&ToJoiner::Admitted { job, view: Arc::clone(&view) });
                waiting.rank = Some(rank);
            }
            if waiting.rank.is_none_or(|rank| !connector.is_settled(rank, CONTROL_LANE)) {
                self.waiting_list.push(waiting);
            }
        }
        self.gone.retain(|&token| rank_of(Some(token)).inspect(|&rank| dead.push(rank)).is_none());
        self.gone.drain(..self.gone.len().saturating_sub(MAX_WAITING));
        for peer in dead.into_iter().filter(|&peer| !connector.is_settled(peer, CONTROL_LANE)) {
            deliver(Outcome {
                peer,
                lane: CONTROL_LANE,
                link: Err(io::Error::other("it hung up while it was joining")),
            });
        }
    }

    fn job(&self, connector: &Connector, members: Vec<usize>) -> RunningJob {
        RunningJob { members, entries: connector.directory.entries.clone(), topology: Arc::clone(&self.generation.1) }
    }

    fn answer_hello(&mut self, mut connection: MessageSocket, hello: &Hello, job: RunningJob) {
        if let Some(reason) = self.refusal(hello) {
            connection.send(&ToMember::Failed { failure: StartError::JoinRefused { reason }.into() });
        } else if self.waiting_list.len() < MAX_WAITING {
            connection.send(&ToMember::Alive);
            connection.send(&ToJoiner::Running { job });
            self.waiting_list.push(Waiting { connection, token: None, rank: None });
        }
    }

    fn refusal(&self, hello: &Hello) -> Option<String> {
        if hello.version != version() {
            return Some(format!("it speaks protocol version {}, but the job speaks {}", hello.version, version()));
        }
        let Some(join) = wire::decode::<RankInfo>(&hello.join).filter(|_| hello.is_joiner()) else {
            return Some("this is a running rank's address, which is for DIST_JOIN and not for MASTER_ADDR".to_owned());
        };
        if let Some(run_id) = hello.run_id.as_ref().filter(|_| hello.run_id != self.run_id) {
            return Some(format!("its DIST_RUN_ID is {run_id:?}, which is not the job's"));
        }
        let (theirs, ours) = join.settings.iter().zip(&self.settings).find(|(theirs, ours)| theirs != ours)?;
        Some(format!("its {} is {}, but the job's is {}", ours.name, theirs.value, ours.value))
    }

    /// A joiner says one thing, which is its request.
    fn hear(&self, waiting: &mut Waiting) -> io::Result<()> {
        while let Some(join_request) = waiting.connection.receive::<JoinRequest>()? {
            if waiting.token.is_some() || wire::decode::<RankAddress>(&join_request.contact).is_none() {
                return Err(io::ErrorKind::InvalidData.into());
            }
            waiting.token = Some(join_request.token);
            self.handler.add_join_request(join_request);
        }
        Ok(())
    }
}
