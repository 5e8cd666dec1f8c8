//! The encoding of every message that is not on the fast path: postcard, behind its length where it is in a stream.
//!
//! Fields and variants travel by their position, so moving one changes the protocol. Decoding never panics, and a false
//! count reserves no memory.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of all that the engines of two ranks say to each other, which start-up compares. The engine's
/// `golden.rs` fails when that changes and this does not.
pub const ENGINE_VERSION: u32 = 7;

/// How many bytes a frame's length takes. It is little-endian.
pub const LENGTH_BYTES: usize = size_of::<u32>();

/// A message's bytes.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    append(message, Vec::new())
}

/// Reads a message that fills `bytes` exactly.
pub fn decode<M: DeserializeOwned>(bytes: &[u8]) -> Option<M> {
    postcard::take_from_bytes(bytes).ok().and_then(|(message, rest)| rest.is_empty().then_some(message))
}

/// Adds a message to `out`, behind its length.
pub fn append_frame(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; LENGTH_BYTES]);
    *out = append(message, std::mem::take(out));
    let len = (out.len() - start - LENGTH_BYTES) as u32;
    out[start..][..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// The length of the frame that `bytes` begin with, if that has come, and the bytes behind the length.
pub fn split_length(bytes: &[u8]) -> Option<(usize, &[u8])> {
    bytes.split_first_chunk().map(|(len, rest)| (u32::from_le_bytes(*len) as usize, rest))
}

fn append(message: &impl Serialize, out: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(message, out).expect("our messages hold nothing that postcard refuses")
}

/// A digest of the names and numbers in a type's name. Module paths, lifetimes, punctuation and the default parameters
/// of the standard collections are left out, since compilers differ in how they write those, and whether.
#[inline]
pub fn type_digest(name: &str) -> u64 {
    const SEED: u64 = 0xCBF2_9CE4_8422_2325;
    let step = |digest: u64, byte: u8| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    let (mut of_words, mut digest, mut start) = (SEED, SEED, 0);
    for (at, byte) in name.bytes().chain([b' ']).enumerate() {
        if byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'\'' | 0x80..) {
            digest = step(digest, byte);
            continue;
        }
        if byte != b':' && !matches!(&name.as_bytes()[start..at], [] | [b'\'', ..] | b"Global" | b"RandomState") {
            of_words = step(digest, 0);
        }
        (digest, start) = (of_words, at + 1);
    }
    of_words
}

#[test]
fn a_types_name_is_compared_without_what_compilers_differ_in() {
    let digest = type_digest("std::collections::hash::map::HashMap<alloc::borrow::Cow<'_, str>, [u8; 3]>");
    assert_eq!(digest, type_digest("hashbrown::HashMap<Cow<str>,[u8;3], std::hash::RandomState, alloc::Global>"));
    for other in ["HashMap<Cow<str>, [u8; 4]>", "HashMap<Cow<str>, u83>", "BTreeMap<Cow<str>, [u8; 3]>"] {
        assert_ne!(digest, type_digest(other));
    }
}
