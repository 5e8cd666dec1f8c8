//! Puts the messages from one peer together again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use dist_core::process::clock;

use super::payload::{Payload, Spare, Words, allocate};
use super::wire::{Frame, Head, MAX_INLINE, Malformed, Note, Part, Reader, Status, TAG};
use crate::RpcError;

/// Something that a peer did.
#[derive(Debug)]
pub(crate) enum Event {
    Message(Head<'static>, Result<Payload, Refusal>),
    Note(Note),
    /// Nothing more will come from this peer.
    Gone(RpcError),
}

/// Why a message has no payload.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Refusal {
    TooLarge { size: usize },
    OutOfMemory { size: usize },
    Aborted,
}

pub(crate) struct Inbox {
    max_message: usize,
    spare: Arc<Spare>,
    streams: Vec<Stream>,
}

struct Stream {
    number: usize,
    started: Instant,
    /// The parts that are still to come, the first less what has come of it.
    missing: VecDeque<Part>,
    /// `None` if the message was refused, and its chunks are skipped.
    message: Option<Assembly>,
}

struct Assembly {
    head: Head<'static>,
    /// The body, then the buffers.
    parts: Vec<Words>,
}

impl Inbox {
    pub(crate) fn new(max_message: usize, spare: Arc<Spare>) -> Self {
        Self { max_message, spare, streams: Vec::new() }
    }

    /// Takes in one piece. After an error, the peer's later pieces cannot be understood.
    pub(crate) fn accept(&mut self, tag: u64, piece: &[u8], mut emit: impl FnMut(Event)) -> Result<(), Malformed> {
        if tag != TAG {
            return Err("a piece of another protocol or version");
        }
        let mut input = Reader(piece);
        while !input.0.is_empty() {
            let event = match input.frame()? {
                Frame::Whole { head, body } => {
                    let payload =
                        self.admit(&head, body.len()).map(|()| Payload { body: body.into(), buffers: vec![] });
                    Some(Event::Message(head, payload))
                }
                Frame::Start { head, body, buffers, stream } => self.start(head, body, buffers, stream)?,
                Frame::Chunk { stream, bytes } => self.chunk(stream, bytes)?,
                Frame::Abort { stream } => {
                    let stream = self.streams.swap_remove(self.find(stream)?);
                    stream.message.map(|message| Event::Message(message.head, Err(Refusal::Aborted)))
                }
                Frame::Note(Note::Reject) => return Err("it could not understand what this rank sent"),
                Frame::Note(note) => Some(Event::Note(note)),
            };
            event.map(&mut emit);
        }
        Ok(())
    }

    fn admit(&self, head: &Head<'_>, size: usize) -> Result<(), Refusal> {
        // However low the limit, an error's text gets through.
        let is_error = matches!(head, Head::Response { status, .. } if *status != Status::Ok);
        let limit = if is_error { self.max_message.max(MAX_INLINE) } else { self.max_message };
        if size <= limit { Ok(()) } else { Err(Refusal::TooLarge { size }) }
    }

    fn start(
        &mut self,
        head: Head<'static>,
        body: Result<&[u8], usize>,
        buffers: Vec<Part>,
        number: usize,
    ) -> Result<Option<Event>, Malformed> {
        if self.find(number).is_ok() {
            return Err("a second message on a stream that is in use");
        }
        let streamed_body = body.err().map(|len| Part { width: 1, len });
        let missing: VecDeque<Part> = streamed_body.into_iter().chain(buffers).collect();
        let size = missing.iter().fold(body.map_or(0, <[u8]>::len), |size, part| size.saturating_add(part.len));
        let parts = self.admit(&head, size).and_then(|()| {
            let body = match (body, &head) {
                (Ok(inline), _) => Some(inline.to_vec()),
                (Err(len), Head::Request(_)) => self.spare.take(len).or_else(|| allocate(len)),
                (Err(len), Head::Response { .. }) => allocate(len),
            };
            let buffers = missing.iter().skip(streamed_body.iter().len());
            let buffers = buffers.map(|part| Words::with_capacity(part.width, part.len));
            [body.map(Words::One)]
                .into_iter()
                .chain(buffers)
                .collect::<Option<Vec<_>>>()
                .ok_or(Refusal::OutOfMemory { size })
        });
        let (message, event) = match parts {
            Ok(parts) => (Some(Assembly { head, parts }), None),
            Err(refusal) => (None, Some(Event::Message(head, Err(refusal)))),
        };
        self.streams.push(Stream { number, started: clock::now(), missing, message });
        Ok(event)
    }

    fn chunk(&mut self, number: usize, bytes: &[u8]) -> Result<Option<Event>, Malformed> {
        let index = self.find(number)?;
        let stream = &mut self.streams[index];
        let to_come = stream.missing.len();
        let part = &mut stream.missing[0];
        if bytes.len() > part.len || !bytes.len().is_multiple_of(part.width) {
            return Err("a chunk that does not fit its message");
        }
        if let Some(Assembly { parts, .. }) = &mut stream.message {
            let filling = parts.len() - to_come;
            parts[filling].extend(bytes);
        }
        part.len -= bytes.len();
        if part.len == 0 {
            stream.missing.pop_front();
        }
        Ok(if stream.missing.is_empty() { self.streams.swap_remove(index).finish() } else { None })
    }

    fn find(&self, number: usize) -> Result<usize, Malformed> {
        self.streams.iter().position(|stream| stream.number == number).ok_or("a stream that was never started")
    }
}

impl Stream {
    fn finish(self) -> Option<Event> {
        let Assembly { mut head, parts } = self.message?;
        if let Head::Request(request) = &mut head {
            request.timeout = request.timeout.saturating_sub(clock::since(self.started));
        }
        let mut parts = parts.into_iter();
        let Some(Words::One(body)) = parts.next() else { unreachable!("the first part is the body") };
        Some(Event::Message(head, Ok(Payload { body, buffers: parts.map(Arc::new).collect() })))
    }
}
