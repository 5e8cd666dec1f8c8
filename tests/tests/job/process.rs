//! The processes that the tests start.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use dist::Backend;

/// How long a process may take. Ranks have their usual half hour, so an error that comes in time was not a timeout.
const DEADLINE: Duration = Duration::from_secs(120);

/// A process whose output and errors are read as one stream. Dropping it kills it.
pub(crate) struct Process {
    pub(crate) child: Child,
    /// It stays until its input ends. Others keep theirs open, since mpiexec can die of SIGPIPE when it closes.
    holds: bool,
    lines: Receiver<String>,
    output: String,
    deadline: Instant,
}

impl Process {
    /// Starts `command` with no variables of any launcher but `variables`, which are written as `A=1 B=2`.
    /// Its home folder, where a job on several hosts makes a key file, is one that the tests share.
    pub(crate) fn start(mut command: Command, variables: &str) -> Self {
        let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("home");
        std::fs::create_dir_all(&home).unwrap();
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", home)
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

    pub(crate) fn wait_for(&mut self, text: &str) {
        self.wait_until(text, |output| output.contains(text));
    }

    /// Reads until the output `is_enough`, which it is when it has the `expected` text.
    pub(crate) fn wait_until(&mut self, expected: &str, is_enough: impl Fn(&str) -> bool) {
        while !is_enough(&self.output) {
            assert!(self.read(), "a process ended without printing {expected:?}:\n{}", self.output);
        }
    }

    /// Waits for a line with `text` in it, and gives the rest of that line.
    pub(crate) fn wait_for_line(&mut self, text: &str) -> String {
        self.wait_for(text);
        self.output.split_once(text).unwrap().1.lines().next().unwrap_or_default().to_owned()
    }

    /// Lets the process end, and gives all that it printed. It must end as `success` says.
    pub(crate) fn finish(mut self, success: bool) -> String {
        self.child.stdin.take_if(|_| self.holds);
        while self.read() {}
        assert_eq!(self.child.wait().unwrap().success(), success, "{}", self.output);
        std::mem::take(&mut self.output)
    }

    pub(crate) fn fails_with(self, message: &str) {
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

/// The command line that runs the current test again.
pub(crate) fn this_test() -> [String; 6] {
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let words =
        [program.to_str().unwrap(), thread.name().unwrap(), "--exact", "--include-ignored", "--nocapture", "-q"];
    words.map(str::to_owned)
}

/// To be called first in a test that runs itself as [`distrun`], whose ranks then run `rank` and exit as `main` would.
pub(crate) fn ranks_run(rank: impl FnOnce(Arc<dyn Backend>) -> dist::Result<()>) {
    if std::env::var_os("RANK").is_some() {
        let outcome = rank(dist::connect(dist::Config::from_env().unwrap()).unwrap());
        std::process::exit(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err().into());
    } else if let Ok(flags) = std::env::var("DISTRUN") {
        let status = dist_launch::run(flags.split(',').map(str::to_owned).chain(this_test()));
        std::process::exit((status != ExitCode::SUCCESS).into());
    }
}

/// Starts `distrun FLAGS` behind the words of `prefix`, with the current test as its program.
pub(crate) fn distrun(prefix: &[String], flags: &str, variables: &str) -> Process {
    let mut command = Command::new("env");
    command.args(prefix).args(this_test());
    Process::start(command, &format!("DISTRUN={} {variables}", flags.replace(' ', ",")))
}
