//! Frames over a byte pipe: 24 little-endian bytes (channel, tag, credit, length), padding, then the payload.

use std::io::IoSlice;

use super::pipe::{Pipe, ready};
use super::{Broken, Header, MAX_PARTS};
use crate::copy::copy;

/// The kernel's copies have the slow case that `crate::copy` describes. A socket's buffer often starts on a page, and a
/// large allocation 16 bytes into one. So the header is padded, and frames are read to a little way into `input`.
const HEADER: usize = 96;
const SKEW: usize = 128;
/// How much is read while the next frame is unknown: a small frame in one call, but little of a large one, which is
/// better read to where it belongs.
const READ_AHEAD: usize = 8 * 1024;
/// A frame up to this size is joined and leaves by a plain write, which is quicker than a vectored one.
const JOINED: usize = 1024;
/// How often `copy_to` finds nothing in the middle of a frame before it falls back to the stream's own buffer.
const RETRIES: usize = 32;

pub struct Stream {
    pipe: Box<dyn Pipe>,
    max_payload: usize,
    /// `input[start..end]` has been read and not consumed.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// `output[written..]` is the end of a frame that the pipe took only in part.
    output: Vec<u8>,
    written: usize,
    frees_buffers: bool,
    sent: u32,
    consumed: u32,
}

impl Stream {
    pub fn new(pipe: Box<dyn Pipe>, max_payload: usize) -> Self {
        Self {
            pipe,
            max_payload,
            input: Vec::new(),
            start: 0,
            end: 0,
            output: Vec::new(),
            written: 0,
            frees_buffers: false,
            sent: 0,
            consumed: 0,
        }
    }

    /// A stream that holds a buffer for a large frame only while it has such a frame.
    pub(crate) fn freeing_buffers(self) -> Self {
        Self { frees_buffers: true, ..self }
    }

    pub(super) fn pipe(&self) -> &dyn Pipe {
        &*self.pipe
    }

    pub(super) fn frames(&self) -> [u32; 2] {
        [self.sent, self.consumed]
    }

    #[inline]
    pub(super) fn send(&mut self, header: Header, parts: &[&[u8]]) -> bool {
        let is_taken = self.take_frame(header, parts);
        self.sent = self.sent.wrapping_add(is_taken.into());
        is_taken
    }

    fn take_frame(&mut self, header: Header, parts: &[&[u8]]) -> bool {
        if !self.flush() {
            return false;
        }
        let encoded = encode(header);
        let total = HEADER + header.len as usize;
        let mut skip = 0;
        if total > JOINED {
            let mut slices = [IoSlice::new(&encoded); MAX_PARTS + 1];
            for (slice, part) in slices[1..].iter_mut().zip(parts) {
                *slice = IoSlice::new(part);
            }
            skip = self.write(&slices[..=parts.len()]);
            if skip == 0 {
                return false;
            } else if skip >= total {
                return true;
            }
        }
        self.output.reserve(HEADER + self.max_payload.min(if total > JOINED { usize::MAX } else { JOINED }));
        for part in [&encoded[..]].iter().chain(parts) {
            self.output.extend_from_slice(part.get(skip..).unwrap_or_default());
            skip = skip.saturating_sub(part.len());
        }
        self.flush();
        true
    }

    pub(super) fn flush(&mut self) -> bool {
        while self.written < self.output.len() {
            match self.write(&[IoSlice::new(&self.output[self.written..])]) {
                0 => return false,
                count => self.written += count,
            }
        }
        self.output.clear();
        self.written = 0;
        if self.frees_buffers {
            self.output = Vec::new();
        }
        true
    }

    /// A failed write counts as not ready. Reading meets the same failure, but only after the peer's last frames.
    fn write(&self, slices: &[IoSlice<'_>]) -> usize {
        self.pipe.try_write(slices).unwrap_or(0)
    }

    pub(super) fn peek(&mut self) -> Result<Option<Header>, Broken> {
        if !self.fill(HEADER, READ_AHEAD)? {
            return Ok(None);
        }
        let header = decode(&self.input[self.start..]);
        if header.len as usize > self.max_payload {
            return Err(Broken::Garbled("a frame is too long"));
        }
        Ok(Some(header))
    }

    pub(super) fn lend(&mut self, header: Header, take: impl FnOnce(&[u8])) -> Result<bool, Broken> {
        let total = HEADER + header.len as usize;
        if !self.fill(total, total + HEADER)? {
            return Ok(false);
        }
        take(&self.input[self.start + HEADER..self.start + total]);
        (self.start, self.consumed) = (self.start + total, self.consumed.wrapping_add(1));
        if self.frees_buffers && self.input.len() > SKEW + READ_AHEAD {
            self.input = self.input[self.start..self.end].to_vec();
            (self.start, self.end) = (0, self.input.len());
        }
        Ok(true)
    }

    pub(super) fn copy_to(&mut self, dst: &mut [u8]) -> Result<bool, Broken> {
        let total = HEADER + dst.len();
        let held = (self.end - self.start).min(total) - HEADER;
        if held > READ_AHEAD || held == dst.len() {
            let header = Header { len: dst.len() as u32, ..Header::default() };
            return self.lend(header, |bytes| copy(bytes, dst));
        }
        dst[..held].copy_from_slice(&self.input[self.start + HEADER..][..held]);
        let (mut filled, mut retries) = (held, RETRIES);
        while filled < dst.len() && retries > 0 {
            match read(&*self.pipe, &mut dst[filled..])? {
                0 => retries -= 1,
                count => filled += count,
            }
        }
        if filled == dst.len() {
            (self.start, self.consumed) = (self.end, self.consumed.wrapping_add(1));
            return Ok(true);
        }
        // Another thread may read the rest, so what has come goes back into the stream's own buffer.
        self.make_room(total + HEADER);
        self.input[self.end..][..filled - held].copy_from_slice(&dst[held..filled]);
        self.end += filled - held;
        Ok(false)
    }

    /// Reads until `needed` bytes are held, and not beyond `wanted`.
    fn fill(&mut self, needed: usize, wanted: usize) -> Result<bool, Broken> {
        while self.end - self.start < needed {
            self.make_room(wanted);
            match read(&*self.pipe, &mut self.input[self.end..self.start + wanted])? {
                0 => return Ok(false),
                count => self.end += count,
            }
        }
        Ok(true)
    }

    fn make_room(&mut self, wanted: usize) {
        if self.input.len() < SKEW + wanted {
            // It grows twice at most, so that later frames never allocate.
            let size =
                if wanted <= READ_AHEAD || self.frees_buffers { READ_AHEAD } else { self.max_payload + 2 * HEADER };
            self.input.resize(SKEW + size.max(wanted), 0);
        }
        if self.start != SKEW {
            self.input.copy_within(self.start..self.end, SKEW);
            (self.start, self.end) = (SKEW, SKEW + self.end - self.start);
        }
    }
}

/// Gives 0 if there is nothing yet.
fn read(pipe: &dyn Pipe, buffer: &mut [u8]) -> Result<usize, Broken> {
    match ready(pipe.try_read(buffer)) {
        Ok(None) => Ok(0),
        Ok(Some(0)) => Err(Broken::Closed),
        Ok(Some(count)) => Ok(count.min(buffer.len())),
        Err(error) => Err(Broken::Io(error.kind())),
    }
}

fn encode(header: Header) -> [u8; HEADER] {
    let mut bytes = [0; HEADER];
    bytes[..8].copy_from_slice(&header.channel.to_le_bytes());
    bytes[8..16].copy_from_slice(&header.tag.to_le_bytes());
    bytes[16..20].copy_from_slice(&header.credit.to_le_bytes());
    bytes[20..24].copy_from_slice(&header.len.to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Header {
    let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
    Header { channel: word(0), tag: word(1), credit: word(2) as u32, len: (word(2) >> 32) as u32 }
}

#[cfg(all(test, not(loom)))]
#[path = "stream_tests.rs"]
mod tests;
