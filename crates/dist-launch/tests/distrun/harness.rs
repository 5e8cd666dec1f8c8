//! Starting `distrun`, and waiting for what it prints.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};

pub(crate) const DISTRUN: &str = env!("CARGO_BIN_EXE_distrun");
/// Well below both the default grace period and the `sleep 60` of a rank that waits to be ended.
const TIMEOUT: Duration = Duration::from_secs(20);

/// `distrun FLAGS`, with none of the settings of whoever runs the tests.
pub(crate) fn bare(flags: &str) -> Command {
    let mut command = Command::new(DISTRUN);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.args(flags.split_whitespace()).stdin(Stdio::null());
    command
}

/// `distrun FLAGS sh -c SCRIPT`. In the script, `report WORDS` and `blame N` speak as the library would, and
/// `await FILE` waits for a file.
pub(crate) fn distrun(flags: &str, script: &str) -> Command {
    let mut command = bare(flags);
    let helpers = r#"report() { echo "$*" >/dev/fd/$DIST_REPORT_FD; }
                     blame() { report blames $1 rank $1 let us down; }
                     await() { until [ -e $1 ]; do sleep 0.02; done; }"#;
    command.args(["sh", "-c", &format!("{helpers}\n{script}")]);
    command
}

pub(crate) fn run(flags: &str, script: &str) -> Finished {
    start(&mut distrun(flags, script)).finish()
}

pub(crate) fn start(command: &mut Command) -> Running {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let streams = [Stream::read(child.stdout.take().unwrap()), Stream::read(child.stderr.take().unwrap())];
    Running { child, streams }
}

struct Stream(Arc<Mutex<String>>, JoinHandle<()>);

impl Stream {
    fn read(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let (mut pipe, shared) = (BufReader::new(pipe), text.clone());
        let reader = std::thread::spawn(move || {
            while let Some(bytes) = Some(pipe.fill_buf().unwrap().to_vec()).filter(|bytes| !bytes.is_empty()) {
                shared.lock().push_str(&String::from_utf8_lossy(&bytes));
                pipe.consume(bytes.len());
            }
        });
        Self(text, reader)
    }
}

pub(crate) struct Running {
    child: Child,
    streams: [Stream; 2],
}

impl Running {
    fn text(&self) -> String {
        self.streams.iter().map(|stream| stream.0.lock().clone()).collect()
    }

    /// Waits for `count` lines that contain `marker`, and gives what follows it in each.
    #[track_caller]
    pub(crate) fn wait_for(&self, count: usize, marker: &str) -> Vec<String> {
        let found =
            || -> Vec<_> { self.text().lines().filter_map(|line| Some(line.split_once(marker)?.1.into())).collect() };
        assert!(eventually(|| found().len() >= count), "no {count} lines with {marker:?} in:\n{}", self.text());
        found()
    }

    /// Waits for `count` lines of the form `pids 12 34`, and gives all their numbers.
    #[track_caller]
    pub(crate) fn pids(&self, count: usize) -> Vec<u32> {
        self.wait_for(count, "pids ").join(" ").split(' ').map(|pid| pid.parse().unwrap()).collect()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> Finished {
        let ended =
            eventually(|| self.child.try_wait().unwrap().is_some() && self.streams.iter().all(|s| s.1.is_finished()));
        assert!(ended, "distrun did not end:\n{}", self.text());
        let [stdout, stderr] = self.streams.each_ref().map(|stream| stream.0.lock().clone());
        Finished { status: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    /// Checks the exit status, and that standard error has each of `messages`.
    #[track_caller]
    pub(crate) fn expect(self, status: i32, messages: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        for message in messages {
            assert!(self.stderr.contains(message), "no {message:?} in:\n{}", self.stderr);
        }
        self
    }

    /// The lines of standard output, sorted, since ranks run side by side.
    pub(crate) fn lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    /// The different lines of standard output, without their tags.
    pub(crate) fn distinct(&self) -> std::collections::BTreeSet<&str> {
        self.stdout.lines().map(|line| line.split_once("] ").unwrap().1).collect()
    }
}

pub(crate) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > TIMEOUT {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// The letter that `ps` shows, or `None` for a process that has ended.
pub(crate) fn state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

pub(crate) fn all_ended(pids: &[u32]) -> bool {
    pids.iter().all(|&pid| state(pid).is_none())
}

/// A loopback port that no other test is given while the socket lives.
pub(crate) fn free_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    socket.set_reuse_address(true).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// An empty folder for one test.
pub(crate) fn folder(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("distrun").join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}
