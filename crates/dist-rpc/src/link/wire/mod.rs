//! The wire format, which the manual describes: a piece holds whole frames, and integers are little-endian.

mod reader;
mod trace;

use std::borrow::Cow;
use std::time::Duration;

pub(crate) use reader::Reader;
pub(crate) use trace::{Chain, ChainEnd, Hop, Trace};

use super::payload::Outgoing;

/// The tag of every piece, and the first bytes of a carried request: `distrpc` and the format's version.
pub(crate) const TAG: u64 = u64::from_le_bytes(*b"distrpc\x03");
/// A body up to this long travels inside its head's frame.
pub(crate) const MAX_INLINE: usize = 8 << 10;
pub(crate) const MAX_NAME: usize = 256;
pub(crate) const MAX_BUFFERS: usize = 512;
/// How many large messages share a link at a time.
pub(crate) const STREAMS: usize = 8;
/// How many ranks a shutdown's result names.
pub(crate) const MAX_NAMED: usize = 1024;
/// How many calls a trace follows. With their names and sites they fit the smallest piece.
pub(crate) const MAX_HOPS: usize = 16;
pub(crate) const CHUNK_HEAD: usize = 6;

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const CHUNK: u8 = 3;
const ABORT: u8 = 4;
const CANCEL: u8 = 5;
const REPORT: u8 = 6;
const PROBE: u8 = 7;
const GIVE_UP: u8 = 8;
const QUIET: u8 = 9;
const LATE: u8 = 10;
const REJECT: u8 = 11;
const WAITS_FOR: u8 = 12;
const WHO_IS_LATE: u8 = 13;
const HELD_UP: u8 = 14;
const TRACE: u8 = 15;
const TRACED: u8 = 16;
const GOODBYE: u8 = 17;

/// What is wrong with some bytes.
pub(crate) type Malformed = &'static str;

/// What a request asks for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Call,
    /// The response carries no result.
    OneWay,
    /// The result stays on the callee, as the request's object.
    Create,
    Method,
    Fetch,
    Release,
}

const ACTIONS: [Action; 6] =
    [Action::Call, Action::OneWay, Action::Create, Action::Method, Action::Fetch, Action::Release];

/// How a call ended. The body of anything but `Ok` and `TooLarge` is text.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Status {
    Ok,
    NotFound,
    Failed,
    Panicked,
    TypeMismatch,
    TooLarge,
    Overloaded,
    /// The call was cancelled, or its deadline passed, before its handler had answered.
    Skipped,
    Draining,
}

const STATUSES: [Status; 9] = [
    Status::Ok,
    Status::NotFound,
    Status::Failed,
    Status::Panicked,
    Status::TypeMismatch,
    Status::TooLarge,
    Status::Overloaded,
    Status::Skipped,
    Status::Draining,
];

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Request<'a> {
    pub(crate) id: u64,
    pub(crate) action: Action,
    /// Made by a handler, so served before other calls.
    pub(crate) nested: bool,
    pub(crate) timeout: Duration,
    /// A digest of the names of the types, or 0 for plain bytes.
    pub(crate) types: u64,
    pub(crate) object: u64,
    pub(crate) name: Cow<'a, str>,
}

/// The part of a message that comes before its payload.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Head<'a> {
    Request(Request<'a>),
    Response { id: u64, status: Status },
}

impl Head<'_> {
    pub(crate) fn into_owned(self) -> Head<'static> {
        match self {
            Self::Request(request) => Head::Request(Request { name: request.name.into_owned().into(), ..request }),
            Self::Response { id, status } => Head::Response { id, status },
        }
    }
}

/// A message without a payload.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Note {
    Cancel {
        id: u64,
    },
    Report {
        wave: u64,
        activity: u64,
    },
    /// In the `last` waves, a rank also waits for its responders.
    Probe {
        wave: u64,
        last: bool,
    },
    /// To the coordinator: nothing but calls to these ranks keeps the sender from reporting.
    WaitsFor(Vec<usize>),
    /// To the coordinator, which answers with the ranks that the shutdown is `HeldUp` by.
    WhoIsLate,
    HeldUp(Vec<usize>),
    Trace(Trace),
    /// To the rank that made `call`.
    Traced {
        call: u64,
        chain: Chain,
    },
    GiveUp,
    /// The sender stops with nothing under way, so that is no loss.
    Goodbye,
    ShutdownResult(ShutdownResult),
    /// The sender could not understand a piece, and takes no more.
    Reject,
}

/// How a shutdown ended.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum ShutdownResult {
    Quiet { lost: Vec<usize> },
    Late { late: Vec<usize> },
}

/// One of the parts of a payload that follow in chunks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Part {
    pub(crate) width: usize,
    pub(crate) len: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Frame<'a> {
    Whole {
        head: Head<'static>,
        body: &'a [u8],
    },
    /// `body` is `Err`, with its length, if it too follows in chunks.
    Start {
        head: Head<'static>,
        body: Result<&'a [u8], usize>,
        buffers: Vec<Part>,
        stream: usize,
    },
    Chunk {
        stream: usize,
        bytes: &'a [u8],
    },
    Abort {
        stream: usize,
    },
    Note(Note),
}

/// Whether a payload needs a stream of chunks.
pub(crate) fn is_streamed(payload: &Outgoing<'_>) -> bool {
    payload.body.len() > MAX_INLINE || !payload.buffers.is_empty()
}

/// Writes a message's first frame, all but the stream number that ends it if the payload is streamed.
pub(crate) fn put_message(out: &mut Vec<u8>, head: &Head<'_>, payload: &Outgoing<'_>) {
    put_head(out, head);
    out.extend((payload.buffers.len() as u16).to_le_bytes());
    for words in &payload.buffers {
        out.push(words.width() as u8);
        out.extend((words.bytes().len() as u64).to_le_bytes());
    }
    out.extend((payload.body.len() as u64).to_le_bytes());
    if payload.body.len() <= MAX_INLINE {
        payload.body.read(|bytes| out.extend_from_slice(bytes));
    }
}

fn put_head(out: &mut Vec<u8>, head: &Head<'_>) {
    match head {
        Head::Request(request) => {
            out.push(REQUEST);
            out.extend(request.id.to_le_bytes());
            out.extend([request.action as u8, u8::from(request.nested)]);
            out.extend(u64::try_from(request.timeout.as_nanos()).unwrap_or(u64::MAX).to_le_bytes());
            out.extend(request.types.to_le_bytes());
            out.extend(request.object.to_le_bytes());
            out.extend((request.name.len() as u16).to_le_bytes());
            out.extend_from_slice(request.name.as_bytes());
        }
        Head::Response { id, status } => {
            out.push(RESPONSE);
            out.extend(id.to_le_bytes());
            out.push(*status as u8);
        }
    }
}

pub(crate) fn chunk_head(stream: usize, len: usize) -> [u8; CHUNK_HEAD] {
    let [a, b, c, d] = (len as u32).to_le_bytes();
    [CHUNK, stream as u8, a, b, c, d]
}

pub(crate) fn put_abort(out: &mut Vec<u8>, stream: usize) {
    out.extend([ABORT, stream as u8]);
}

pub(crate) fn put_note(out: &mut Vec<u8>, note: &Note) {
    let (kind, numbers, ranks): (u8, &[u64], Option<&[usize]>) = match note {
        Note::Cancel { id } => (CANCEL, &[*id], None),
        Note::Report { wave, activity } => (REPORT, &[*wave, *activity], None),
        Note::Probe { wave, last } => (PROBE, &[*wave, u64::from(*last)], None),
        Note::WaitsFor(ranks) => (WAITS_FOR, &[], Some(ranks)),
        Note::WhoIsLate => (WHO_IS_LATE, &[], None),
        Note::HeldUp(ranks) => (HELD_UP, &[], Some(ranks)),
        Note::Trace(trace) => return trace::put_trace(out, trace),
        Note::Traced { call, chain } => return trace::put_traced(out, *call, chain),
        Note::Reject => (REJECT, &[], None),
        Note::Goodbye => (GOODBYE, &[], None),
        Note::GiveUp => (GIVE_UP, &[], None),
        Note::ShutdownResult(ShutdownResult::Quiet { lost }) => (QUIET, &[], Some(lost)),
        Note::ShutdownResult(ShutdownResult::Late { late }) => (LATE, &[], Some(late)),
    };
    out.push(kind);
    out.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    if let Some(ranks) = ranks {
        let named = &ranks[..ranks.len().min(MAX_NAMED)];
        out.extend((named.len() as u16).to_le_bytes());
        out.extend(named.iter().flat_map(|&rank| (rank as u32).to_le_bytes()));
    }
}

/// The body of a `TooLarge` response.
pub(crate) fn encode_too_large(size: usize, limit: usize) -> Vec<u8> {
    [size as u64, limit as u64].into_iter().flat_map(u64::to_le_bytes).collect()
}

pub(crate) fn decode_too_large(body: &[u8]) -> Result<(usize, usize), Malformed> {
    let mut input = Reader(body);
    Ok((input.length()?, input.length()?))
}

/// A request that the program carries to its callee by itself.
#[derive(Debug, PartialEq)]
pub(crate) struct Carried<'a> {
    pub(crate) caller: usize,
    pub(crate) callee: usize,
    pub(crate) request: Request<'a>,
    pub(crate) args: &'a [u8],
}

impl<'a> Carried<'a> {
    pub(crate) fn encode(self) -> Vec<u8> {
        let mut out = TAG.to_le_bytes().to_vec();
        out.extend([self.caller as u32, self.callee as u32].into_iter().flat_map(u32::to_le_bytes));
        put_head(&mut out, &Head::Request(self.request));
        out.extend((self.args.len() as u64).to_le_bytes());
        out.extend_from_slice(self.args);
        out
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        if input.u64() != Ok(TAG) {
            return Err("it is not a request, or one of another version");
        }
        let (caller, callee) = (input.u32()?, input.u32()?);
        if input.u8()? != REQUEST {
            return Err("it is not a request");
        }
        let request = input.request()?;
        if request.action != Action::Call {
            return Err("it is not a plain call");
        }
        if input.length()? != input.0.len() {
            return Err("its arguments do not have their stated length");
        }
        Ok(Self { caller, callee, request, args: input.0 })
    }
}
