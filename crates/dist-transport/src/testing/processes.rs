//! One `#[test]` on several real processes.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dist_core::config::{Config, Transport};
use dist_core::process::spawn_service;

use crate::backend::Backend;

/// Set in a rank's process, to the mark in front of its result on standard output.
const MARK: &str = "DIST_TEST_RANK_MARK";

/// What the launcher of a job that this test runs in may have set.
const OF_ELASTIC_JOBS: &[&str] = &["DIST_EXITS_FD", "DIST_JOIN", "DIST_MIN_RANKS", "DIST_ELASTIC"];

/// Why a rank of [`Processes`] gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RankFailure {
    /// The closure panicked, or the job could not start.
    #[error("it panicked: {0}")]
    Panicked(String),
    /// The process ended before the closure did.
    #[error("it ended early, with {0}")]
    Exited(ExitStatus),
    /// The process was killed for running past the deadline.
    #[error("it was killed at the deadline")]
    TimedOut,
}

/// Runs the current `#[test]` again in N processes, which form a job on this host.
///
/// ```no_run
/// use dist_transport::testing::Processes;
///
/// // In a #[test]:
/// let results = Processes::new(2).run(|backend| {
///     backend.barrier().unwrap();
///     backend.rank().to_string()
/// });
/// assert_eq!(results, [Ok("0".into()), Ok("1".into())]);
/// ```
///
/// Each process runs the test from its start up to `run`, and ends there. So a test can call `run` only once, and from
/// its own thread. The job takes no fixed port, and so can run beside other tests.
#[derive(Clone, Debug)]
#[must_use]
pub struct Processes {
    ranks: usize,
    variables: Vec<(OsString, OsString)>,
    deadline: Duration,
}

impl Processes {
    /// A job of `ranks` processes, with the default transport and a deadline of five minutes.
    pub fn new(ranks: usize) -> Self {
        Self { ranks, variables: Vec::new(), deadline: Duration::from_secs(300) }
    }

    /// Sets what carries the data.
    pub fn transport(self, transport: Transport) -> Self {
        self.env("DIST_TRANSPORT", transport.to_string())
    }

    /// Sets a variable in every rank, such as `DIST_TIMEOUT`.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Sets the time after which ranks that still run are killed.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs `rank` in each process.
    ///
    /// # Panics
    ///
    /// Unless it returns in all of them, and wherever [`run`](Self::run) does.
    #[track_caller]
    pub fn check(&self, rank: impl FnOnce(Arc<dyn Backend>)) {
        let results = self.run(|backend| {
            rank(backend);
            String::new()
        });
        let describe =
            |(rank, result): (usize, &Result<_, _>)| Some(format!("rank {rank}: {}", result.as_ref().err()?));
        let failures: Vec<_> = results.iter().enumerate().filter_map(describe).collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }

    /// Runs `rank` in each process, and gives what each returned, in order. The ranks' output becomes the test's.
    ///
    /// # Panics
    ///
    /// If it is not the first such call on a test's own thread, or a process cannot be started.
    #[must_use = "a rank that fails does not fail the test, as it does with `check`"]
    pub fn run(&self, rank: impl FnOnce(Arc<dyn Backend>) -> String) -> Vec<Result<String, RankFailure>> {
        if let Ok(mark) = std::env::var(MARK) {
            be_rank(&mark, rank);
        }
        thread_local!(static HAS_RUN: Cell<bool> = const { Cell::new(false) });
        assert!(!HAS_RUN.replace(true), "a test can call Processes::run only once");
        let thread = thread::current();
        let test = thread.name().filter(|name| *name != "main").expect("Processes::run needs a #[test]'s own thread");
        let [mark, secret] = [(); 2].map(|()| format!("{:016x}", getrandom::u64().expect("no random numbers")));
        let start = |rank| Running::start(&mut self.command(test, rank, &mark, &secret)).expect("cannot start a rank");
        let ranks: Vec<Running> = (0..self.ranks).map(start).collect();
        let started = Instant::now();
        let finish =
            |(rank, running): (usize, Running)| running.finish(rank, &mark, || started.elapsed() > self.deadline);
        ranks.into_iter().enumerate().map(finish).collect()
    }

    fn command(&self, test: &str, rank: usize, mark: &str, secret: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().expect("cannot find the test's program"));
        command.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        for name in ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "DIST_REPORT_FD"]
            .iter()
            .chain(OF_ELASTIC_JOBS)
        {
            command.env_remove(name);
        }
        command.envs(
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", self.ranks), ("LOCAL_WORLD_SIZE", self.ranks)]
                .map(|(name, number)| (name, number.to_string())),
        );
        command.envs([(MARK, mark), ("DIST_RUN_ID", mark), ("DIST_SECRET", secret)]).envs(self.variables.clone());
        command
    }
}

fn be_rank(mark: &str, rank: impl FnOnce(Arc<dyn Backend>) -> String) -> ! {
    // Standard input closes when the test's own process ends, however it ends.
    spawn_service("dist-test-input", || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::abort();
    })
    .expect("cannot start a thread");
    let join = || Config::from_env().and_then(crate::connect).unwrap_or_else(|error| panic!("cannot start: {error}"));
    let (sign, text) = match panic::catch_unwind(AssertUnwindSafe(|| rank(join()))) {
        Ok(result) => ('+', result),
        Err(payload) => ('-', dist_core::log::panic_message(&*payload).to_owned()),
    };
    let _ = write!(io::stdout(), "{mark}{sign}{text}{mark}").and_then(|()| io::stdout().flush());
    std::process::exit(0)
}

struct Running {
    child: Child,
    output: Option<[JoinHandle<String>; 2]>,
}

impl Running {
    fn start(command: &mut Command) -> io::Result<Self> {
        fn collect(pipe: Option<impl Read + Send + 'static>) -> io::Result<JoinHandle<String>> {
            spawn_service("dist-test-output", move || {
                let mut bytes = Vec::new();
                let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
                String::from_utf8_lossy(&bytes).into_owned()
            })
        }
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        Ok(Self { output: Some([collect(child.stdout.take())?, collect(child.stderr.take())?]), child })
    }

    fn finish(mut self, rank: usize, mark: &str, is_late: impl Fn() -> bool) -> Result<String, RankFailure> {
        let status = loop {
            match self.child.try_wait() {
                Ok(None) if !is_late() => thread::sleep(Duration::from_millis(2)),
                status => break status.ok().flatten(),
            }
        };
        let threads = self.output.take();
        drop(self);
        let [stdout, stderr] = threads.map(|threads| threads.map(|t| t.join().unwrap_or_default())).unwrap_or_default();
        let mut parts = stdout.split(mark);
        let (printed, result) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        for line in printed.lines().chain(stderr.lines()).filter(|line| !["", "running 1 test"].contains(line)) {
            eprintln!("[rank {rank}] {line}");
        }
        match result.split_at_checked(1) {
            Some(("+", text)) => Ok(text.to_owned()),
            Some((_, message)) => Err(RankFailure::Panicked(message.to_owned())),
            None => Err(status.map_or(RankFailure::TimedOut, RankFailure::Exited)),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
