//! Which thread does what. A hand-off between threads costs more than a whole call, so the fast path has none.
//!
//! One thread at a time is the *driver*, which polls the links: a caller that waits for its reply, or else a worker,
//! the *leader*. A leader that receives a request stops driving and runs the handler itself. It wakes nobody to take
//! over. Instead one worker, the *standby*, looks in on a timer while there is traffic, and steps in when the links or
//! the queue have been left alone for a moment. Without traffic it sleeps.
//!
//! A handler needs one of the pool's *permits* to run, and yields it while it waits for a call of its own.

use std::time::{Duration, Instant};

use crate::RpcOptions;

/// How long the links or a queued call may be left alone before the standby steps in.
const GRACE: Duration = Duration::from_micros(100);
/// The standby's timer starts at `GRACE`, and doubles up to this while it finds all well.
const LONGEST_TICK: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Driver {
    Leader,
    Caller,
}

/// The thread to wake.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WakeTarget {
    Leader,
    Standby,
    Idle,
    New,
}

/// What the standby does next.
#[derive(Debug, PartialEq)]
pub(crate) enum StandbyAction {
    TakeOver,
    SleepFor(Duration),
    Sleep,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Standby {
    Vacant,
    Ticking { tick: Duration, turn: u64 },
    Asleep,
}

pub(crate) struct Pool {
    size: usize,
    max_waiting: usize,
    threads: usize,
    running: usize,
    /// Handlers that have yielded their permits, and those of them that want one back.
    waiting: usize,
    resuming: usize,
    idle: usize,
    /// Idle workers that were woken and have not noticed yet.
    woken: usize,
    /// Workers that will soon look for a role: new, woken or displaced.
    arriving: usize,
    standby: Standby,
    driver: Option<Driver>,
    /// Counts drivers.
    turn: u64,
    left_at: Instant,
    urgent: bool,
    /// The next worker to look must act, and not stand by.
    is_requested: bool,
}

impl Pool {
    pub(crate) fn new(options: &RpcOptions, now: Instant) -> Self {
        Self {
            size: options.pool_size,
            max_waiting: options.max_waiting_handlers,
            threads: 0,
            running: 0,
            waiting: 0,
            resuming: 0,
            idle: 0,
            woken: 0,
            arriving: 0,
            standby: Standby::Vacant,
            driver: None,
            turn: 0,
            left_at: now,
            urgent: true,
            is_requested: false,
        }
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    pub(crate) fn handlers(&self) -> usize {
        self.running + self.waiting
    }

    pub(crate) fn running(&self) -> usize {
        self.running
    }

    pub(crate) fn driver(&self) -> Option<Driver> {
        self.driver
    }

    /// Whether a new handler may start. One that has waited goes first.
    pub(crate) fn has_place(&self) -> bool {
        self.running + self.resuming < self.size
    }

    pub(crate) fn start_handler(&mut self) {
        self.running += 1;
    }

    pub(crate) fn finish_handler(&mut self) {
        self.running -= 1;
    }

    /// Gives up a handler's permit while it waits, unless too many wait already.
    pub(crate) fn yield_permit(&mut self) -> bool {
        let allowed = self.waiting < self.max_waiting;
        if allowed {
            self.running -= 1;
            self.waiting += 1;
        }
        allowed
    }

    pub(crate) fn want_permit_back(&mut self) {
        self.resuming += 1;
    }

    pub(crate) fn can_resume(&self) -> bool {
        self.resuming > 0 && self.running < self.size
    }

    pub(crate) fn resume(&mut self) {
        self.resuming -= 1;
        self.waiting -= 1;
        self.running += 1;
    }

    /// Makes this thread the driver, and gives the number of its turn. A caller displaces a leader.
    pub(crate) fn drive(&mut self, driver: Driver) -> Option<u64> {
        match (self.driver, driver) {
            (None, _) => {}
            (Some(Driver::Leader), Driver::Caller) => self.arriving += 1,
            (Some(_), _) => return None,
        }
        self.driver = Some(driver);
        self.turn += 1;
        Some(self.turn)
    }

    pub(crate) fn is_turn(&self, turn: u64) -> bool {
        self.turn == turn
    }

    pub(crate) fn stop_driving(&mut self, now: Instant) {
        self.driver = None;
        self.left_at = now;
    }

    /// Asks for a worker at once, for work that no thread is about to do.
    pub(crate) fn hurry(&mut self) {
        self.urgent = true;
    }

    /// The thread to wake so that nothing is left alone. `runnable` says that a queued call could start.
    pub(crate) fn thread_to_wake(&mut self, runnable: bool) -> Option<WakeTarget> {
        let urgent = std::mem::take(&mut self.urgent);
        match self.driver {
            Some(Driver::Leader) => return (urgent && runnable).then_some(WakeTarget::Leader),
            Some(Driver::Caller) if !runnable => return None,
            _ => {}
        }
        let newly_summoned = urgent && !std::mem::replace(&mut self.is_requested, true);
        match self.standby {
            Standby::Asleep => {
                self.standby = Standby::Ticking { tick: Duration::ZERO, turn: 0 };
                Some(WakeTarget::Standby)
            }
            Standby::Ticking { .. } => newly_summoned.then_some(WakeTarget::Standby),
            Standby::Vacant if self.arriving > 0 => None,
            Standby::Vacant => {
                self.arriving += 1;
                if self.idle > self.woken {
                    self.woken += 1;
                    Some(WakeTarget::Idle)
                } else {
                    // Every worker has a handler, so there is at most one thread more than there are handlers.
                    self.threads += 1;
                    Some(WakeTarget::New)
                }
            }
        }
    }

    /// A new, woken or displaced worker is here. Tells whether it should act rather than stand by.
    pub(crate) fn arrive(&mut self) -> bool {
        self.arriving -= 1;
        std::mem::take(&mut self.is_requested)
    }

    pub(crate) fn become_standby(&mut self) -> bool {
        let vacant = self.standby == Standby::Vacant;
        if vacant {
            self.standby = Standby::Ticking { tick: Duration::ZERO, turn: 0 };
        }
        vacant
    }

    /// The standby looks in. `runnable_since` is when calls began to queue, if one of them could start.
    pub(crate) fn standby_action(&mut self, now: Instant, runnable_since: Option<Instant>) -> StandbyAction {
        let left_alone = match self.driver {
            Some(Driver::Leader) => None,
            Some(Driver::Caller) => runnable_since,
            None => Some(runnable_since.map_or(self.left_at, |since| since.min(self.left_at))),
        };
        if std::mem::take(&mut self.is_requested) || left_alone.is_some_and(|since| now.duration_since(since) >= GRACE)
        {
            self.standby = Standby::Vacant;
            return StandbyAction::TakeOver;
        }
        match self.standby {
            Standby::Ticking { tick, turn } if left_alone.is_some() || turn != self.turn => {
                let tick = (tick * 2).clamp(GRACE, LONGEST_TICK);
                self.standby = Standby::Ticking { tick, turn: self.turn };
                StandbyAction::SleepFor(tick)
            }
            _ => {
                self.standby = Standby::Asleep;
                StandbyAction::Sleep
            }
        }
    }

    pub(crate) fn become_idle(&mut self) {
        self.idle += 1;
    }

    /// Ends a worker's idleness if it is woken, and then it must `arrive`.
    pub(crate) fn take_wakeup(&mut self) -> bool {
        let woken = self.woken > 0;
        if woken {
            self.woken -= 1;
            self.idle -= 1;
        }
        woken
    }

    pub(crate) fn retire_idle(&mut self) {
        self.idle -= 1;
    }

    pub(crate) fn thread_ended(&mut self) {
        self.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pool whose leader has run one handler, so that it has a standby too.
    fn warm(options: &RpcOptions, now: Instant) -> Pool {
        let mut pool = Pool::new(options, now);
        assert_eq!(pool.thread_to_wake(false), Some(WakeTarget::New));
        assert!(pool.arrive());
        pool.start_handler();
        assert_eq!(pool.thread_to_wake(false), Some(WakeTarget::New));
        assert!(!pool.arrive() && pool.become_standby());
        pool.finish_handler();
        pool.drive(Driver::Leader).unwrap();
        pool
    }

    #[test]
    fn quick_handlers_wake_nobody_and_the_standby_sleeps_when_they_end() {
        let now = Instant::now();
        let mut pool = warm(&RpcOptions::default(), now);
        let mut sleeps = Vec::new();
        for _ in 0..6 {
            pool.stop_driving(now);
            pool.start_handler();
            assert_eq!(pool.thread_to_wake(false), None);
            sleeps.push(pool.standby_action(now + GRACE / 2, None));
            pool.finish_handler();
            pool.drive(Driver::Leader).unwrap();
        }
        assert_eq!(
            sleeps,
            [100, 200, 400, 800, 1000, 1000].map(|us| StandbyAction::SleepFor(Duration::from_micros(us)))
        );
        assert_eq!(pool.standby_action(now, None), StandbyAction::SleepFor(LONGEST_TICK));
        assert_eq!(pool.standby_action(now, None), StandbyAction::Sleep);
        pool.stop_driving(now);
        assert_eq!(pool.thread_to_wake(false), Some(WakeTarget::Standby));
        assert_eq!(pool.standby_action(now + GRACE, None), StandbyAction::TakeOver, "the handler is slow");
    }

    #[test]
    fn a_caller_displaces_the_leader_and_hands_requests_on() {
        let now = Instant::now();
        let mut pool = warm(&RpcOptions::default(), now);
        let turn = pool.drive(Driver::Caller).unwrap();
        assert_eq!((pool.drive(Driver::Caller), pool.drive(Driver::Leader)), (None, None));
        assert!(pool.is_turn(turn) && !pool.arrive());
        pool.hurry();
        assert_eq!(pool.thread_to_wake(true), Some(WakeTarget::Standby));
        assert_eq!(pool.standby_action(now, Some(now)), StandbyAction::TakeOver);
        assert_eq!(pool.threads(), 2);
    }

    #[test]
    fn a_waiting_handler_yields_its_place_and_gets_the_next_free_one() {
        let mut pool = Pool::new(&RpcOptions::default().pool_size(1).max_waiting_handlers(1), Instant::now());
        pool.start_handler();
        assert!(!pool.has_place() && pool.yield_permit() && pool.has_place());
        pool.start_handler();
        assert!(!pool.yield_permit(), "one waits already");
        pool.want_permit_back();
        assert!(!pool.can_resume());
        pool.finish_handler();
        assert!(pool.can_resume() && !pool.has_place());
    }
}
