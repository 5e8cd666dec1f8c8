//! The job's timeline: each rank sends its calls to rank 0, which writes one file in the Trace Event format.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use dist_core::error::{Result, TransportError};
use dist_core::log::warn;
use dist_core::process::{WriteQueue, fill_standard_descriptors};
use parking_lot::Mutex;

/// Events are sent on when there are this many bytes of them, or after `HELD_FOR`.
const HELD_BYTES: usize = 64 << 10;
const HELD_FOR: Duration = Duration::from_secs(1);
/// How long rank 0 waits for the file as it leaves.
const FLUSH_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Timeline {
    rank: usize,
    held: Mutex<(String, Instant)>,
    /// On rank 0, until the job ends or a write fails. Only the queue's thread locks it.
    file: Arc<Mutex<Option<File>>>,
    writes: WriteQueue,
    warning: Once,
}

/// One finished call.
pub(crate) struct Event<'a> {
    pub name: &'a str,
    pub number: u64,
    pub channel: u64,
    pub began: SystemTime,
    /// The longest wait in the call, and the rank that it was for.
    pub longest_wait: Option<(Duration, usize)>,
}

impl Timeline {
    pub(crate) fn new(rank: usize, path: &Path) -> Result<Self> {
        let create = || {
            fill_standard_descriptors();
            let mut file = File::create(path)?;
            file.write_all(br#"[{"ph":"M","pid":0,"name":"process_sort_index","args":{"sort_index":0}}"#)?;
            Ok(file)
        };
        let file = (rank == 0).then(create).transpose();
        let file = file.map_err(|error: std::io::Error| {
            TransportError::io(format!("write the timeline {} (DIST_TIMELINE)", path.display()), error)
        })?;
        let name = format!(
            ",\n{{\"ph\":\"M\",\"pid\":{rank},\"name\":\"process_name\",\"args\":{{\"name\":\"rank {rank}\"}}}}"
        );
        let (held, file) = (Mutex::new((name, Instant::now())), Arc::new(Mutex::new(file)));
        Ok(Self { rank, held, file, writes: WriteQueue::default(), warning: Once::new() })
    }

    /// Gives whether it is time to `take`.
    pub(crate) fn add(&self, event: &Event<'_>) -> bool {
        let micros = |time: Duration| format!("{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000);
        let began = micros(event.began.duration_since(UNIX_EPOCH).unwrap_or_default());
        let took = micros(event.began.elapsed().unwrap_or_default());
        let name = event.name.replace(['"', '\\'], "'");
        let (json, since) = &mut *self.held.lock();
        // A track for each channel, since calls on different ones overlap.
        let (rank, track, number) = (self.rank, event.channel % 1_000_000, event.number);
        let _ = write!(json, ",\n{{\"ph\":\"X\",\"pid\":{rank},\"tid\":{track},\"ts\":{began},\"dur\":{took},");
        let _ = write!(json, "\"name\":\"{name}\",\"args\":{{\"call\":{number}");
        if let Some((waited, peer)) = event.longest_wait {
            let _ = write!(json, ",\"waited_for_rank\":{peer},\"waited_us\":{}", micros(waited));
        }
        json.push_str("}}");
        json.len() >= HELD_BYTES || since.elapsed() >= HELD_FOR
    }

    pub(crate) fn take(&self) -> Option<String> {
        let (json, _) = std::mem::replace(&mut *self.held.lock(), (String::new(), Instant::now()));
        (!json.is_empty()).then_some(json)
    }

    pub(crate) fn write(&self, json: String) {
        self.queue(json, false);
    }

    /// Closes the list. The format allows that to be missing, so the file of a killed job opens too.
    pub(crate) fn finish(&self) {
        if self.rank == 0 {
            self.queue("\n]\n".to_owned(), true);
            self.writes.flush(FLUSH_TIME);
        }
    }

    pub(crate) fn note_dropped(&self) {
        let rank = self.rank;
        self.warning.call_once(|| warn(&format!("rank {rank} drops events of the timeline, which cannot keep up")));
    }

    fn queue(&self, json: String, is_last: bool) {
        let file = Arc::clone(&self.file);
        let is_queued = self.writes.push(move || {
            let mut file = file.lock();
            let error = file.as_mut().and_then(|file| file.write_all(json.as_bytes()).err());
            if is_last || error.is_some() {
                *file = None;
            }
            error.inspect(|error| warn(&format!("the timeline ends here, because it cannot be written: {error}")));
        });
        if !is_queued {
            self.note_dropped();
        }
    }
}
