//! The launcher's word on which ranks have ended.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use dist_core::config::{Config, MAX_RANKS};
use dist_core::distrun::Notice;
use parking_lot::{Mutex, MutexGuard};

/// Clones share what they have read.
#[derive(Clone, Default)]
pub struct ExitReports(Arc<Mutex<Heard>>);

#[derive(Default)]
struct Heard {
    pipe: Option<BufReader<File>>,
    /// By rank, the last generation that it voted for.
    voted: HashMap<usize, u64>,
    absent: BTreeSet<usize>,
    master_host: Option<String>,
}

impl ExitReports {
    pub(crate) fn open(config: &Config) -> Self {
        let pipe = config.exits_fd.and_then(|pipe| pipe.open(File::options().read(true)));
        Self(Arc::new(Mutex::new(Heard { pipe: pipe.map(BufReader::new), ..Heard::default() })))
    }

    /// Takes what has come. A line is written at once, so it is read whole.
    pub fn read(&self) {
        let Heard { pipe, voted, absent, master_host } = &mut *self.0.lock();
        let lines = pipe.iter_mut().flat_map(|pipe| pipe.lines().map_while(Result::ok));
        for notice in lines.filter_map(|line| line.parse().ok()) {
            match notice {
                Notice::Exited { rank, voted: generation } if rank < MAX_RANKS => _ = voted.insert(rank, generation),
                Notice::Absent { rank, master_host: host } if rank < MAX_RANKS => {
                    absent.insert(rank);
                    *master_host = host;
                }
                _ => {}
            }
        }
    }

    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.read();
        self.0.lock()
    }

    /// Whether the rank has ended without a vote for any generation after this one.
    pub fn has_ended_in(&self, rank: usize, generation: u64) -> bool {
        self.heard().voted.get(&rank).is_some_and(|&voted| voted <= generation)
    }

    pub(crate) fn has_launcher(&self) -> bool {
        self.0.lock().pipe.is_some()
    }

    /// The ranks without which the job is to start.
    pub(crate) fn absent(&self) -> BTreeSet<usize> {
        self.heard().absent.clone()
    }

    /// The lowest rank that is not absent, and its host, if the launcher has named one.
    pub(crate) fn master(&self) -> (usize, Option<String>) {
        let heard = self.heard();
        ((0..).zip(&heard.absent).take_while(|&(place, &rank)| place == rank).count(), heard.master_host.clone())
    }
}
