//! Training jobs that go through seeded kills, freezes, partitions, leaves and joins, some of which strike while the
//! ranks regroup. None may hang, train in two groups, apply a step twice or lose one, and ranks that have a quorum must
//! go on. `cargo xtask integration --histories N --processes` runs more of them.

mod phase;
mod rank;
mod record;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use dist::Transport;
use dist_tests::Network;
use rustix::process::Signal;

use self::phase::{Fault, HOSTS, Phase, Situation};
use self::record::Record;
use crate::harness::{Job, Spec, TRANSPORTS, folder, ranks_run};
use crate::seeds::{self, Random};

const DEFAULT_HISTORIES: u64 = 8;
const PHASES: usize = 3;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

#[test]
fn training_goes_on_in_one_group_with_each_step_applied_once() {
    run_all(false);
}

mod namespaces {
    #[test]
    #[ignore = "needs root"]
    fn also_across_hosts_that_are_cut_off() {
        super::run_all(true);
    }
}

fn run_all(has_network: bool) {
    ranks_run(|comm| {
        rank::run(comm, Path::new(&std::env::var("FOLDER").unwrap())).unwrap_or_else(|error| {
            println!("gave up: {error}");
            std::process::exit(1);
        });
        Ok(())
    });
    let stories = seeds::run_all(DEFAULT_HISTORIES, |seed| {
        let network = has_network.then(|| Network::new(HOSTS));
        let mut history = History::start(seed, network.as_ref());
        let Err(complaint) = history.play() else { return Some(history.tally) };
        let flag = if has_network { " --namespaces" } else { "" };
        let replay = format!("cargo xtask integration --histories 1 --processes --seed {seed}{flag}");
        let (story, hosts, transcript) = (history.story.join("\n  "), &history.hosts, history.job.transcript());
        println!(
            "seed {seed}: {complaint}\n  replay: {replay}\n  hosts {hosts:?}\n  {story}\n{}",
            abridge(&transcript)
        );
        None
    });
    let mut tally: BTreeMap<_, usize> = BTreeMap::new();
    stories.iter().flatten().for_each(|event| *tally.entry(event).or_default() += 1);
    println!("{} histories: {tally:?}", stories.len());
}

/// Keeps only the first and the last of each run of steps.
fn abridge(transcript: &str) -> String {
    let lines = Vec::from_iter(transcript.lines());
    let runs = lines.chunk_by(|a, b| a.contains("| step ") && b.contains("| step "));
    Vec::from_iter(runs.flat_map(|run| run.first().into_iter().chain(run[1..].last())).copied()).join("\n")
}

struct History<'a> {
    random: Random,
    network: Option<&'a Network>,
    folder: PathBuf,
    job: Job,
    /// By process.
    hosts: Vec<usize>,
    /// The processes in the job, by rising job rank.
    members: Vec<usize>,
    story: Vec<String>,
    tally: Vec<&'static str>,
}

impl<'a> History<'a> {
    fn start(seed: u64, network: Option<&'a Network>) -> Self {
        let mut random = Random(seed);
        let (ranks, folder) = (2 + random.below(4), folder(&format!("history-{seed}-{}", network.is_some())));
        let hosts = Vec::from_iter((0..ranks).map(|_| network.map_or(0, |_| random.below(HOSTS))));
        let spec = Spec::new(ranks, network.map_or(random.pick(&TRANSPORTS), |_| Transport::Auto));
        let spec = spec.env("DIST_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs()).env("DIST_MIN_RANKS", 1);
        let spec = spec.env("FOLDER", folder.display()).reporting();
        let job = match network {
            // Ranks that start on one host would stay off the network.
            Some(network) if hosts.iter().any(|&host| host != hosts[0]) => spec.start_on(network, &hosts),
            Some(_) => return Self::start(seed + (1 << 32), network),
            None => spec.start(),
        };
        Self { random, network, folder, job, hosts, members: (0..ranks).collect(), story: vec![], tally: vec![] }
    }

    fn play(&mut self) -> Result<(), String> {
        self.settle(&self.members.clone(), &[])?;
        for _ in 0..PHASES {
            let situation =
                Situation { members: &self.members, hosts: &self.hosts, has_network: self.network.is_some() };
            let phase = situation.survivable(&mut self.random);
            self.survive(&phase)?;
        }
        let is_reckless = self.random.below(4) == 0;
        if is_reckless {
            self.be_reckless()?;
        }
        std::fs::write(self.folder.join("stop"), "").unwrap();
        let mut finished = false;
        for process in 0..self.hosts.len() {
            let (code, output) = self.job.try_exit(process)?;
            if output.contains("panicked") || code != Some(0) && !is_reckless && self.members.contains(&process) {
                return Err(format!("process {process} failed"));
            }
            finished |= code == Some(0) && self.members.contains(&process);
        }
        self.tally.push(if finished { "finished" } else { "stopped by reckless faults" });
        let records = |process| self.job.lines(process).iter().filter_map(|line| Record::parse(line)).collect();
        record::check(&Vec::from_iter((0..self.hosts.len()).map(records)))
    }

    fn survive(&mut self, phase: &Phase) -> Result<(), String> {
        self.story.push(format!("members {:?}: {phase:?}", self.members));
        let Phase { faults, survivors } = phase;
        let before = Vec::from_iter(self.members.iter().map(|&process| (process, self.rank_of(process))));
        self.strike_all(faults)?;
        self.settle(survivors, &[])?;

        // A frozen rank must come back. One that was cut off may, unless it has already given up for lack of a quorum.
        self.undo_faults(faults);
        let is_cut = |process: usize| faults.contains(&Fault::Cut(self.hosts[process]));
        let absent = before.iter().map(|(process, _)| *process).filter(|process| !survivors.contains(process));
        let (thawed, others): (Vec<_>, Vec<_>) =
            absent.partition(|&p| faults.contains(&Fault::Freeze(p)) && !is_cut(p));
        self.settle(&[&survivors[..], &thawed].concat(), &others)?;

        for (process, rank) in before {
            if survivors.contains(&process) && self.rank_of(process) != rank {
                return Err(format!("process {process} was put out, though nothing was wrong with it"));
            }
            let has_left =
                faults.contains(&Fault::Leave(process)) && !faults.contains(&Fault::Cut(self.hosts[process]));
            if has_left && self.job.try_exit(process)?.0 != Some(0) {
                return Err(format!("process {process} could not leave"));
            }
        }
        Ok(())
    }

    /// Faults that may leave no quorum, and that end just as the others give up waiting. The job may stop.
    fn be_reckless(&mut self) -> Result<(), String> {
        let situation = Situation { members: &self.members, hosts: &self.hosts, has_network: self.network.is_some() };
        let faults = situation.any(&mut self.random);
        self.story.push(format!("members {:?}, recklessly: {faults:?}", self.members));
        faults.iter().for_each(|&fault| self.strike(fault));
        sleep(HEARTBEAT_TIMEOUT + Duration::from_millis(self.random.below(400) as u64));
        self.undo_faults(&faults);
        // Time for two groups to show, if there are two.
        sleep(Duration::from_millis(500));
        Ok(())
    }

    /// Each fault follows the last within 16 ms, or as soon after the first sign of a regroup.
    fn strike_all(&mut self, faults: &[Fault]) -> Result<(), String> {
        let seen = Vec::from_iter((0..self.hosts.len()).map(|process| self.job.lines(process).len()));
        let is_sign = |line: &String| line.starts_with("blames") || line.starts_with("votes");
        let mut regroups = false;
        for &fault in faults {
            if regroups && self.random.below(2) == 0 {
                let has_sign =
                    |job: &Job| seen.iter().enumerate().any(|(p, &seen)| job.lines(p)[seen..].iter().any(is_sign));
                self.job.wait_for(|job| has_sign(job).then_some(())).ok_or("no rank noticed the fault")?;
            }
            sleep(Duration::from_micros(1 << self.random.below(15)));
            self.strike(fault);
            regroups |= match fault {
                Fault::Stall(_) => false,
                Fault::Kill(process) => self.members.contains(&process),
                Fault::Cut(host) => {
                    self.members.iter().any(|&process| self.hosts[process] == host)
                        && self.members.iter().any(|&process| self.hosts[process] != host)
                }
                Fault::Freeze(_) | Fault::Leave(_) => true,
                // It may be killed, or cut off, before it applies.
                Fault::Join(_) => faults.len() == 2 && faults[0] == fault,
            };
        }
        Ok(())
    }

    fn strike(&mut self, fault: Fault) {
        let name = match fault {
            Fault::Kill(process) => (self.job.signal(process, Signal::KILL), "kills").1,
            Fault::Freeze(process) => (self.job.signal(process, Signal::STOP), "freezes").1,
            Fault::Stall(process) => {
                self.job.signal(process, Signal::STOP);
                sleep(Duration::from_millis(50));
                self.job.signal(process, Signal::CONT);
                "stalls"
            }
            Fault::Leave(process) => {
                std::fs::write(self.folder.join(format!("leave-{}", self.job.pid(process))), "").unwrap();
                "leaves"
            }
            Fault::Join(host) => {
                let contacts = self.job.contacts(self.members[0]);
                self.job.join(self.network.map(|network| network.host(host)), &[("DIST_JOIN", &contacts)]);
                self.hosts.push(host);
                "joins"
            }
            Fault::Cut(host) => (self.network.unwrap().cut(host), "partitions").1,
        };
        self.tally.push(name);
    }

    fn undo_faults(&self, faults: &[Fault]) {
        for &fault in faults {
            match fault {
                Fault::Freeze(process) => self.job.signal(process, Signal::CONT),
                Fault::Cut(host) => self.network.unwrap().heal(host),
                _ => {}
            }
        }
    }

    /// Waits until the `required` processes train in one group, with each `optional` one that has not ended.
    fn settle(&mut self, required: &[usize], optional: &[usize]) -> Result<(), String> {
        self.job.catch_up();
        let reached = required.iter().filter_map(|&process| latest(&self.job, process)).map(|record| record.step).max();
        let settled = self.job.wait_for(|job| {
            if let Some(process) = required.iter().find(|&&process| job.has_ended(process)) {
                return Some(Err(format!("process {process} ended, though it should have gone on")));
            }
            let present = required.iter().chain(optional).filter(|&&process| !job.has_ended(process));
            let mut records: Vec<_> = present.map(|&p| Some((latest(job, p)?, p))).collect::<Option<_>>()?;
            records.sort_by_key(|(record, _)| record.rank);
            let ranks = Vec::from_iter(records.iter().map(|(record, _)| record.rank));
            let fits = |record: &Record| record.members == ranks && record.step > reached.unwrap_or(0) + 2;
            records.iter().all(|(record, _)| fits(record)).then(|| Ok(records.iter().map(|(_, p)| *p).collect()))
        });
        self.members = settled.ok_or_else(|| format!("hung: processes {required:?} do not train together"))??;
        Ok(())
    }

    fn rank_of(&self, process: usize) -> Option<usize> {
        latest(&self.job, process).map(|record| record.rank)
    }
}

fn latest(job: &Job, process: usize) -> Option<Record> {
    job.lines(process).iter().rev().find_map(|line| Record::parse(line))
}
