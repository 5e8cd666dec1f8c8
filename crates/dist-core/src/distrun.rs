//! The lines that `distrun` and its ranks exchange over two pipes.
//!
//! A rank writes [`Report`]s to `DIST_REPORT_FD`, and reads [`Notice`]s from `DIST_EXITS_FD`. Ranks are job ranks.
//! `Display` and `FromStr` give and take a line without its end.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::str::FromStr;

use crate::config::Config;
use crate::error::TransportError;

/// The most bytes in a line, with its end. Linux writes that many to a pipe whole or not at all.
pub const MAX_LINE: usize = 4096;

/// What a rank tells its launcher.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's doc explains its fields")]
pub enum Report {
    /// A failure has reached this rank, so that the launcher can tell the first cause from its victims.
    Blames { culprit: usize, message: String },
    /// A call has failed because of that rank, which `is_gone` or was still there. The program can go on, so this
    /// explains only an exit that follows soon.
    Suspects { culprit: usize, is_gone: bool, message: String },
    /// The program has gone on after that.
    Recovers,
    /// This process begins to meet the job's first ranks.
    Starting,
    /// This process has become a member, under this rank.
    Member { rank: usize },
    /// What to put in a replacement's `DIST_JOIN`. Addresses that do not fit in a line are left off the end.
    Contacts { addresses: String },
    /// This rank is about to vote for that generation.
    Votes { generation: u64 },
    /// That rank was left out of the new generation.
    Out { rank: usize },
}

impl Report {
    /// Writes the report to the launcher's pipe, without waiting. Tells whether that worked.
    pub fn send(&self, config: &Config) -> bool {
        let pipe = config.report_fd.and_then(|pipe| pipe.open(File::options().append(true)));
        pipe.is_some_and(|mut pipe| pipe.write_all(format!("{self}\n").as_bytes()).is_ok())
    }
}

/// Reports the rank that `error` names, if any.
pub fn blame(config: &Config, error: &TransportError) {
    if let Some(culprit) = error.rank() {
        Report::Blames { culprit, message: error.to_string() }.send(config);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Leaves room for the first word, a number and the line's end.
        let fitting = |text: &str| text[..text.floor_char_boundary(MAX_LINE - 40)].replace('\n', " ");
        match self {
            Self::Blames { culprit, message } => write!(f, "blames {culprit} {}", fitting(message)),
            Self::Suspects { culprit, is_gone, message } => {
                write!(f, "{} {culprit} {}", if *is_gone { "misses" } else { "suspects" }, fitting(message))
            }
            Self::Recovers => write!(f, "recovers"),
            Self::Starting => write!(f, "starting"),
            Self::Member { rank } => write!(f, "member {rank}"),
            Self::Contacts { addresses } => {
                let kept = fitting(addresses);
                let whole = if kept.len() < addresses.len() { kept.rfind(',').unwrap_or(0) } else { kept.len() };
                write!(f, "contacts {}", &kept[..whole])
            }
            Self::Votes { generation } => write!(f, "votes {generation}"),
            Self::Out { rank } => write!(f, "out {rank}"),
        }
    }
}

impl FromStr for Report {
    type Err = Garbled;

    fn from_str(line: &str) -> Result<Self, Garbled> {
        match line {
            "starting" => return Ok(Self::Starting),
            "recovers" => return Ok(Self::Recovers),
            _ => {}
        }
        Ok(match split(line)? {
            ("blames", rest) => {
                let (culprit, message) = split(rest)?;
                Self::Blames { culprit: number(culprit)?, message: message.to_owned() }
            }
            (word @ ("suspects" | "misses"), rest) => {
                let (culprit, message) = split(rest)?;
                Self::Suspects { culprit: number(culprit)?, is_gone: word == "misses", message: message.to_owned() }
            }
            ("member", rank) => Self::Member { rank: number(rank)? },
            ("contacts", addresses) => Self::Contacts { addresses: addresses.to_owned() },
            ("votes", generation) => Self::Votes { generation: number(generation)? },
            ("out", rank) => Self::Out { rank: number(rank)? },
            _ => return Err(Garbled),
        })
    }
}

/// What the launcher tells a rank.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's doc explains its fields")]
pub enum Notice {
    /// That rank's process has ended. `voted` is the highest generation in its [`Report::Votes`], or 0.
    Exited { rank: usize, voted: u64 },
    /// The job is to start without that rank. On several nodes, the lowest rank that is left is on `master_host`.
    Absent { rank: usize, master_host: Option<String> },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { rank, voted } => write!(f, "exited {rank} {voted}"),
            Self::Absent { rank, master_host: Some(host) } => write!(f, "absent {rank} {host}"),
            Self::Absent { rank, master_host: None } => write!(f, "absent {rank}"),
        }
    }
}

impl FromStr for Notice {
    type Err = Garbled;

    fn from_str(line: &str) -> Result<Self, Garbled> {
        let (word, rest) = split(line)?;
        Ok(match (word, split(rest)) {
            ("exited", Ok((rank, voted))) => Self::Exited { rank: number(rank)?, voted: number(voted)? },
            ("absent", Ok((rank, host))) => Self::Absent { rank: number(rank)?, master_host: Some(host.to_owned()) },
            ("absent", Err(_)) => Self::Absent { rank: number(rest)?, master_host: None },
            _ => return Err(Garbled),
        })
    }
}

/// A line that is none of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not a line between a rank and its launcher")]
pub struct Garbled;

fn split(text: &str) -> Result<(&str, &str), Garbled> {
    text.split_once(' ').ok_or(Garbled)
}

fn number<T: FromStr>(text: &str) -> Result<T, Garbled> {
    text.parse().map_err(|_| Garbled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_reads_back_as_it_was_written() {
        for (report, line) in [
            (Report::Blames { culprit: 12, message: "it is late".into() }, "blames 12 it is late"),
            (Report::Suspects { culprit: 1, is_gone: true, message: "it left".into() }, "misses 1 it left"),
            (Report::Suspects { culprit: 1, is_gone: false, message: "it is full".into() }, "suspects 1 it is full"),
            (Report::Recovers, "recovers"),
            (Report::Starting, "starting"),
            (Report::Member { rank: 4 }, "member 4"),
            (Report::Contacts { addresses: "a:1,[::1]:2".into() }, "contacts a:1,[::1]:2"),
            (Report::Votes { generation: 7 }, "votes 7"),
            (Report::Out { rank: 0 }, "out 0"),
        ] {
            assert_eq!((report.to_string(), line.parse()), (line.to_owned(), Ok(report)));
        }
        for (notice, line) in [
            (Notice::Exited { rank: 3, voted: 9 }, "exited 3 9"),
            (Notice::Absent { rank: 0, master_host: None }, "absent 0"),
            (Notice::Absent { rank: 1, master_host: Some("fd00::2".into()) }, "absent 1 fd00::2"),
        ] {
            assert_eq!((notice.to_string(), line.parse()), (line.to_owned(), Ok(notice)));
        }
    }

    #[test]
    fn garbled_lines_are_refused() {
        for line in ["", "member", "member -1", "blames 2", "votes 1 2", "exited 1", "exited 1 x", "hello 1"] {
            assert_eq!((line.parse::<Report>(), line.parse::<Notice>()), (Err(Garbled), Err(Garbled)), "{line}");
        }
    }

    #[test]
    fn long_text_is_cut_to_one_line_and_to_whole_addresses() {
        let line = Report::Blames { culprit: usize::MAX, message: "é\n".repeat(MAX_LINE) }.to_string();
        assert!(line.len() < MAX_LINE && !line.contains('\n'));
        let line = Report::Contacts { addresses: vec!["10.0.0.1:29500"; 1000].join(",") }.to_string();
        assert!(line.len() < MAX_LINE && line.ends_with(",10.0.0.1:29500"));
    }
}
