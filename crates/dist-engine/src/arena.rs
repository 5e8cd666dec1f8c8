//! The memory of `alloc`: one growing file for each rank, which the other ranks of its host map.
//!
//! No range of the file is ever used twice. So a buffer is freed without a word to the peers, and what a peer writes
//! too late can never land in another buffer.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use dist_core::ipc;
use dist_core::process::Process;
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::RwLock;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;

/// A piece of at most this size is always copied, so a buffer of it gains nothing by being shared.
pub(crate) const ALWAYS_COPIED: usize = 4096;
/// Further buffers are private. Each takes one of the process's mappings, of which Linux allows 65,530 by default.
const MOST_BUFFERS: usize = 16_384;

pub struct Arena {
    is_enabled: bool,
    file: OnceLock<Option<OwnedFd>>,
    buffers: RwLock<Buffers>,
}

#[derive(Default)]
struct Buffers {
    file_size: u64,
    by_address: BTreeMap<usize, Entry>,
}

struct Entry {
    len: usize,
    offset: u64,
    /// Addresses that no longer show the file.
    detached: Vec<Range<usize>>,
}

/// Where some bytes of this process lie in the file.
pub(crate) struct Found {
    pub offset: u64,
    /// The addresses of their buffer that share a page with them.
    pub pages: Range<usize>,
}

impl Arena {
    pub(crate) fn new(is_enabled: bool) -> Arc<Self> {
        Arc::new(Self { is_enabled, file: OnceLock::new(), buffers: RwLock::default() })
    }

    /// Whether pieces may travel by reference at all.
    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Zeros that start on a page. They are private where they cannot be shared.
    pub fn alloc(self: &Arc<Self>, len: usize) -> io::Result<SharedBytes> {
        // The kernel refuses a private mapping that could never be filled, but not a shared one.
        let private = MmapOptions::new().len(len).map_anon()?.into();
        let shared = (self.is_enabled && len > ALWAYS_COPIED).then(|| self.map_new(len)).flatten();
        let arena = shared.is_some().then(|| (Arc::clone(self), Process::current()));
        Ok(SharedBytes { map: ManuallyDrop::new(shared.unwrap_or(private)), arena })
    }

    fn map_new(&self, len: usize) -> Option<MmapRaw> {
        let file = self.file.get_or_init(|| ipc::growable_memory().ok()).as_ref()?;
        let mut buffers = Some(self.buffers.write()).filter(|buffers| buffers.by_address.len() < MOST_BUFFERS)?;
        let offset = buffers.file_size;
        let end = offset.checked_add(len.next_multiple_of(page_size()) as u64)?;
        ipc::grow_memory(file, end).ok()?;
        buffers.file_size = end;
        let map = MmapOptions::new().offset(offset).len(len).map_raw(file).ok()?;
        // SAFETY: in a child, `SharedBytes` neither shows nor unmaps its memory.
        unsafe { ipc::hide_from_children(map.as_mut_ptr(), len) }.ok()?;
        buffers.by_address.insert(map.as_ptr().addr(), Entry { len, offset, detached: Vec::new() });
        Some(map)
    }

    pub(crate) fn file(&self) -> Option<&OwnedFd> {
        self.file.get()?.as_ref()
    }

    /// Whether peers can map the byte at `address`.
    pub fn contains(&self, address: usize) -> bool {
        self.find(address..address + 1).is_some()
    }

    pub(crate) fn find(&self, addresses: Range<usize>) -> Option<Found> {
        self.file()?;
        let buffers = self.buffers.read();
        let (&start, entry) = buffers.by_address.range(..=addresses.start).next_back()?;
        let (pages, end) = (pages_of(&addresses), start + entry.len);
        let is_detached = entry.detached.iter().any(|other| other.start < pages.end && pages.start < other.end);
        let offset = entry.offset + (addresses.start - start) as u64;
        (addresses.end <= end && !is_detached).then(|| Found { offset, pages: pages.start..pages.end.min(end) })
    }

    /// Gives the pages of `addresses` a private copy of their contents, which no peer can reach.
    ///
    /// # Safety
    /// `find` has found the addresses, and the caller has all of the `pages` that it gave to itself.
    pub(crate) unsafe fn detach(&self, addresses: Range<usize>) {
        let (pages, mut buffers) = (pages_of(&addresses), self.buffers.write());
        let (start, len) = (std::ptr::with_exposed_provenance_mut::<u8>(pages.start), pages.len());
        let (access, kind) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the pages lie within one mapping, and no other code uses them while they are replaced.
        unsafe {
            let contents = std::slice::from_raw_parts(start, len).to_vec();
            if let Err(error) = mmap_anonymous(start.cast(), len, access, kind) {
                // The buffer is now either gone, or open to a peer that is out of the job.
                eprintln!("dist: cannot take a buffer back from another rank: {error}");
                std::process::abort();
            }
            start.copy_from_nonoverlapping(contents.as_ptr(), len);
        }
        if let Some((_, entry)) = buffers.by_address.range_mut(..=pages.start).next_back() {
            entry.detached.push(pages);
        }
    }
}

fn pages_of(addresses: &Range<usize>) -> Range<usize> {
    let within = page_size() - 1;
    addresses.start & !within..(addresses.end + within) & !within
}

/// A buffer from [`Arena::alloc`].
pub struct SharedBytes {
    map: ManuallyDrop<MmapRaw>,
    /// `None` if the memory is private.
    arena: Option<(Arc<Arena>, Process)>,
}

impl SharedBytes {
    #[inline]
    fn is_mapped(&self) -> bool {
        self.arena.as_ref().is_none_or(|(_, process)| process.is_current())
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        assert!(self.is_mapped(), "a forked child cannot use a buffer from `alloc`");
        self.map.as_mut_ptr()
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is there and initialised. Peers write to it only during a call that borrows it uniquely.
        unsafe { std::slice::from_raw_parts(self.start(), self.map.len()) }
    }
}

impl DerefMut for SharedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.map.len()) }
    }
}

impl Drop for SharedBytes {
    fn drop(&mut self) {
        if !self.is_mapped() {
            return;
        }
        if let Some((arena, _)) = &self.arena {
            let entry = arena.buffers.write().by_address.remove(&self.map.as_ptr().addr());
            if let (Some(Entry { len, offset, .. }), Some(file)) = (entry, arena.file()) {
                let _ = ipc::free_pages(file, offset, len.next_multiple_of(page_size()) as u64);
            }
        }
        // SAFETY: nothing uses it after this.
        unsafe { ManuallyDrop::drop(&mut self.map) };
    }
}
