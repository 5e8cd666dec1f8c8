//! The bytes of arguments and results: a body, and buffers that travel beside it without being copied into it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::borrowed_arguments::Loan;

/// Numbers of one width, allocated so that they can become a `Vec` of any type of that width.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Words {
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
}

impl Words {
    /// Room for `bytes` bytes, or `None` if there is no such width or not that much memory.
    pub(crate) fn with_capacity(width: usize, bytes: usize) -> Option<Self> {
        match width {
            1 => allocate(bytes).map(Self::One),
            2 => allocate(bytes / 2).map(Self::Two),
            4 => allocate(bytes / 4).map(Self::Four),
            8 => allocate(bytes / 8).map(Self::Eight),
            _ => None,
        }
    }

    pub(crate) fn width(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Two(_) => 2,
            Self::Four(_) => 4,
            Self::Eight(_) => 8,
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::One(words) => words,
            Self::Two(words) => bytemuck::cast_slice(words),
            Self::Four(words) => bytemuck::cast_slice(words),
            Self::Eight(words) => bytemuck::cast_slice(words),
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::One(words) => words,
            Self::Two(words) => bytemuck::cast_slice_mut(words),
            Self::Four(words) => bytemuck::cast_slice_mut(words),
            Self::Eight(words) => bytemuck::cast_slice_mut(words),
        }
    }

    /// Appends the whole words in `bytes`, which may have any alignment.
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        match self {
            Self::One(words) => dist_engine::append(words, bytes),
            Self::Two(words) => words.extend(bytes.as_chunks().0.iter().map(|&word| u16::from_ne_bytes(word))),
            Self::Four(words) => words.extend(bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word))),
            Self::Eight(words) => words.extend(bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word))),
        }
    }
}

/// An empty vector that is about to be filled with `len` items.
pub(super) fn allocate<T>(len: usize) -> Option<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).ok()?;
    #[cfg(target_os = "linux")]
    super::linux::prefer_huge_pages(items.spare_capacity_mut());
    Some(items)
}

fn copy(bytes: &[u8]) -> Vec<u8> {
    let mut copy = allocate(bytes.len()).unwrap_or_default();
    copy.extend_from_slice(bytes);
    copy
}

/// The memory of the last large request, for the next one. Fresh pages cost more to get than to fill.
#[derive(Default)]
pub(crate) struct Spare(Mutex<Vec<u8>>);

impl Spare {
    pub(crate) fn put(&self, mut memory: Vec<u8>) {
        // The allocator serves smaller ones well, and larger ones are too much to hold on to.
        if (128 << 10..=32 << 20).contains(&memory.capacity()) {
            memory.clear();
            std::mem::swap(&mut *self.0.lock(), &mut memory);
        }
    }

    /// An empty vector with room for `len` bytes, and for at most twice that.
    pub(super) fn take(&self, len: usize) -> Option<Vec<u8>> {
        let mut memory = self.0.lock();
        (memory.capacity() / 2..=memory.capacity()).contains(&len).then(|| std::mem::take(&mut *memory))
    }
}

/// A payload that has arrived.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Payload {
    pub(crate) body: Vec<u8>,
    pub(crate) buffers: Vec<Arc<Words>>,
}

/// A payload to be sent.
#[derive(Debug, Clone)]
pub(crate) struct Outgoing<'a> {
    pub(crate) body: Body<'a>,
    pub(crate) buffers: Vec<Arc<Words>>,
}

#[derive(Debug, Clone)]
pub(crate) enum Body<'a> {
    Borrowed(&'a [u8]),
    Owned(Vec<u8>),
    Shared(Arc<Words>),
    Lent(Loan),
}

impl Body<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Owned(bytes) => bytes.len(),
            Self::Shared(words) => words.bytes().len(),
            Self::Lent(loan) => loan.len(),
        }
    }

    /// Reads the bytes, or gives `None` if they were lent and have been taken back.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        match self {
            Self::Borrowed(bytes) => Some(read(bytes)),
            Self::Owned(bytes) => Some(read(bytes)),
            Self::Shared(words) => Some(read(words.bytes())),
            Self::Lent(loan) => loan.read(read),
        }
    }

    /// Copies the bytes only if they are borrowed.
    pub(crate) fn into_static(self) -> Body<'static> {
        match self {
            Self::Borrowed(bytes) => Body::Owned(copy(bytes)),
            Self::Owned(bytes) => Body::Owned(bytes),
            Self::Shared(words) => Body::Shared(words),
            Self::Lent(loan) => Body::Lent(loan),
        }
    }

    fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Owned(bytes) => bytes,
            other => other.read(copy).unwrap_or_default(),
        }
    }
}

impl<'a> From<Body<'a>> for Outgoing<'a> {
    fn from(body: Body<'a>) -> Self {
        Self { body, buffers: Vec::new() }
    }
}

impl From<Vec<u8>> for Outgoing<'_> {
    fn from(body: Vec<u8>) -> Self {
        Body::Owned(body).into()
    }
}

impl Outgoing<'_> {
    pub(crate) fn len(&self) -> usize {
        self.body.len() + self.buffers.iter().map(|words| words.bytes().len()).sum::<usize>()
    }

    pub(crate) fn into_static(self) -> Outgoing<'static> {
        Outgoing { body: self.body.into_static(), buffers: self.buffers }
    }

    /// The same payload in a form that is cheap to clone.
    pub(crate) fn share(self) -> Self {
        match self.body {
            Body::Borrowed(_) | Body::Owned(_) => {
                Self { body: Body::Shared(Arc::new(Words::One(self.body.into_vec()))), buffers: self.buffers }
            }
            Body::Shared(_) | Body::Lent(_) => self,
        }
    }

    /// The payload as it would arrive, for a rank that calls itself.
    pub(crate) fn into_payload(self) -> Payload {
        Payload { body: self.body.into_vec(), buffers: self.buffers }
    }
}
