//! What NCCL does on a stream. Like the real one, it compares nothing, and waits for a missing rank until aborted.

use std::collections::HashMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;

use crate::reduce::{reduce, size};
use crate::{device, has_fault};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Send,
    Recv,
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub element: c_int,
    pub op: c_int,
    /// The root, or the other end.
    pub rank: usize,
}

/// One rank's view of a communicator.
pub(crate) struct World {
    pub rank: usize,
    pub ranks: usize,
    pub folder: PathBuf,
    pub aborted: AtomicBool,
    pub error: AtomicI32,
    /// How many messages have been named, by sender, receiver and whether they are point to point.
    pub named: Mutex<HashMap<(bool, usize, bool), usize>>,
}

/// Makes work late enough that whatever fails to wait for it gets there first.
pub(crate) fn lag(wanted: bool) {
    if wanted {
        thread::sleep(Duration::from_micros(500));
    }
}

impl Call {
    /// The bytes that it reads and writes.
    pub(crate) fn lens(&self, ranks: usize) -> (usize, usize) {
        let len = self.count * size(self.element);
        match self.kind {
            Kind::AllGather => (len, len * ranks),
            Kind::ReduceScatter => (len * ranks, len),
            Kind::Send => (len, 0),
            Kind::Recv => (0, len),
            _ => (len, len),
        }
    }
}

impl World {
    /// Runs the calls of one group, which progress together. Gives `None` if it was aborted.
    pub(crate) fn run(&self, calls: &[Call]) -> Option<()> {
        lag(true);
        let fails = has_fault("error") || has_fault("error-later") && self.folder.with_file_name("later").exists();
        if fails {
            self.error.store(2, SeqCst);
        }
        self.wait(|| (!fails && !has_fault("stall")).then_some(()))?;
        let mut sent = Vec::new();
        for call in calls.iter().filter(|call| call.kind != Kind::Recv) {
            let input = device::read(call.input, call.lens(self.ranks).0);
            match call.kind {
                Kind::Send => sent.push(self.post(call.rank, true, &input)),
                _ => (0..self.ranks).for_each(|to| drop(self.post(to, false, &input))),
            }
        }
        calls.iter().filter(|call| call.kind != Kind::Send).try_for_each(|call| self.finish(call))?;
        // A send holds up its stream until it is received.
        self.wait(|| sent.iter().all(|path| !path.exists()).then_some(()))
    }

    fn finish(&self, call: &Call) -> Option<()> {
        let (read, written) = call.lens(self.ranks);
        let all = || (0..self.ranks).map(|from| self.take(from, false, read)).collect::<Option<Vec<_>>>();
        let reduced = || Some(reduce(&all()?, call.element, call.op));
        let output = match call.kind {
            Kind::Recv => self.take(call.rank, true, written)?,
            Kind::Broadcast => all()?.swap_remove(call.rank),
            Kind::AllGather => all()?.concat(),
            Kind::ReduceScatter => reduced()?[self.rank * written..][..written].to_vec(),
            Kind::Reduce if call.rank != self.rank => return all().map(drop),
            _ => reduced()?,
        };
        device::write(call.output, &output);
        Some(())
    }

    fn next_path(&self, sending: bool, peer: usize, direct: bool) -> PathBuf {
        let number = *self.named.lock().entry((sending, peer, direct)).and_modify(|number| *number += 1).or_default();
        let (from, to) = if sending { (self.rank, peer) } else { (peer, self.rank) };
        self.folder.join(format!("{from}-{to}-{direct}-{number}"))
    }

    fn post(&self, to: usize, direct: bool, bytes: &[u8]) -> PathBuf {
        let path = self.next_path(true, to, direct);
        self.publish(&path, bytes);
        path
    }

    /// Writes a file so that it appears whole.
    pub(crate) fn publish(&self, path: &PathBuf, bytes: &[u8]) {
        let partial = path.with_extension("partial");
        fs::write(&partial, bytes).and_then(|()| fs::rename(partial, path)).expect("cannot write to DOUBLE_FOLDER");
    }

    fn take(&self, from: usize, direct: bool, len: usize) -> Option<Vec<u8>> {
        let path = self.next_path(false, from, direct);
        let bytes = self.wait(|| fs::read(&path).ok().filter(|bytes| bytes.len() == len))?;
        fs::remove_file(path).ok().map(|()| bytes)
    }

    fn wait<T>(&self, ready: impl Fn() -> Option<T>) -> Option<T> {
        while !self.aborted.load(SeqCst) {
            match ready() {
                None => lag(true),
                done => return done,
            }
        }
        None
    }
}
