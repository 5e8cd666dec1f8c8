//! The ranks' output: tagged by line, copied to logs, and its end kept for the summary.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::console::{CONSOLE, Stream, say};
use crate::error::{Context, Result};
use crate::event;
use crate::options::Options;

/// A longer line is shown in parts.
const MAX_LINE: usize = 1 << 20;
/// How long an unfinished line, such as a prompt, waits for its end before it is shown.
const LINE_WAIT: Duration = Duration::from_millis(250);
const TAIL_LINES: usize = 20;
const TAIL_LINE_BYTES: usize = 400;

/// One rank's standard output and standard error, each read by a thread.
pub(crate) struct Capture {
    record: Arc<Mutex<OutputLog>>,
    threads: Vec<JoinHandle<()>>,
    /// Closing it tells the threads to end once their pipes are empty, even if some daemon still holds those open.
    running: Option<PipeWriter>,
}

struct OutputLog {
    rank: u32,
    log: Option<File>,
    tail: VecDeque<String>,
}

impl Capture {
    /// `rank` is the one that the process, or the one that it replaces, had at the start. Its `tag` may change.
    pub(crate) fn attach(
        command: &mut Command,
        rank: u32,
        tag: impl Fn() -> String + Clone + Send + 'static,
        options: &Options,
    ) -> Result<Self> {
        let log = options.log_dir.as_ref().map(|folder| {
            let path = folder.join(format!("rank-{rank}.log"));
            let opened =
                std::fs::create_dir_all(folder).and_then(|()| File::options().create(true).append(true).open(&path));
            opened.doing(format!("open {}", path.display()))
        });
        let record = Arc::new(Mutex::new(OutputLog { rank, log: log.transpose()?, tail: VecDeque::new() }));
        if options.raw {
            return Ok(Self { record, threads: Vec::new(), running: None });
        }
        let shown = options.show_ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank));
        let (finished, running) = io::pipe().doing("make a pipe")?;
        let finished = Arc::new(finished);
        let mut threads = Vec::new();
        let mut pump_to = |stream: Stream| -> Result<PipeWriter> {
            let (reader, writer) = io::pipe().doing("make a pipe")?;
            let (finished, record, tag) = (finished.clone(), record.clone(), tag.clone());
            let printer = shown.then_some(Printer { stream, shown: 0, is_split: false });
            threads.push(event::spawn(move || pump(reader, &finished, printer, tag, &record))?);
            Ok(writer)
        };
        command.stdout(pump_to(Stream::Output)?).stderr(pump_to(Stream::Error)?);
        Ok(Self { record, threads, running: Some(running) })
    }

    /// Adds a line of the launcher's own to the log.
    pub(crate) fn note(&self, text: impl Display) {
        self.record.lock().log(format!("distrun: {text}\n").as_bytes());
    }

    /// To be called once the rank has ended. Tells whether all that it wrote has been passed on.
    pub(crate) fn drained(&mut self) -> bool {
        self.running = None;
        self.threads.iter().all(JoinHandle::is_finished)
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        self.record.lock().tail.iter().cloned().collect()
    }
}

impl OutputLog {
    fn log(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.write_all(bytes)) {
            // A full disk should not end a job that is otherwise healthy.
            self.log = None;
            say(format_args!("the log of rank {} stops here: {error}", self.rank));
        }
    }

    fn remember(&mut self, line: &[u8]) {
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        let text = String::from_utf8_lossy(&line[..line.len().min(TAIL_LINE_BYTES)]);
        self.tail.push_back(text.trim_end().to_owned());
    }
}

/// Copies a pipe to the console until it ends. If the console closes, so does the pipe, as if the rank wrote there.
fn pump(
    mut pipe: PipeReader,
    finished: &PipeReader,
    mut printer: Option<Printer>,
    tag: impl Fn() -> String,
    record: &Mutex<OutputLog>,
) {
    let (mut chunk, mut pending) = (vec![0; 1 << 16], Vec::new());
    // When to show the unfinished line, if it has bytes that are not shown.
    let mut due = None;
    loop {
        let count = read_until(&mut pipe, finished, &mut chunk, due);
        pending.extend_from_slice(&chunk[..count.unwrap_or(0)]);
        let whole = if count == Some(0) { pending.len() } else { whole_lines(&pending) };
        {
            let mut record = record.lock();
            record.log(&pending[..whole]);
            lines(&pending[..whole]).for_each(|line| record.remember(line));
        }
        let is_due = whole == 0 && due.is_some_and(|due| Instant::now() >= due);
        let printed = match &mut printer {
            Some(printer) if whole > 0 => printer.print_lines(&tag(), &pending[..whole]),
            Some(printer) if is_due => printer.print_unfinished(&tag(), &pending),
            _ => Ok(()),
        };
        if printed.is_err() || count == Some(0) {
            return;
        }
        pending.drain(..whole);
        due =
            due.filter(|_| whole == 0).or(Some(Instant::now() + LINE_WAIT)).filter(|_| !is_due && !pending.is_empty());
    }
}

/// Gives 0 at the end, and `None` if nothing has come by the `deadline`.
fn read_until(
    pipe: &mut PipeReader,
    finished: &PipeReader,
    chunk: &mut [u8],
    deadline: Option<Instant>,
) -> Option<usize> {
    let left =
        deadline.and_then(|deadline| Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok());
    let mut waits = [PollFd::new(pipe, PollFlags::IN), PollFd::new(finished, PollFlags::IN)];
    if rustix::io::retry_on_intr(|| poll(&mut waits, left.as_ref())) == Ok(0) {
        return None;
    }
    Some(if waits[0].revents().is_empty() { 0 } else { pipe.read(chunk).unwrap_or(0) })
}

/// Tags one stream of a rank. A line whose beginning was shown goes on in place if it can. If other output has come
/// between, it is shown again when it ends, so every line is there whole.
struct Printer {
    stream: Stream,
    /// How many bytes of the unfinished line have been shown, and whether on several lines.
    shown: usize,
    is_split: bool,
}

impl Printer {
    fn print_lines(&mut self, tag: &str, bytes: &[u8]) -> io::Result<()> {
        let mut tagged = Vec::new();
        for line in lines(bytes) {
            tagged.extend_from_slice(tag.as_bytes());
            tagged.extend_from_slice(line);
            tagged.extend((!ends_line(line[line.len() - 1])).then_some(b'\n'));
        }
        let mut console = CONSOLE.lock();
        let continues = console.is_mine(self.stream) && !self.is_split;
        let skipped = if continues { tag.len() + self.shown } else { 0 };
        (self.shown, self.is_split) = (0, false);
        console.write(self.stream, &tagged[skipped..], continues, false)
    }

    fn print_unfinished(&mut self, tag: &str, line: &[u8]) -> io::Result<()> {
        let mut console = CONSOLE.lock();
        let continues = console.is_mine(self.stream);
        let tagged = [if continues { b"" } else { tag.as_bytes() }, &line[self.shown..]].concat();
        self.is_split |= !continues && self.shown > 0;
        self.shown = line.len();
        console.write(self.stream, &tagged, continues, true)
    }
}

/// A carriage return counts, so that a progress bar shows as it is drawn.
fn ends_line(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

/// How many bytes of `pending` can be shown now.
fn whole_lines(pending: &[u8]) -> usize {
    // A last carriage return may be the first half of CR LF.
    let settled = pending.strip_suffix(b"\r").unwrap_or(pending);
    match settled.iter().rposition(|&byte| ends_line(byte)) {
        Some(last) => last + 1,
        None if pending.len() > MAX_LINE => pending.len(),
        None => 0,
    }
}

/// Splits after each LF, CR or CR LF. No line is empty.
fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunk_by(|&byte, &next| !ends_line(byte) || (byte, next) == (b'\r', b'\n'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_end_with_lf_cr_or_both() {
        let found: Vec<_> = lines(b"a\n\nb\r\n1%\r2%\rrest").map(String::from_utf8_lossy).collect();
        assert_eq!(found, ["a\n", "\n", "b\r\n", "1%\r", "2%\r", "rest"]);
    }

    #[test]
    fn an_unfinished_line_waits_unless_it_is_huge() {
        assert_eq!(whole_lines(b"a\nb"), 2);
        assert_eq!(whole_lines(b"a\nb\r"), 2);
        assert_eq!(whole_lines(&vec![b'x'; MAX_LINE]), 0);
        assert_eq!(whole_lines(&vec![b'x'; MAX_LINE + 1]), MAX_LINE + 1);
    }
}
