//! A member's side of joining: where new processes wait until the ranks regroup.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::line::Line;
use super::messages::{Job, Join, Knock, Setting, ToJoiner, ToMember, VERSION};
use super::operator::{CONTROL_LANE, Operator, Outcome};
use super::watch::{Ready, Watch};
use super::{Roster, StartError, Token, member};
use crate::agreement::{Applicant, View};
use crate::config::Config;
use crate::wire::Wire;

/// The most processes that wait at once. Others are hung up on, and try again.
pub(super) const MAX_WAITING: usize = 256;

/// What the lobby needs of the engine.
pub(crate) trait Host: Send {
    /// The members that are still there, unless this rank is out.
    fn members(&self) -> Option<Vec<usize>>;
    fn add_applicant(&self, applicant: Applicant);
    fn remove_applicant(&self, token: Token);
}

struct Guest {
    line: Line,
    /// Set once it has applied, and once it has been admitted.
    token: Option<Token>,
    rank: Option<usize>,
}

pub(super) struct Lobby {
    run_id: Option<String>,
    settings: Vec<Setting>,
    host: Box<dyn Host>,
    generation: (Arc<View>, Arc<Roster>),
    /// A guest's line is kept until its control link is up, to show if it dies before that.
    guests: Vec<Guest>,
    /// Applicants that hung up. Another member may yet have them admitted.
    gone: VecDeque<Token>,
}

impl Lobby {
    pub(super) fn new(config: &Config, host: Box<dyn Host>, view: Arc<View>, roster: Arc<Roster>) -> Self {
        let (run_id, settings) = (config.run_id.clone(), member::settings(config));
        Self { run_id, settings, host, generation: (view, roster), guests: Vec::new(), gone: VecDeque::new() }
    }

    pub(super) fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.guests.iter().for_each(|guest| guest.line.watch(watch));
    }

    pub(super) fn install(&mut self, view: Arc<View>, roster: Arc<Roster>) {
        self.guests.retain(|guest| guest.rank.is_none_or(|rank| view.contains(rank)));
        self.generation = (view, roster);
    }

    pub(super) fn advance(&mut self, operator: &mut Operator, ready: &Ready, deliver: &mut dyn FnMut(Outcome)) {
        if self.guests.is_empty() && self.gone.is_empty() && operator.knocks.is_empty() {
            return;
        }
        let Some(members) = self.host.members() else {
            operator.knocks.clear();
            return self.guests.clear();
        };
        for (line, knock) in std::mem::take(&mut operator.knocks) {
            self.greet(line, &knock, self.job(operator, members.clone()));
        }
        let view = Arc::clone(&self.generation.0);
        let rank_of = |token| view.arrivals().find(|(_, newcomer)| Some(newcomer.token) == token).map(|(rank, _)| rank);
        let mut dead = Vec::new();
        for mut guest in std::mem::take(&mut self.guests) {
            if ready.has(&guest.line) && self.hear(&mut guest).is_err() {
                guest.token.iter().for_each(|&token| self.host.remove_applicant(token));
                self.gone.extend(guest.token.filter(|_| guest.rank.is_none()));
                dead.extend(guest.rank);
                continue;
            }
            if let (None, Some(rank)) = (guest.rank, rank_of(guest.token)) {
                let job = self.job(operator, view.ranks.clone());
                guest.line.send(&ToJoiner::Admitted { job, view: Arc::clone(&view) });
                guest.rank = Some(rank);
            }
            if guest.rank.is_none_or(|rank| !operator.is_settled(rank, CONTROL_LANE)) {
                self.guests.push(guest);
            }
        }
        self.gone.retain(|&token| rank_of(Some(token)).inspect(|&rank| dead.push(rank)).is_none());
        self.gone.drain(..self.gone.len().saturating_sub(MAX_WAITING));
        for peer in dead.into_iter().filter(|&peer| !operator.is_settled(peer, CONTROL_LANE)) {
            deliver(Outcome {
                peer,
                lane: CONTROL_LANE,
                link: Err(io::Error::other("it hung up while it was joining")),
            });
        }
    }

    fn job(&self, operator: &Operator, members: Vec<usize>) -> Job {
        Job { members, entries: operator.directory.entries.clone(), roster: Arc::clone(&self.generation.1) }
    }

    fn greet(&mut self, mut line: Line, knock: &Knock, job: Job) {
        if let Some(reason) = self.objection(knock) {
            line.send(&ToMember::Failed { failure: StartError::JoinRefused { reason }.into() });
        } else if self.guests.len() < MAX_WAITING {
            line.send(&ToMember::Alive {});
            line.send(&ToJoiner::Running { job });
            self.guests.push(Guest { line, token: None, rank: None });
        }
    }

    fn objection(&self, knock: &Knock) -> Option<String> {
        if knock.version != VERSION {
            return Some(format!("it speaks protocol version {}, but the job speaks {VERSION}", knock.version));
        }
        let Some(join) = Join::decode(&knock.join).filter(|_| knock.is_joiner()) else {
            return Some("this is a running rank's address, which is for DIST_JOIN and not for MASTER_ADDR".to_owned());
        };
        if let Some(run_id) = knock.run_id.as_ref().filter(|_| knock.run_id != self.run_id) {
            return Some(format!("its DIST_RUN_ID is {run_id:?}, which is not the job's"));
        }
        let (theirs, ours) = join.settings.iter().zip(&self.settings).find(|(theirs, ours)| theirs != ours)?;
        Some(format!("its {} is {}, but the job's is {}", ours.name, theirs.value, ours.value))
    }

    /// A guest says one thing, which is its application.
    fn hear(&self, guest: &mut Guest) -> io::Result<()> {
        while let Some(applicant) = guest.line.receive::<Applicant>()? {
            if guest.token.is_some() || super::messages::Entry::decode(&applicant.contact).is_none() {
                return Err(io::ErrorKind::InvalidData.into());
            }
            guest.token = Some(applicant.token);
            self.host.add_applicant(applicant);
        }
        Ok(())
    }
}
