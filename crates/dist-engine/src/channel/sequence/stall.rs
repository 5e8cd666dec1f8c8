//! What a collective call that is held up does for the calls of this rank's other threads.

use crate::backoff::Effort;
use crate::channel::Channel;
use crate::channel::wait::{Blocked, Wait};
use crate::link::Link;
use crate::turns::{Aside, BYPASS_GAP, PATIENCE, Place, Ticket};

pub(super) struct Stall<'a> {
    channel: &'a Channel,
    ticket: Ticket,
    blocked: Blocked,
    aside: Option<Aside<'a>>,
    has_woken_others: bool,
    /// The link on which it has slept or watched.
    link: Option<&'a Link>,
}

impl<'a> Stall<'a> {
    pub(super) fn new(channel: &'a Channel, number: u64, blocked: Blocked) -> Self {
        let ticket = Ticket::new(channel.id, number);
        Self { channel, ticket, blocked, aside: None, has_woken_others: false, link: None }
    }

    /// Comes before each attempt. Gives whether the call has queued, so that its wait begins anew.
    #[cold]
    pub(super) fn give_way(&mut self, wait: &Wait<'_>, place: &mut Place) -> bool {
        let (endpoint, turns) = (&self.channel.endpoint, &self.channel.endpoint.turns);
        if wait.has_own_timeout() {
            return false;
        }
        if wait.effort() < Effort::Arm && wait.duration() < PATIENCE {
            let has_queued = turns.wait(self.ticket, place);
            if !has_queued && wait.duration() >= PATIENCE / 4 && !self.has_woken_others {
                self.has_woken_others = true;
                turns.wake_those_aside();
            }
            return has_queued;
        }
        self.aside.get_or_insert_with(|| turns.step_aside(place));
        // A wait that goes on is left to the search for deadlocks, which knows only sleeps on the lane's signal.
        if turns.is_crowded() && wait.duration() < 25 * BYPASS_GAP {
            self.link = endpoint.existing_link(self.blocked.peer, self.channel.lane).filter(|_| !self.blocked.sending);
            if !self.link.is_some_and(|link| link.sleep_unless_watching(self.channel.id, BYPASS_GAP)) {
                turns.stay_aside();
            }
        }
        false
    }

    /// What the call waited for has come.
    #[cold]
    pub(super) fn end(self, place: &mut Place) {
        let (turns, ticket) = (&self.channel.endpoint.turns, self.ticket);
        let was_aside = self.aside.is_some();
        drop(self);
        if was_aside && turns.is_crowded() {
            turns.wait(ticket, place);
        }
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.link.inspect(|link| link.stop_watching(self.channel.id));
    }
}
