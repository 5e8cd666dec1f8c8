//! Jobs whose ranks are copies of the running test, and are left alone when one of them fails.
//!
//! A test begins with [`ranks_run`], which only ranks enter. The rest of the test starts jobs and judges them.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use dist::{CollectiveError, Communicator, Transport, TransportError};
use dist_tests::{Host, Network};
use rustix::process::{Pid, Signal, getpid, kill_process};
use socket2::{Domain, Socket, Type};

pub(crate) const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];
/// A job that has not done what a test waits for by then has hung.
const TIMEOUT: Duration = Duration::from_secs(30);
const ROLE: &str = "FAULTS_ROLE";

/// In a rank, joins the job, runs `body`, reports how it ended and exits. In the test itself, does nothing.
pub(crate) fn ranks_run(body: impl FnOnce(&Communicator) -> Result<(), CollectiveError>) {
    match std::env::var(ROLE).as_deref() {
        Err(_) => {}
        Ok("rank") => {
            let backend = dist::Config::from_env().and_then(dist::connect);
            let comm = backend.map(Communicator::new).map_err(CollectiveError::from);
            let outcome = comm.as_ref().map_err(Clone::clone).and_then(body);
            report("end", &outcome);
            drop(comm);
            std::process::exit(i32::from(outcome.is_err()));
        }
        Ok(flags) => {
            let rank = [format!("{ROLE}=rank"), std::env::current_exe().unwrap().display().to_string()];
            let launcher = flags.split_whitespace().chain(["env"]).map(String::from);
            let status = dist_launch::run(launcher.chain(rank).chain(std::env::args().skip(1)));
            std::process::exit((0..=255).find(|&code| ExitCode::from(code) == status).unwrap().into());
        }
    }
}

/// Tells the test that this rank has reached `event`.
pub(crate) fn mark(event: &str) {
    report(event, &Ok(()));
}

/// Tells the test how a call ended.
pub(crate) fn report(event: &str, outcome: &Result<(), CollectiveError>) {
    let blamed = match outcome {
        Err(CollectiveError::Transport(TransportError::Timeout { late, .. })) => late.clone(),
        _ => Vec::from_iter(outcome.as_ref().err().and_then(CollectiveError::rank)),
    };
    let blamed = blamed.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let message = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default().replace('\n', " ");
    println!("\n@{event}\t{}\t{blamed}\t{message}", now().as_micros());
}

/// Marks `fault`, and sends this rank a signal.
pub(crate) fn send_self(signal: Signal) -> ! {
    mark("fault");
    kill_process(getpid(), signal).unwrap();
    // The signal may go to another thread first, and this one must make no call meanwhile.
    linger()
}

/// Keeps a rank, and so its connections, alive until the test ends the job.
pub(crate) fn linger() -> ! {
    std::thread::sleep(2 * TIMEOUT);
    std::process::exit(3)
}

pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// An empty folder for one job.
pub(crate) fn folder(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("faults").join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}

/// What a rank marked or reported.
#[derive(Debug, Clone)]
pub(crate) struct Event {
    pub(crate) at: Duration,
    pub(crate) blamed: Vec<usize>,
    /// Empty unless it is an error.
    pub(crate) message: String,
}

/// A job that has not started.
#[derive(Clone)]
pub(crate) struct Spec {
    ranks: usize,
    variables: Vec<(String, String)>,
}

impl Spec {
    pub(crate) fn new(ranks: usize, transport: Transport) -> Self {
        Self { ranks, variables: Vec::new() }.env("DIST_TRANSPORT", transport).env("DIST_SECRET", now().as_nanos())
    }

    pub(crate) fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.to_owned(), value.to_string()));
        self
    }

    /// Ranks print what they would report to a launcher.
    pub(crate) fn reporting(self) -> Self {
        // Votes are reported only to a launcher that could answer. Standard input is empty.
        self.env("DIST_REPORT_FD", 1).env("DIST_EXITS_FD", 0)
    }

    /// A copy of the test after which this thread is named.
    fn command(&self, host: Option<&Host>, role: &str) -> Command {
        let program = std::env::current_exe().unwrap();
        let mut command = host.map_or_else(|| Command::new(&program), |host| host.command(&program));
        command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env(ROLE, role);
        command.envs(self.variables.iter().cloned());
        command
    }

    fn ranks<'a>(self, address: &str, port: u16, host: impl Fn(usize) -> Option<&'a Host>) -> Job {
        let ranks = self.ranks;
        let spec = self.env("WORLD_SIZE", ranks).env("MASTER_ADDR", address).env("MASTER_PORT", port);
        let command = |rank: usize| spec.clone().env("RANK", rank).command(host(rank), "rank");
        Job::start(&spec, (0..ranks).map(command))
    }

    pub(crate) fn start(self) -> Job {
        // Bound but not listening, as `distrun` does it, so that no other job is given the port.
        let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reserved.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        reserved.set_reuse_address(true).unwrap();
        let mut job = self.ranks("127.0.0.1", reserved.local_addr().unwrap().as_socket().unwrap().port(), |_| None);
        job.port = Some(reserved);
        job
    }

    /// Starts each rank on the host that `hosts` gives for it.
    pub(crate) fn start_on(self, network: &Network, hosts: &[usize]) -> Job {
        // Jobs may share a network. These ports are below those that the system gives out.
        static JOBS: AtomicU16 = AtomicU16::new(0);
        let port = 20_000 + JOBS.fetch_add(1, Ordering::Relaxed) % 10_000;
        self.ranks(&Network::ipv4(hosts[0]), port, |rank| Some(network.host(hosts[rank])))
    }

    /// Starts the job under `distrun FLAGS`, which is then its only process, number 0.
    pub(crate) fn launch(self, flags: &str) -> Job {
        Job::start(&self, [self.command(None, &format!("-n {} {flags}", self.ranks))].into_iter())
    }

    /// Starts a `distrun FLAGS` on each of `nodes` hosts, each with this many ranks.
    pub(crate) fn launch_on(self, network: &Network, nodes: usize, flags: &str) -> Job {
        let flags = |node| format!("-n {} --nnodes {nodes} --node-rank {node} --master-addr host0 {flags}", self.ranks);
        Job::start(&self, (0..nodes).map(|node| self.command(Some(network.host(node)), &flags(node))))
    }
}

/// Dropping it kills what is left of it.
pub(crate) struct Job {
    spec: Spec,
    processes: Vec<Child>,
    sender: Sender<(usize, Option<String>)>,
    /// Lines of output as they come, by process, and `None` at the end of one.
    incoming: Receiver<(usize, Option<String>)>,
    output: Vec<Vec<String>>,
    closed: Vec<bool>,
    port: Option<Socket>,
}

impl Job {
    fn start(spec: &Spec, commands: impl Iterator<Item = Command>) -> Self {
        let ((sender, incoming), (processes, output, closed, port)) = (mpsc::channel(), Default::default());
        let mut job = Self { spec: spec.clone(), processes, sender, incoming, output, closed, port };
        commands.for_each(|command| _ = job.add(command));
        job
    }

    fn add(&mut self, mut command: Command) -> usize {
        let (process, sender) = (self.processes.len(), self.sender.clone());
        let (reader, writer) = std::io::pipe().unwrap();
        std::thread::spawn(move || {
            let lines = BufReader::new(reader).lines().map_while(Result::ok).map(Some).chain([None]);
            lines.into_iter().try_for_each(|line| sender.send((process, line)))
        });
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        self.processes.push(command.spawn().unwrap());
        self.output.push(Vec::new());
        self.closed.push(false);
        process
    }

    /// Starts one more process, with the job's variables and these, and gives its number.
    pub(crate) fn join(&mut self, host: Option<&Host>, variables: &[(&str, &str)]) -> usize {
        let spec = variables.iter().fold(self.spec.clone(), |spec, (name, value)| spec.env(name, value));
        self.add(spec.command(host, "rank"))
    }

    /// The master's address and port.
    pub(crate) fn master(&self) -> String {
        let value = |wanted| &*self.spec.variables.iter().find(|(name, _)| name == wanted).unwrap().1;
        ["MASTER_ADDR", "MASTER_PORT"].map(value).join(":")
    }

    /// The addresses that a [reporting](Spec::reporting) process has last given for joiners.
    pub(crate) fn contacts(&self, process: usize) -> String {
        self.output[process].iter().rev().find_map(|line| line.strip_prefix("contacts ")).unwrap().to_owned()
    }

    /// What has been read of a process's output.
    pub(crate) fn lines(&self, process: usize) -> &[String] {
        &self.output[process]
    }

    pub(crate) fn has_ended(&self, process: usize) -> bool {
        self.closed[process]
    }

    fn take(&mut self, (process, line): (usize, Option<String>)) {
        self.closed[process] |= line.is_none();
        self.output[process].extend(line);
    }

    /// Reads the output that has come so far.
    pub(crate) fn catch_up(&mut self) {
        Vec::from_iter(self.incoming.try_iter()).into_iter().for_each(|line| self.take(line));
    }

    /// Reads output until `found` gives something, or the job has hung.
    pub(crate) fn wait_for<T>(&mut self, found: impl Fn(&Self) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(found) = found(self) {
                return Some(found);
            }
            self.take(self.incoming.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()?);
            self.catch_up();
        }
    }

    /// Reads output until `found` gives something. Fails if `rank` ends first or hangs.
    fn read_until<T>(&mut self, rank: usize, found: impl Fn(&Self) -> Option<T>) -> Result<T, &'static str> {
        self.wait_for(|job| found(job).map(Ok).or(job.closed[rank].then_some(Err("ended")))).unwrap_or(Err("hung"))
    }

    /// Waits for a process to print a line with `words` in it.
    #[track_caller]
    pub(crate) fn line(&mut self, process: usize, words: &str) -> String {
        let found =
            self.read_until(process, |job| job.output[process].iter().find(|line| line.contains(words)).cloned());
        self.require(found.map_err(|what| format!("process {process} {what} before `{words}`")))
    }

    /// Waits for `rank` to mark or report `event`.
    pub(crate) fn try_event(&mut self, rank: usize, event: &str) -> Result<Event, String> {
        let prefix = format!("@{event}\t");
        let found = self.read_until(rank, |job| {
            let mut fields = job.output[rank].iter().find_map(|line| line.strip_prefix(&prefix))?.splitn(3, '\t');
            let at = Duration::from_micros(fields.next()?.parse().ok()?);
            let blamed = fields.next()?.split_terminator(',').map(|rank| rank.parse().unwrap()).collect();
            Some(Event { at, blamed, message: fields.next()?.to_owned() })
        });
        found.map_err(|what| format!("rank {rank} {what} before `{event}`"))
    }

    #[track_caller]
    pub(crate) fn event(&mut self, rank: usize, event: &str) -> Event {
        let found = self.try_event(rank, event);
        self.require(found)
    }

    /// Checks that `event` on `rank` is no error.
    #[track_caller]
    pub(crate) fn succeeds(&mut self, rank: usize, event: &str) -> Event {
        let event = self.event(rank, event);
        self.check(event.message.is_empty(), || format!("rank {rank} failed: {}", event.message));
        event
    }

    /// Checks that `event` on `rank` is an error that blames `culprit` alone, names it and has `words` in it.
    #[track_caller]
    pub(crate) fn blames(&mut self, rank: usize, event: &str, culprit: usize, words: &str) -> Event {
        let event = self.event(rank, event);
        let named = event.message.contains(&format!("rank {culprit}")) && event.message.contains(words);
        self.check(event.blamed == [culprit] && named, || format!("rank {rank} should blame rank {culprit} ({words})"));
        event
    }

    /// Checks that `later` came at most `limit` after `earlier`.
    #[track_caller]
    pub(crate) fn within(&mut self, earlier: &Event, later: &Event, limit: Duration) {
        let took = later.at.saturating_sub(earlier.at);
        self.check(took <= limit, || format!("{later:?} took {took:?}, not at most {limit:?}"));
    }

    /// Waits for a process to end, and gives its exit code and all its output.
    pub(crate) fn try_exit(&mut self, rank: usize) -> Result<(Option<i32>, String), String> {
        self.read_until(rank, |job| job.closed[rank].then_some(())).map_err(|_| format!("rank {rank} did not exit"))?;
        Ok((self.processes[rank].wait().unwrap().code(), self.output[rank].join("\n")))
    }

    #[track_caller]
    pub(crate) fn exit(&mut self, rank: usize) -> (Option<i32>, String) {
        let ended = self.try_exit(rank);
        self.require(ended)
    }

    pub(crate) fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].id()
    }

    pub(crate) fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.processes[rank]), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn check(&mut self, holds: bool, complaint: impl FnOnce() -> String) {
        self.require(holds.then_some(()).ok_or_else(complaint));
    }

    #[track_caller]
    fn require<T>(&mut self, outcome: Result<T, String>) -> T {
        match outcome {
            Ok(value) => value,
            Err(complaint) => panic!("{complaint}\n{}", self.transcript()),
        }
    }

    /// What the ranks have written so far, without the test harness's own lines.
    pub(crate) fn transcript(&mut self) -> String {
        self.catch_up();
        let mut text = String::new();
        for (rank, lines) in self.output.iter().enumerate() {
            for line in lines.iter().filter(|line| !line.is_empty() && !line.starts_with("running 1 test")) {
                writeln!(text, "  {rank}| {line}").unwrap();
            }
        }
        text
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| drop(process.kill()));
        self.processes.iter_mut().for_each(|process| drop(process.wait()));
    }
}

/// Starts a job on each transport, side by side, since most of them mainly sleep.
pub(crate) fn on_each_transport(spec: impl Fn(Transport) -> Spec) -> [Job; 2] {
    TRANSPORTS.map(|transport| spec(transport).start())
}
