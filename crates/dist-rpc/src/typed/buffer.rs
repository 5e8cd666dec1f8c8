//! Numbers that cross a call without being encoded.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut, cast_vec};
use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde::ser::{Serialize, Serializer};

use crate::link::Words;
use crate::link::wire::MAX_BUFFERS;

/// A smaller buffer is cheaper to copy into the body than to send beside it.
const MIN_ATTACHED: usize = 4 << 10;

/// A vector of bytes or numbers that typed calls pass without extra copies, anywhere inside an argument or a result.
///
/// It is sent straight from its memory and received straight into a new one, where a `Vec<T>` is copied once
/// more. Clones share their memory until one is written to. `T` is any plain number of 1, 2, 4 or 8 bytes, the
/// `half` crate's included.
///
/// ```
/// let mut weights = dist_rpc::RpcBuffer::from(vec![1.0_f32; 1 << 20]);
/// let snapshot = weights.clone(); // shares the memory
/// weights[0] = 2.0; // copies it, since it is shared
/// assert_eq!((snapshot[0], weights.into_vec()[0]), (1.0, 2.0));
/// ```
#[derive(Clone)]
pub struct RpcBuffer<T> {
    words: Arc<Words>,
    number: PhantomData<T>,
}

impl<T: Pod> RpcBuffer<T> {
    /// The numbers as a `Vec`, without a copy unless a clone shares them.
    pub fn into_vec(self) -> Vec<T> {
        match Arc::unwrap_or_clone(self.words) {
            Words::One(words) => cast_vec(words),
            Words::Two(words) => cast_vec(words),
            Words::Four(words) => cast_vec(words),
            Words::Eight(words) => cast_vec(words),
        }
    }

    fn from_words(words: Arc<Words>) -> Option<Self> {
        (words.width() == width::<T>()).then_some(Self { words, number: PhantomData })
    }
}

const fn width<T>() -> usize {
    const {
        let is_number = matches!(size_of::<T>(), 1 | 2 | 4 | 8) && size_of::<T>() == align_of::<T>();
        assert!(is_number, "an RpcBuffer holds plain numbers of 1, 2, 4 or 8 bytes");
        size_of::<T>()
    }
}

impl<T: Pod> From<Vec<T>> for RpcBuffer<T> {
    fn from(numbers: Vec<T>) -> Self {
        let words = match width::<T>() {
            1 => Words::One(cast_vec(numbers)),
            2 => Words::Two(cast_vec(numbers)),
            4 => Words::Four(cast_vec(numbers)),
            _ => Words::Eight(cast_vec(numbers)),
        };
        Self { words: Arc::new(words), number: PhantomData }
    }
}

impl<T: Pod> FromIterator<T> for RpcBuffer<T> {
    fn from_iter<I: IntoIterator<Item = T>>(numbers: I) -> Self {
        Vec::from_iter(numbers).into()
    }
}

impl<T: Pod> Default for RpcBuffer<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T: Pod> Deref for RpcBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_slice(self.words.bytes())
    }
}

impl<T: Pod> DerefMut for RpcBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(Arc::make_mut(&mut self.words).bytes_mut())
    }
}

impl<T: Pod + PartialEq> PartialEq for RpcBuffer<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for RpcBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

thread_local! {
    /// The buffers beside the body that this thread is encoding or decoding. Serde has no other way to pass them.
    static ATTACHED: RefCell<Option<Vec<Arc<Words>>>> = const { RefCell::new(None) };
}

thread_local! {
    /// While a value is only being measured, the bytes of the copies that would be attached.
    static NOT_COPIED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `work`, and gives the bytes of all that it would attach.
pub(super) fn measure_attached<R>(work: impl FnOnce() -> R) -> (R, usize) {
    struct Restore(Option<usize>);
    impl Drop for Restore {
        fn drop(&mut self) {
            NOT_COPIED.set(self.0);
        }
    }
    let _restore = Restore(NOT_COPIED.replace(Some(0)));
    let (outcome, buffers) = with_attached(Vec::new(), work);
    (outcome, NOT_COPIED.get().unwrap_or(0) + buffers.iter().map(|words| words.bytes().len()).sum::<usize>())
}

/// Attaches a copy of `numbers` if they are worth it, and tells whether they need not be written to the body.
pub(super) fn attach_copy<T: Pod>(numbers: &[T]) -> bool {
    let bytes = cast_slice::<T, u8>(numbers);
    bytes.len() >= MIN_ATTACHED
        && ATTACHED.with_borrow_mut(|attached| {
            // With nothing to attach to, only the shape is being taken.
            let Some(attached) = attached else { return true };
            let copied = NOT_COPIED.get().map_or(bytes, |_| &[]);
            let Some(mut words) =
                Words::with_capacity(width::<T>(), copied.len()).filter(|_| attached.len() < MAX_BUFFERS)
            else {
                return false;
            };
            words.extend(copied);
            attached.push(Arc::new(words));
            NOT_COPIED.set(NOT_COPIED.get().map(|sum| sum + bytes.len()));
            true
        })
}

pub(super) fn take_attached<T: Pod>() -> Option<RpcBuffer<T>> {
    ATTACHED.with_borrow_mut(|attached| attached.as_mut()?.pop()).and_then(RpcBuffer::from_words)
}

/// Runs `work` with `buffers` attached, and gives back those that are attached afterwards.
///
/// Meanwhile an `RpcBuffer` is serialized as `true` and no bytes if it is attached, and else as `false` and its bytes.
/// Deserializing takes attached buffers from the end.
pub(super) fn with_attached<R>(buffers: Vec<Arc<Words>>, work: impl FnOnce() -> R) -> (R, Vec<Arc<Words>>) {
    struct Restore(Option<Vec<Arc<Words>>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ATTACHED.set(self.0.take());
        }
    }
    let _restore = Restore(ATTACHED.replace(Some(buffers)));
    (work(), ATTACHED.take().unwrap_or_default())
}

struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<T: Pod> Serialize for RpcBuffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = self.words.bytes();
        let attached = ATTACHED.with_borrow_mut(|attached| {
            let room = attached.as_mut().filter(|attached| bytes.len() >= MIN_ATTACHED && attached.len() < MAX_BUFFERS);
            room.map(|attached| attached.push(Arc::clone(&self.words))).is_some()
        });
        // The name puts the type of the numbers into the shape.
        serializer.serialize_newtype_struct(number_name::<T>(), &(attached, Bytes(if attached { &[] } else { bytes })))
    }
}

fn number_name<T>() -> &'static str {
    type_name::<T>().rsplit(':').next().unwrap_or_default()
}

impl<'de, T: Pod> Deserialize<'de> for RpcBuffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (attached, Numbers(inline)) = <(bool, Numbers<T>)>::deserialize(deserializer)?;
        if !attached {
            return Ok(inline.into());
        }
        take_attached().ok_or_else(|| de::Error::custom("a buffer is missing"))
    }
}

/// Numbers that were serialized as bytes, and their own visitor.
struct Numbers<T>(Vec<T>);

impl<'de, T: Pod> Deserialize<'de> for Numbers<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self(Vec::new()))
    }
}

impl<'de, T: Pod> Visitor<'de> for Numbers<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the bytes of a buffer of {}", number_name::<T>())
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self, E> {
        if !bytes.len().is_multiple_of(width::<T>()) {
            return Err(E::invalid_length(bytes.len(), &self));
        }
        Ok(Self(bytemuck::pod_collect_to_vec(bytes)))
    }

    /// Text formats write bytes as a list.
    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        self.visit_bytes(&Vec::deserialize(de::value::SeqAccessDeserializer::new(items))?)
    }
}
