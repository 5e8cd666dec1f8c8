//! What waits to go to one peer.
//!
//! Small frames are packed into pieces and leave first. Large messages take turns, a chunk each, so that none holds up
//! another.

use std::collections::VecDeque;

use super::payload::{Body, Outgoing};
use super::wire::{self, CHUNK_HEAD, Head, MAX_INLINE, Note, STREAMS};

pub(crate) struct Outbox {
    max_piece: usize,
    /// Full pieces, which leave before `open`.
    packed: VecDeque<Vec<u8>>,
    /// The piece that frames are being added to.
    open: Vec<u8>,
    /// Streams whose first frame is written, with their numbers, in the order of their turns.
    active: VecDeque<(usize, Stream)>,
    waiting: VecDeque<Stream>,
    streamed_replies: usize,
}

struct Stream {
    /// The call, if this is a request.
    request: Option<u64>,
    first_frame: Vec<u8>,
    parts: VecDeque<Body<'static>>,
    /// How much of the first part has left.
    sent: usize,
}

impl Outbox {
    pub(crate) fn new(max_piece: usize) -> Self {
        Self {
            max_piece,
            packed: VecDeque::new(),
            open: Vec::new(),
            active: VecDeque::new(),
            waiting: VecDeque::new(),
            streamed_replies: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.packed.is_empty() && self.active.is_empty()
    }

    /// The bytes of large replies that have yet to leave.
    pub(crate) fn streamed_replies(&self) -> usize {
        self.streamed_replies
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.max_piece);
    }

    pub(crate) fn push(&mut self, head: &Head<'_>, payload: Outgoing<'_>) {
        if !wire::is_streamed(&payload) {
            return self.add_frame(|out| wire::put_message(out, head, &payload));
        }
        let mut first_frame = Vec::new();
        wire::put_message(&mut first_frame, head, &payload);
        let body = (payload.body.len() > MAX_INLINE).then(|| payload.body.into_static());
        let parts: VecDeque<_> = body.into_iter().chain(payload.buffers.into_iter().map(Body::Shared)).collect();
        let request = match head {
            Head::Request(request) => Some(request.id),
            Head::Response { .. } => {
                self.streamed_replies += parts.iter().map(Body::len).sum::<usize>();
                None
            }
        };
        self.waiting.push_back(Stream { request, first_frame, parts, sent: 0 });
        self.start_streams();
    }

    pub(crate) fn push_note(&mut self, note: &Note) {
        // A cancellation would overtake its own request if that is still being sent, so it ends the stream instead.
        if let Note::Cancel { id } = note {
            let mut streams = self.active.iter_mut().map(|(_, stream)| stream).chain(&mut self.waiting);
            if let Some(stream) = streams.find(|stream| stream.request == Some(*id)) {
                return stream.parts.clear();
            }
        }
        self.add_frame(|out| wire::put_note(out, note));
    }

    /// Offers the next piece to `send`, and tells whether it was taken.
    pub(crate) fn send_one<E>(&mut self, mut send: impl FnMut(&[&[u8]]) -> Result<bool, E>) -> Result<bool, E> {
        if let Some(piece) = self.packed.front() {
            return Ok(send(&[piece])? && self.packed.pop_front().is_some());
        }
        // Chunks hold whole words of any width, and ride along with the small frames.
        let room = (self.max_piece - self.open.len()).saturating_sub(CHUNK_HEAD) / 8 * 8;
        let Some((number, stream)) = self.active.front_mut().filter(|_| room > 0) else {
            let taken = !self.open.is_empty() && send(&[&self.open])?;
            if taken {
                self.open.clear();
            }
            return Ok(taken);
        };
        let number = *number;
        let offer = |part: &[u8]| {
            let chunk = &part[stream.sent..part.len().min(stream.sent + room)];
            let taken = send(&[&self.open, &wire::chunk_head(number, chunk.len()), chunk])?;
            Ok(taken.then_some((chunk.len(), part.len())))
        };
        match stream.parts.front().and_then(|part| part.read(offer)).transpose()? {
            Some(None) => return Ok(false),
            Some(Some((len, part_len))) => {
                self.open.clear();
                stream.sent += len;
                if stream.request.is_none() {
                    self.streamed_replies -= len;
                }
                if stream.sent == part_len {
                    stream.parts.pop_front();
                    stream.sent = 0;
                }
                if !stream.parts.is_empty() {
                    self.active.rotate_left(1);
                    return Ok(true);
                }
            }
            // The call was cancelled, or what was lent has been taken back.
            None => {
                if stream.request.is_none() {
                    self.streamed_replies -= stream.parts.iter().map(Body::len).sum::<usize>() - stream.sent;
                }
                self.add_frame(|out| wire::put_abort(out, number))
            }
        }
        self.active.pop_front();
        self.start_streams();
        Ok(true)
    }

    fn start_streams(&mut self) {
        while let Some(number) = (0..STREAMS).find(|number| self.active.iter().all(|(used, _)| used != number))
            && let Some(mut stream) = self.waiting.pop_front()
        {
            self.add_frame(|out| {
                out.append(&mut stream.first_frame);
                out.push(number as u8);
            });
            self.active.push_back((number, stream));
        }
    }

    fn add_frame(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.open.len();
        write(&mut self.open);
        if self.open.len() > self.max_piece {
            let frame = self.open.split_off(start);
            self.packed.push_back(std::mem::replace(&mut self.open, frame));
        }
    }
}
