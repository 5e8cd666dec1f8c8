//! A thread that turns the readiness of sockets into wake-ups. Only a thread that is about to sleep involves it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::thread::JoinHandle;

use dist_core::process::{close_in_children, spawn_service};
use parking_lot::Mutex;
use polling::{Event, Events, Poller};

use super::pipe::Readiness;

/// Owns the thread, and ends it when dropped.
pub struct ReactorThread {
    reactor: Arc<Reactor>,
    thread: Option<JoinHandle<()>>,
}

pub struct Reactor {
    poller: Poller,
    /// By descriptor, the wakers for reading and for writing.
    wakers: Mutex<HashMap<usize, [Option<Waker>; 2]>>,
    stopped: AtomicBool,
}

/// A socket that the reactor can watch.
pub struct Registered<S: AsFd> {
    socket: S,
    reactor: Arc<Reactor>,
}

impl ReactorThread {
    pub fn start() -> io::Result<Self> {
        let reactor = Arc::new(Reactor { poller: Poller::new()?, wakers: Mutex::default(), stopped: false.into() });
        let running = Arc::clone(&reactor);
        let thread = spawn_service("dist-reactor", move || running.run())?;
        Ok(Self { reactor, thread: Some(thread) })
    }

    pub fn reactor(&self) -> &Arc<Reactor> {
        &self.reactor
    }
}

impl Drop for ReactorThread {
    fn drop(&mut self) {
        self.reactor.stopped.store(true, Ordering::Release);
        if let (Ok(()), Some(thread)) = (self.reactor.poller.notify(), self.thread.take()) {
            let _ = thread.join();
        }
    }
}

impl Reactor {
    pub fn register<S: AsFd>(self: &Arc<Self>, socket: S) -> io::Result<Registered<S>> {
        close_in_children(&socket);
        let descriptor = socket.as_fd().as_raw_fd();
        // SAFETY: `Registered` owns the socket and deletes it from the poller before closing it.
        unsafe { self.poller.add(descriptor, Event::none(descriptor as usize))? };
        self.wakers.lock().insert(descriptor as usize, [None, None]);
        Ok(Registered { socket, reactor: Arc::clone(self) })
    }

    fn run(&self) {
        let mut events = Events::new();
        while !self.stopped.load(Ordering::Acquire) {
            events.clear();
            if let Err(error) = self.poller.wait(&mut events, None) {
                dist_core::log::warn(&format!("cannot wait for sockets: {error}"));
                return;
            }
            for event in events.iter() {
                // An event disarms both directions, so both wake; the one that was not ready arms again.
                self.wake(event.key);
            }
        }
    }

    fn wake(&self, key: usize) {
        let wakers = self.wakers.lock().get_mut(&key).map(std::mem::take);
        wakers.into_iter().flatten().flatten().for_each(Waker::wake);
    }
}

impl<S: AsFd> Registered<S> {
    pub fn socket(&self) -> &S {
        &self.socket
    }

    pub(crate) fn wake_when(&self, ready: Readiness, waker: &Waker) {
        let key = self.key();
        let mut all = self.reactor.wakers.lock();
        let wakers = all.entry(key).or_default();
        if wakers[usize::from(ready == Readiness::Writable)].replace(waker.clone()).is_some() {
            return;
        }
        let interest = Event::new(key, wakers[0].is_some(), wakers[1].is_some());
        if self.reactor.poller.modify(&self.socket, interest).is_err() {
            let wakers = std::mem::take(wakers);
            drop(all);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }

    /// Has `waker` woken once the socket fails or is ready as asked, in place of whatever was asked before.
    pub fn watch(&self, [readable, writable]: [bool; 2], waker: &Waker) -> io::Result<()> {
        let mut all = self.reactor.wakers.lock();
        all.entry(self.key()).or_default()[0] = Some(waker.clone());
        self.reactor.poller.modify(&self.socket, Event::new(self.key(), readable, writable))
    }

    /// Wakes whoever waits for the socket.
    pub(crate) fn wake(&self) {
        self.reactor.wake(self.key());
    }

    fn key(&self) -> usize {
        self.socket.as_fd().as_raw_fd() as usize
    }
}

impl<S: AsFd> Drop for Registered<S> {
    fn drop(&mut self) {
        let _ = self.reactor.poller.delete(&self.socket);
        // Dropped outside the lock, since a waker may own another watched socket.
        let wakers = self.reactor.wakers.lock().remove(&self.key());
        drop(wakers);
    }
}
