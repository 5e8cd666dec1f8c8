//! Starting a job: under each launcher, on awkward networks, and with every mistake that users make.

mod launchers;
mod namespaces;
mod one_host;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const HELLO: &str = env!("CARGO_BIN_EXE_hello");

/// How long a process may take. Ranks have their usual half hour, so an error that comes in time was not a timeout.
const DEADLINE: Duration = Duration::from_secs(120);

/// A process whose output and errors are read as one stream. Dropping it kills it.
struct Process {
    child: Child,
    /// It stays until its input ends. Others keep theirs open, since mpiexec can die of SIGPIPE when it closes.
    holds: bool,
    lines: Receiver<String>,
    output: String,
    deadline: Instant,
}

impl Process {
    /// Starts `command` with no variables of any launcher but `variables`, which are written as `A=1 B=2`.
    fn start(mut command: Command, variables: &str) -> Self {
        let inherited = ["PATH", "HOME"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command
            .env_clear()
            .envs(inherited)
            .envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let holds = command.get_args().any(|arg| arg == "hold");
        Self { child, holds, lines, output: String::new(), deadline: Instant::now() + DEADLINE }
    }

    /// Reads a line, and says whether there was one.
    fn read(&mut self) -> bool {
        match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => self.output += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("a process hangs after printing:\n{}", self.output),
        }
        true
    }

    fn wait_for(&mut self, text: &str) {
        while !self.output.contains(text) {
            assert!(self.read(), "a process ended without printing {text:?}:\n{}", self.output);
        }
    }

    /// Lets the process end, and gives all that it printed. It must end as `success` says.
    fn finish(mut self, success: bool) -> String {
        self.child.stdin.take_if(|_| self.holds);
        while self.read() {}
        assert_eq!(self.child.wait().unwrap().success(), success, "{}", self.output);
        std::mem::take(&mut self.output)
    }

    fn fails_with(self, message: &str) {
        let output = self.finish(false);
        assert!(output.contains(message), "expected {message:?} in:\n{output}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Checks that the processes succeed, and that between them each rank reports these hosts and this transport. Gives
/// what they printed.
fn expect_job(processes: impl IntoIterator<Item = Process>, hosts: &[usize], over: &str) -> String {
    let processes: Vec<_> = processes.into_iter().collect();
    let output: String = processes.into_iter().map(|process| process.finish(true)).collect();
    for rank in 0..hosts.len() {
        let line = format!("rank {rank} of {}: hosts {hosts:?} over {over}", hosts.len());
        assert!(output.contains(&line), "expected {line:?} in:\n{output}");
    }
    output
}

fn with_args<const N: usize>(mut command: Command, args: [&str; N]) -> Command {
    command.args(args);
    command
}
