//! What NCCL does on a stream. Like the real one, it compares nothing, and waits for a missing rank until aborted.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use parking_lot::Mutex;

use crate::device::{self, lag};
use crate::reduce::{reduce, size};

const REMOTE_ERROR: c_int = 6;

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
    named: Mutex<HashMap<(bool, usize, bool), usize>>,
    /// Locked until the communicator or its process ends.
    presence: File,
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
    pub(crate) fn new(rank: usize, ranks: usize, folder: PathBuf) -> Self {
        let create = |()| File::create(folder.join(format!("present-{rank}")));
        let presence = fs::create_dir_all(&folder).and_then(create).expect("cannot write to DOUBLE_FOLDER");
        presence.lock().expect("cannot lock a file in DOUBLE_FOLDER");
        let (aborted, error, named) = Default::default();
        Self { rank, ranks, folder, aborted, error, named, presence }
    }

    pub(crate) fn leave(&self) {
        let _ = self.presence.unlock();
    }

    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        File::open(self.folder.join(format!("present-{rank}"))).is_ok_and(|file| file.try_lock_shared().is_ok())
    }

    /// The file that says that `rank` has come to `point`.
    pub(crate) fn sign(&self, point: &str, rank: usize) -> PathBuf {
        self.folder.join(format!("{point}-{rank}"))
    }

    /// Offers the connections that `calls` need, and gives the other ranks' signs for those that are not made yet.
    pub(crate) fn offer_connections(&self, calls: &[Call]) -> Vec<PathBuf> {
        let offer = |call: &Call| {
            let (point, peers) = match call.kind {
                Kind::Send => (format!("connect-{}-{}", self.rank, call.rank), call.rank..call.rank + 1),
                Kind::Recv => (format!("connect-{}-{}", call.rank, self.rank), call.rank..call.rank + 1),
                kind => (format!("connect-{}", kind as u8), 0..self.ranks),
            };
            let own = self.sign(&point, self.rank);
            let is_new = !own.exists();
            is_new.then(|| self.publish(&own, &[]));
            peers.filter(move |_| is_new).map(move |peer| self.sign(&point, peer))
        };
        calls.iter().flat_map(offer).collect()
    }

    /// Runs the calls of one group, which progress together.
    pub(crate) fn run(&self, calls: &[Call]) {
        lag();
        if self.exchange(calls).is_some() {
            return;
        }
        (0..20).for_each(|_| lag());
        for call in calls.iter().filter(|call| call.kind != Kind::Send) {
            if call.kind != Kind::Reduce || call.rank == self.rank {
                device::write(call.output, &vec![0x5a; call.lens(self.ranks).1]);
            }
        }
    }

    /// Gives `None` if it was aborted.
    fn exchange(&self, calls: &[Call]) -> Option<()> {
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
        let bytes = self.wait(|| {
            // As over a network, which does not join all ranks. The kernel goes on waiting.
            if self.rank > 0 && self.is_gone(from) && !path.exists() {
                self.error.store(REMOTE_ERROR, SeqCst);
            }
            fs::read(&path).ok().filter(|bytes| bytes.len() == len)
        })?;
        fs::remove_file(path).ok().map(|()| bytes)
    }

    pub(crate) fn wait<T>(&self, ready: impl Fn() -> Option<T>) -> Option<T> {
        while !self.aborted.load(SeqCst) {
            match ready() {
                None => lag(),
                done => return done,
            }
        }
        None
    }
}
