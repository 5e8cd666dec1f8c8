//! The launcher's word on which ranks have ended.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

use dist_core::config::{Config, MAX_RANKS};
use dist_core::distrun::Exited;

#[derive(Default)]
pub struct ExitReports {
    pipe: Option<BufReader<File>>,
    /// By rank, the last generation that it voted for.
    voted: HashMap<usize, u64>,
}

impl ExitReports {
    pub fn open(config: &Config) -> Self {
        let pipe = config.exits_fd.and_then(|pipe| pipe.open(File::options().read(true)));
        Self { pipe: pipe.map(BufReader::new), voted: HashMap::new() }
    }

    /// Takes what has come. A connection is written at once, so it is read whole.
    pub fn read(&mut self) {
        let lines = self.pipe.iter_mut().flat_map(|pipe| pipe.lines().map_while(Result::ok));
        let exits = lines.filter_map(|line| line.parse().ok()).filter(|exit: &Exited| exit.rank < MAX_RANKS);
        self.voted.extend(exits.map(|exit| (exit.rank, exit.voted)));
    }

    /// Whether the rank has ended without a vote for any generation after this one.
    pub fn has_ended_in(&mut self, rank: usize, generation: u64) -> bool {
        self.read();
        self.voted.get(&rank).is_some_and(|&voted| voted <= generation)
    }
}
