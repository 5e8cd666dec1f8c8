//! The calls that this rank has been asked to serve, and the values that it keeps for others.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::Queue;
use super::started::Started;
use super::{Effects, Handler, Object};
use crate::RpcOptions;
use crate::link::Payload;
use crate::link::wire::{Action, Request, Status};
use crate::options::deadline_after;

/// Only callers that bypass their windows can queue this many, or handlers that keep the responders of cancelled calls.
const MAX_QUEUED: usize = 1 << 20;
const MAX_SUGGESTIONS: usize = 3;

pub(crate) struct Job {
    pub(crate) caller: usize,
    pub(crate) request: Request<'static>,
    pub(crate) deadline: Instant,
    pub(crate) args: Payload,
    /// `None` for the built-in actions.
    pub(crate) handler: Option<Arc<Handler>>,
    /// The object to call on or to fetch, or those to free.
    pub(crate) objects: Vec<Object>,
}

pub(crate) struct Server {
    pub(crate) started: Started,
    grace: Duration,
    handlers: HashMap<String, Arc<Handler>>,
    /// Calls to unknown functions, and until when each may wait.
    held: Vec<(Instant, Job)>,
    next_timer: Option<Instant>,
    queue: Queue<Job>,
    queued_since: Option<Instant>,
    /// For each holder, its objects by their numbers.
    objects: Vec<HashMap<u64, Object>>,
}

impl Server {
    pub(crate) fn new(ranks: usize, options: &RpcOptions) -> Self {
        Self {
            started: Started::default(),
            grace: options.registration_grace,
            handlers: HashMap::new(),
            held: Vec::new(),
            next_timer: None,
            queue: Queue::new(ranks),
            queued_since: None,
            objects: vec![HashMap::new(); ranks],
        }
    }

    pub(crate) fn grow(&mut self, ranks: usize) {
        self.queue.grow(ranks);
        self.objects.resize_with(ranks, HashMap::new);
    }

    /// The calls that have not started.
    pub(crate) fn len(&self) -> usize {
        self.queue.len() + self.held.len()
    }

    /// A caller's calls that have not started.
    pub(crate) fn queued(&self, caller: usize) -> impl Iterator<Item = &Request<'static>> {
        let held = self.held.iter().map(|(_, job)| job).filter(move |job| job.caller == caller);
        self.queue.of(caller).chain(held).map(|job| &job.request)
    }

    /// Lets go of the handlers whose responders have not all replied, and so of any responders that they keep.
    pub(crate) fn drop_deferring(&mut self, effects: &mut Effects) {
        let has_responders = |_: &String, handler: &mut Arc<Handler>| Arc::weak_count(handler) > 0;
        self.handlers.extract_if(has_responders).for_each(|handler| effects.discard(handler));
    }

    /// Since when there has been a call that could start.
    pub(crate) fn ready_since(&self) -> Option<Instant> {
        self.queued_since.filter(|_| self.queue.can_pop())
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.next_timer.into_iter().chain(self.started.next_timer()).min()
    }

    pub(crate) fn register(&mut self, name: &str, handler: Handler, now: Instant, effects: &mut Effects) {
        if let Some(earlier) = self.handlers.insert(name.to_owned(), Arc::new(handler)) {
            effects.discard(earlier);
        }
        for job in self.unhold(|_, job| job.request.name == name) {
            self.route(job, now, effects);
        }
    }

    pub(crate) fn accept(
        &mut self,
        caller: usize,
        request: Request<'static>,
        args: Payload,
        now: Instant,
        effects: &mut Effects,
    ) {
        if self.len() + self.started.len() >= MAX_QUEUED && request.action != Action::Release {
            return effects.respond(caller, request.id, Status::Overloaded, format!("{MAX_QUEUED} calls are queued"));
        }
        let kept = &mut self.objects[caller];
        let objects = match request.action {
            Action::Method | Action::Fetch => kept.get(&request.object).cloned(),
            Action::Release => kept.remove(&request.object),
            Action::Call | Action::OneWay | Action::Create => None,
        };
        let deadline = deadline_after(now, request.timeout);
        self.route(
            Job { caller, request, deadline, args, handler: None, objects: Vec::from_iter(objects) },
            now,
            effects,
        );
    }

    fn route(&mut self, mut job: Job, now: Instant, effects: &mut Effects) {
        if !matches!(job.request.action, Action::Fetch | Action::Release) {
            let Some(handler) = self.handlers.get(&*job.request.name) else {
                let until = now + self.grace.min(job.deadline.duration_since(now) / 2);
                self.next_timer = Some(self.next_timer.map_or(until, |timer| timer.min(until)));
                return self.held.push((until, job));
            };
            if handler.types != job.request.types {
                effects.respond(
                    job.caller,
                    job.request.id,
                    Status::TypeMismatch,
                    format!("it is {}", handler.signature),
                );
                return effects.discard(job);
            }
            job.handler = Some(Arc::clone(handler));
        }
        if !self.queue.can_pop() {
            self.queued_since = Some(now);
        }
        self.queue.push(job.caller, job.request.nested, job);
    }

    pub(crate) fn pop(&mut self) -> Option<Job> {
        self.queue
            .pop()
            .inspect(|job| self.started.begin((job.caller, job.request.id), job.request.action, job.deadline))
    }

    pub(crate) fn pause(&mut self, caller: usize, paused: bool) {
        self.queue.pause(caller, paused);
    }

    /// Skips a call, or tells its handler.
    pub(crate) fn cancel(&mut self, caller: usize, id: u64, effects: &mut Effects) {
        self.started.cancel((caller, id), true, effects);
        for job in self.remove(caller, |job| job.request.id == id && job.request.action != Action::Release) {
            effects.respond(caller, id, Status::Skipped, "");
            effects.discard(job);
        }
    }

    /// Refuses the held calls whose functions did not come in time.
    pub(crate) fn expire(&mut self, now: Instant, effects: &mut Effects) {
        self.started.expire(now, effects);
        if self.next_timer.is_some_and(|timer| timer <= now) {
            for job in self.unhold(|until, _| until <= now) {
                effects.respond(
                    job.caller,
                    job.request.id,
                    Status::NotFound,
                    self.similar(&job.request.name).join("\0"),
                );
                effects.discard(job);
            }
        }
    }

    pub(crate) fn keep(&mut self, holder: usize, number: u64, object: Object, effects: &mut Effects) {
        if let Some(earlier) = self.objects[holder].insert(number, object) {
            effects.discard(earlier);
        }
    }

    /// Frees what a rank held, and skips the calls whose results it can no longer take.
    pub(crate) fn lose(&mut self, caller: usize, now: Instant, effects: &mut Effects) {
        effects.discard(self.remove(caller, |job| !matches!(job.request.action, Action::OneWay | Action::Release)));
        self.queue.pause(caller, false);
        self.started.cancel_all(Some(caller), effects);
        let objects: Vec<Object> = take(&mut self.objects[caller]).into_values().collect();
        if !objects.is_empty() {
            let (action, timeout) = (Action::Release, Duration::MAX);
            let request = Request { id: 0, action, nested: true, timeout, types: 0, object: 0, name: "".into() };
            let deadline = deadline_after(now, timeout);
            self.route(
                Job { caller, request, deadline, args: Payload::default(), handler: None, objects },
                now,
                effects,
            );
        }
    }

    fn remove(&mut self, caller: usize, unwanted: impl Fn(&Job) -> bool) -> Vec<Job> {
        let mut removed = self.queue.remove(caller, &unwanted);
        removed.extend(self.unhold(|_, job| job.caller == caller && unwanted(job)));
        removed
    }

    fn unhold(&mut self, due: impl Fn(Instant, &Job) -> bool) -> Vec<Job> {
        let jobs = self.held.extract_if(.., |(until, job)| due(*until, job)).map(|(_, job)| job).collect();
        self.next_timer = self.held.iter().map(|&(until, _)| until).min();
        jobs
    }

    /// The registered names that are a few slips of the hand away, or that contain the name, nearest first.
    fn similar(&self, wanted: &str) -> Vec<&str> {
        let wanted = wanted.to_lowercase();
        let distance = |name: &str| {
            let name = name.to_lowercase();
            let distance = strsim::osa_distance(&name, &wanted);
            let is_near = distance <= wanted.len() / 3 + 1 || name.contains(&wanted) || wanted.contains(&name);
            is_near.then_some(distance)
        };
        let mut near: Vec<_> = self.handlers.keys().filter_map(|name| Some((distance(name)?, name.as_str()))).collect();
        near.sort_unstable();
        near.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name).collect()
    }
}
