//! What a rank tells the launcher on `DIST_REPORT_FD`.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::time::{Duration, Instant};

use dist_core::distrun::{MAX_LINE, Report};
use serde::{Deserialize, Serialize};

use crate::rank_exit::Blame;

/// A pipe that held this much may have been full, so that a report did not fit.
const NEARLY_FULL: usize = 16 << 10;
/// The most that is read at a time, so that a rank that writes without end holds nothing up.
const MAX_BATCH: usize = 1 << 20;
const MAX_EVENTS: usize = 1 << 16;
/// A rank that has outlived a failed call by this long has dealt with it.
const SUSPICION_LIFETIME: Duration = Duration::from_secs(10);

/// What one node learns of a rank, and all nodes need.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum RankEvent {
    /// Its process has ended for certain, and voted for no later generation than this.
    Exited { rank: u32, voted: u64 },
    /// The job, unless it has started, is to start without it.
    Absent { rank: u32 },
    /// It holds other ranks up, by their word.
    Blamed { rank: u32 },
    /// The others have regrouped without it.
    Out { rank: u32 },
    /// Where a replacement can join.
    Contacts { generation: u64, addresses: String },
}

#[derive(Default)]
pub(crate) struct Reports {
    /// `None` once every process that could write to it has ended.
    pipe: Option<PipeReader>,
    unfinished_line: Vec<u8>,
    /// It has begun to meet the other ranks.
    pub(crate) starting: bool,
    /// The job rank under which it is a member.
    pub(crate) rank: Option<u32>,
    pub(crate) voted: u64,
    /// A later vote may have been dropped.
    doubtful: bool,
    /// The first since it last regrouped.
    pub(crate) blame: Option<Blame>,
    /// The latest that came before any such blame, and when.
    suspicion: Option<(Blame, Instant)>,
    pub(crate) rank_events: Vec<RankEvent>,
}

impl Reports {
    /// Also gives the rank's end of the pipe.
    pub(crate) fn open() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok((Self { pipe: Some(reader), ..Self::default() }, writer))
    }

    /// Takes in all that has been written so far.
    pub(crate) fn catch_up(&mut self) -> &mut Self {
        let Some(pipe) = &self.pipe else { return self };
        let mut bytes = std::mem::take(&mut self.unfinished_line);
        if pipe.take(MAX_BATCH as u64).read_to_end(&mut bytes).is_ok_and(|count| count < MAX_BATCH) {
            self.pipe = None;
        }
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            match line.strip_suffix(b"\n") {
                Some(line) => drop(String::from_utf8_lossy(line).parse().ok().and_then(|report| self.handle(report))),
                None => self.unfinished_line = line[..line.len().min(MAX_LINE)].to_vec(),
            }
        }
        self.doubtful |= bytes.len() >= NEARLY_FULL;
        self.rank_events.truncate(MAX_EVENTS);
        self
    }

    /// Gives `None` for a number that no rank has.
    fn handle(&mut self, report: Report) -> Option<()> {
        match report {
            Report::Starting => self.starting = true,
            Report::Member { rank } => (self.rank, self.blame) = (Some(rank.try_into().ok()?), None),
            Report::Blames { culprit, message } => {
                let culprit = culprit.try_into().ok()?;
                self.blame.get_or_insert(Blame { culprit, message, is_suspicion: false });
                self.rank_events.push(RankEvent::Blamed { rank: culprit });
            }
            Report::Suspects { culprit, is_gone, message } if self.blame.is_none() => {
                let blame = Blame { culprit: culprit.try_into().ok()?, message, is_suspicion: !is_gone };
                self.suspicion = Some((blame, Instant::now()));
            }
            Report::Suspects { .. } => {}
            Report::Recovers => self.suspicion = None,
            Report::Votes { generation } => (self.voted, self.doubtful) = (self.voted.max(generation), false),
            Report::Out { rank } => self.rank_events.push(RankEvent::Out { rank: rank.try_into().ok()? }),
            Report::Contacts { addresses } => {
                (self.blame, self.suspicion) = (None, None);
                self.rank_events.push(RankEvent::Contacts { generation: self.voted, addresses });
            }
        }
        Some(())
    }

    /// The failed call that explains why the rank ends now, if there is one.
    pub(crate) fn recent_suspicion(&self) -> Option<Blame> {
        self.suspicion.clone().filter(|(_, since)| since.elapsed() < SUSPICION_LIFETIME).map(|(suspicion, _)| suspicion)
    }

    /// The word that the member has ended, once that is certain.
    ///
    /// Ranks stake their quorum on it. The process that the launcher started may be a script whose child lives on, but
    /// the member itself wrote to this pipe, and so holds it open.
    /// One that was starting under its `first_rank` may be a member to the others already.
    pub(crate) fn proof_of_exit(&self, first_rank: Option<u32>) -> Option<RankEvent> {
        self.rank
            .or(first_rank.filter(|_| self.starting))
            .filter(|_| self.pipe.is_none() && !self.doubtful)
            .map(|rank| RankEvent::Exited { rank, voted: self.voted })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn after(text: &str) -> (Reports, PipeWriter) {
        let (mut reports, mut pipe) = Reports::open().unwrap();
        pipe.write_all(text.as_bytes()).unwrap();
        reports.catch_up();
        (reports, pipe)
    }

    #[test]
    fn the_first_blame_counts_until_the_rank_has_regrouped() {
        let culprit = |text| after(text).0.blame.map(|blame| blame.culprit);
        assert_eq!(culprit("nonsense\nblames 99999999999 x\nblames 2 a\nblames 3 b\nvotes 1\n"), Some(2));
        assert_eq!(culprit("blames 2 a\nvotes 1\ncontacts a:1\n"), None);
        assert_eq!(culprit("blames 2 a\nvotes 1\ncontacts a:1\nblames 3 b\n"), Some(3));
    }

    #[test]
    fn a_suspicion_counts_until_the_rank_has_gone_on() {
        let culprit = |reports: &Reports| reports.recent_suspicion().map(|suspicion| suspicion.culprit);
        assert_eq!(culprit(&after("suspects 2 a\nrecovers\n").0), None);
        assert_eq!(culprit(&after("blames 3 a\nsuspects 2 b\n").0), None);
        let (mut reports, _pipe) = after("suspects 1 a\nsuspects 2 b\nblames 3 c\n");
        assert_eq!(culprit(&reports), Some(2));
        reports.suspicion.as_mut().unwrap().1 -= SUSPICION_LIFETIME;
        assert_eq!(culprit(&reports), None);
    }

    #[test]
    fn a_line_may_come_in_parts() {
        let (mut reports, mut pipe) = after("member 1");
        assert_eq!(reports.rank, None);
        pipe.write_all(b"2\n").unwrap();
        assert_eq!(reports.catch_up().rank, Some(12));
    }

    #[test]
    fn an_exit_is_certain_only_once_the_pipe_has_closed_with_no_vote_dropped() {
        let (mut reports, pipe) = after("member 4\nvotes 3\n");
        assert_eq!(reports.proof_of_exit(None), None);
        drop(pipe);
        assert_eq!(reports.catch_up().proof_of_exit(None), Some(RankEvent::Exited { rank: 4, voted: 3 }));
        for text in ["votes 3\n".to_owned(), "member 4\nvotes 3\n".repeat(NEARLY_FULL / 17 + 1)] {
            let mut reports = after(&text).0;
            assert_eq!(reports.catch_up().proof_of_exit(Some(2)), None);
        }
        assert_eq!(after("starting\n").0.proof_of_exit(Some(2)), None);
        let mut reports = after("starting\n").0;
        assert_eq!(reports.catch_up().proof_of_exit(Some(2)), Some(RankEvent::Exited { rank: 2, voted: 0 }));
    }
}
