//! Decoding, which never panics, and allocates only for bytes that are really there.

use std::time::Duration;

use super::{
    ABORT, ACTIONS, CANCEL, CHUNK, Frame, GIVE_UP, GOODBYE, HELD_UP, Head, LATE, MAX_BUFFERS, MAX_INLINE, MAX_NAME,
    MAX_NAMED, Malformed, Note, PROBE, Part, QUIET, REJECT, REPORT, REQUEST, RESPONSE, Request, STATUSES, STREAMS,
    ShutdownResult, TRACE, TRACED, WAITS_FOR, WHO_IS_LATE,
};

/// Reads frames off the front of a piece.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn frame(&mut self) -> Result<Frame<'a>, Malformed> {
        Ok(match self.u8()? {
            REQUEST => {
                let head = Head::Request(self.request()?);
                self.message(head)?
            }
            RESPONSE => {
                let head = Head::Response { id: self.u64()?, status: self.one_of(&STATUSES, "an unknown status")? };
                self.message(head)?
            }
            CHUNK => {
                let (stream, len) = (self.stream()?, self.u32()?);
                Frame::Chunk { stream, bytes: self.bytes(len)? }
            }
            ABORT => Frame::Abort { stream: self.stream()? },
            CANCEL => Frame::Note(Note::Cancel { id: self.u64()? }),
            REPORT => Frame::Note(Note::Report { wave: self.u64()?, activity: self.u64()? }),
            PROBE => Frame::Note(Note::Probe { wave: self.u64()?, last: self.u64()? != 0 }),
            WAITS_FOR => Frame::Note(Note::WaitsFor(self.ranks()?)),
            WHO_IS_LATE => Frame::Note(Note::WhoIsLate),
            HELD_UP => Frame::Note(Note::HeldUp(self.ranks()?)),
            TRACE => Frame::Note(self.trace()?),
            TRACED => Frame::Note(self.traced()?),
            GIVE_UP => Frame::Note(Note::GiveUp),
            GOODBYE => Frame::Note(Note::Goodbye),
            QUIET => Frame::Note(Note::ShutdownResult(ShutdownResult::Quiet { lost: self.ranks()? })),
            LATE => Frame::Note(Note::ShutdownResult(ShutdownResult::Late { late: self.ranks()? })),
            REJECT => Frame::Note(Note::Reject),
            _ => return Err("an unknown kind of frame"),
        })
    }

    pub(super) fn request(&mut self) -> Result<Request<'static>, Malformed> {
        Ok(Request {
            id: self.u64()?,
            action: self.one_of(&ACTIONS, "an unknown action")?,
            nested: self.flag()?,
            timeout: Duration::from_nanos(self.u64()?),
            types: self.u64()?,
            object: self.u64()?,
            name: self.name()?.into(),
        })
    }

    pub(super) fn name(&mut self) -> Result<String, Malformed> {
        let len = self.count(MAX_NAME, "a name that is too long")?;
        // Copied before it is checked, since a faulty peer can still write to the memory that it lies in.
        String::from_utf8(self.bytes(len)?.to_vec()).map_err(|_| "a name that is not UTF-8")
    }

    pub(super) fn flag(&mut self) -> Result<bool, Malformed> {
        self.one_of(&[false, true], "an unknown flag")
    }

    fn message(&mut self, head: Head<'static>) -> Result<Frame<'a>, Malformed> {
        let count = self.count(MAX_BUFFERS, "too many buffers")?;
        let buffers = (0..count).map(|_| self.buffer()).collect::<Result<Vec<_>, _>>()?;
        let len = self.length()?;
        let body = if len <= MAX_INLINE { Ok(self.bytes(len)?) } else { Err(len) };
        Ok(match body {
            Ok(body) if buffers.is_empty() => Frame::Whole { head, body },
            _ => Frame::Start { head, body, buffers, stream: self.stream()? },
        })
    }

    fn buffer(&mut self) -> Result<Part, Malformed> {
        let part = Part { width: self.u8()?.into(), len: self.length()? };
        let whole_words = matches!(part.width, 1 | 2 | 4 | 8) && part.len > 0 && part.len.is_multiple_of(part.width);
        if whole_words { Ok(part) } else { Err("a buffer that is not made of whole numbers") }
    }

    fn ranks(&mut self) -> Result<Vec<usize>, Malformed> {
        (0..self.count(MAX_NAMED, "too many ranks")?).map(|_| self.u32()).collect()
    }

    fn stream(&mut self) -> Result<usize, Malformed> {
        Some(usize::from(self.u8()?)).filter(|&stream| stream < STREAMS).ok_or("an unknown stream")
    }

    pub(super) fn one_of<T: Copy>(&mut self, values: &[T], otherwise: Malformed) -> Result<T, Malformed> {
        values.get(usize::from(self.u8()?)).copied().ok_or(otherwise)
    }

    pub(super) fn count(&mut self, most: usize, otherwise: Malformed) -> Result<usize, Malformed> {
        Some(usize::from(u16::from_le_bytes(self.array()?))).filter(|&count| count <= most).ok_or(otherwise)
    }

    pub(super) fn length(&mut self) -> Result<usize, Malformed> {
        Ok(self.u64()?.try_into().unwrap_or(usize::MAX))
    }

    pub(super) fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    pub(super) fn u32(&mut self) -> Result<usize, Malformed> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    pub(super) fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CUT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn bytes(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(CUT)
    }
}

const CUT: Malformed = "a frame that is cut short";
