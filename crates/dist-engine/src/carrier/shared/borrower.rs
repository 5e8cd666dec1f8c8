//! The receiver's side of loans: following a reference into the peer's memory.

use std::io;
use std::os::fd::OwnedFd;

use dist_core::ipc;
use dist_core::process::is_service_thread;
use memmap2::{MmapOptions, MmapRaw};

use super::super::ring::Claim;
use super::super::{Broken, Delivery, Header, Payload};
use super::{SharedMemory, Source};
use crate::copy::copy;

/// The peer's arena is mapped in windows that start this far apart, and overlap by the longest piece.
const WINDOW: u64 = 256 << 20;
/// The oldest window makes way for one more.
const MOST_WINDOWS: usize = 256;

/// The peer's arena, as far as it has been needed.
#[derive(Default)]
pub(super) struct PeerArena {
    pub(super) file: Option<OwnedFd>,
    /// The file's size when last asked. It cannot shrink.
    size: u64,
    /// Each with its offset.
    windows: Vec<(u64, MmapRaw)>,
}

impl PeerArena {
    /// Gives `None` if the bytes cannot be mapped.
    fn locate(&mut self, offset: u64, len: usize, max_piece: usize) -> Result<Option<*mut u8>, Broken> {
        let Some(file) = &self.file else { return Ok(None) };
        let end = offset.saturating_add(len as u64);
        if end > self.size {
            let Ok(about) = rustix::fs::fstat(file) else { return Ok(None) };
            if !ipc::cannot_shrink(file) {
                return Err(Broken::Garbled("its shared memory is not sealed"));
            }
            self.size = about.st_size as u64;
        }
        if end > self.size || len > max_piece {
            return Err(Broken::Garbled("it lent memory that it does not have"));
        }
        let start = offset - offset % WINDOW;
        let at = |map: &MmapRaw| map.as_mut_ptr().wrapping_add((offset - start) as usize);
        if let Some((_, map)) = self.windows.iter().rfind(|(other, _)| *other == start) {
            return Ok(Some(at(map)));
        }
        if self.windows.len() == MOST_WINDOWS {
            self.windows.remove(0);
        }
        let Ok(map) = MmapOptions::new().offset(start).len(WINDOW as usize + max_piece).map_raw(file) else {
            return Ok(None);
        };
        // SAFETY: a forked child neither uses nor drops a rank's links.
        let _ = unsafe { ipc::hide_from_children(map.as_mut_ptr(), map.len()) };
        Ok(Some(at(&self.windows.push_mut((start, map)).1)))
    }
}

/// What is to become of a payload.
pub(super) enum Target<'a> {
    Closure(&'a mut dyn FnMut(Payload<'_>)),
    Buffer(&'a mut [u8]),
}

impl SharedMemory {
    /// Delivers the loan that `peek` has just given.
    #[inline(never)]
    pub(super) fn borrow(&mut self, header: Header, target: Target<'_>) -> Result<Delivery, Broken> {
        let source = match self.ring.claim() {
            Claim::Lost => return Ok(Delivery::NotYet),
            Claim::Spent => return self.release(false),
            Claim::Granted(reference) => Source::decode(reference, header)?,
        };
        let is_read = match source {
            _ if !self.arena.is_enabled() => false,
            Source::Arena { offset, is_writable } => {
                self.read_arena(offset, header.len as usize, is_writable, target)?
            }
            // The read may wait for the peer's disk, and heartbeats must not.
            Source::Process { .. } if is_service_thread() => return self.refuse(false),
            Source::Process { address, token } => self.read_process(address, token, target),
        };
        if is_read { self.release(true) } else { self.refuse(true) }
    }

    fn refuse(&mut self, is_for_ever: bool) -> Result<Delivery, Broken> {
        let Some(ring) = self.ring.refuse(is_for_ever) else { return self.release(false) };
        self.ring_if(ring);
        Ok(Delivery::NotYet)
    }

    fn release(&mut self, is_read: bool) -> Result<Delivery, Broken> {
        let (has_stood, ring) = self.ring.release()?;
        self.ring_if(ring);
        Ok(if has_stood && is_read { Delivery::ByReference } else { Delivery::Revoked })
    }

    fn read_arena(&mut self, offset: u64, len: usize, is_writable: bool, target: Target<'_>) -> Result<bool, Broken> {
        if self.peer_arena.file.is_none() {
            // The descriptor was sent before the loan. The rings in front of it may have been meant for a sleeper.
            while self.peer_arena.file.is_none() && matches!(self.hear_doorbell(), Ok(Some(1..))) {}
            self.doorbell.wake();
        }
        let Some(start) = self.peer_arena.locate(offset, len, self.ring.max_piece())? else { return Ok(false) };
        // SAFETY: the range is mapped and within the file. The peer leaves it alone while the loan stands; if it
        // revokes the loan meanwhile, any bits are valid, and `borrow` reports that they are worthless.
        let bytes = unsafe {
            match is_writable {
                true => Payload::Writable(std::slice::from_raw_parts_mut(start, len)),
                false => Payload::ReadOnly(std::slice::from_raw_parts(start, len)),
            }
        };
        match target {
            Target::Closure(take) => take(bytes),
            Target::Buffer(buffer) => copy(&bytes, buffer),
        }
        Ok(true)
    }

    fn read_process(&mut self, address: u64, [token_address, token]: [u64; 2], target: Target<'_>) -> bool {
        let Some(process) = self.peer_process.filter(|_| ipc::survives_reading()) else { return false };
        let read = |into: &mut [u8]| {
            let mut found = [0; 8];
            ipc::read_process(process, [(token_address, &mut found), (address, into)]).is_ok()
                && found == token.to_ne_bytes()
        };
        match target {
            Target::Buffer(buffer) => read(buffer),
            Target::Closure(take) => {
                self.ring.with_block(|block| read(block).then(|| take(Payload::ReadOnly(block)))).is_some()
            }
        }
    }

    /// Why this rank cannot read the peer's plain buffers, if it cannot.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if !self.arena.is_enabled() {
            return Some("DIST_SINGLE_COPY is 0".into());
        }
        let Some(process) = self.peer_process else { return Some("the ranks are in different PID namespaces".into()) };
        // The kernel checks for permission before it finds that nothing is at this address.
        let error = match ipc::survives_reading() {
            true => ipc::read_process(process, [(0, &mut [0])]).err()?,
            false => io::ErrorKind::PermissionDenied.into(),
        };
        (error.raw_os_error() != Some(libc::EFAULT)).then(|| ipc::why_unreadable(&error))
    }
}
