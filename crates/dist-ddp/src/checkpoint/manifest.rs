//! `manifest.json`, which says what a checkpoint holds and where. The manual's page on checkpoints has the format.

use std::collections::BTreeMap;
use std::{fmt, io};

use dist_collectives::ElementType;
use safetensors::Dtype;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::state::Requested;
use crate::layout::Region;
use crate::{DdpError, Result};

pub(super) const MANIFEST: &str = "manifest.json";
/// That which is written. All earlier ones are read too.
const VERSION: u64 = 2;

pub(super) fn shard_file(rank: usize) -> String {
    format!("rank-{rank}.safetensors")
}

pub(super) fn is_part_of_a_checkpoint(file: &str) -> bool {
    let rank = file.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".safetensors"));
    file == MANIFEST || rank.is_some_and(|rank| rank.parse::<usize>().is_ok())
}

/// What the names of the model's own tensors start with.
pub(super) const WEIGHTS: &str = "model/";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest<S = ShardEntry> {
    pub(super) contents: Contents,
    pub(super) shards: Vec<S>,
}

/// What does not depend on how many ranks saved the checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub(crate) steps: u64,
    pub(crate) step_weight: u64,
    pub(crate) optimizer_steps: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) learning_rate: Option<f64>,
    pub(crate) tensors: BTreeMap<String, TensorEntry>,
    /// The weights that are left out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) frozen: Digests,
    /// Kept as text, so that how deep it may be does not depend on how deep it lies here.
    pub(crate) state: Box<RawValue>,
    /// `None` in format 1.
    #[serde(default)]
    pub(crate) requested: Option<Requested>,
    /// Each rank's, if they are not all `state`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) states_by_rank: Vec<Box<RawValue>>,
    /// Each rank's, if they are not all `optimizer_steps`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) optimizer_steps_by_rank: Vec<BTreeMap<String, u64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) aliases: Vec<String>,
}

/// By name.
pub(crate) type Digests = BTreeMap<String, Digest>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(super) tensor: TensorEntry,
    /// Of the whole tensor's bytes.
    pub(super) crc32: u32,
}

/// One rank's file.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ShardEntry {
    pub(super) bytes: u64,
    pub(super) crc32: u32,
    /// For each piece in the file, the index of its first element in its flattened box.
    pub(super) starts: BTreeMap<String, usize>,
    /// The boxes that are not their whole tensor.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) boxes: BTreeMap<String, Region>,
}

/// The file's outer layer, which every version keeps. All but `checkpoint` is on the first line.
#[derive(Deserialize)]
pub(super) struct Envelope<T> {
    version: u64,
    /// What the checkpoint was saved as. `None` in format 1.
    pub(super) name: Option<String>,
    /// Of all lines but the first.
    crc32: u32,
    checkpoint: T,
}

pub(super) type Header = Envelope<IgnoredAny>;

impl Header {
    /// `None` unless it is that of a checkpoint.
    pub(super) fn from_first_line(line: &str) -> Option<Self> {
        serde_json::from_str(&format!("{line} null}}")).ok()
    }
}

impl Manifest {
    /// Each rank gives its [`ShardEntry`] as JSON, so that no other need take it apart.
    pub(super) fn text(name: &str, contents: Contents, shards: Vec<String>) -> io::Result<String> {
        let shards = shards.into_iter().map(RawValue::from_string).collect::<Result<_, _>>()?;
        let rest = serde_json::to_string_pretty(&Manifest { contents, shards })? + "}\n";
        let crc32 = checksum(&rest);
        Ok(format!("{{\"version\": {VERSION}, \"name\": \"{name}\", \"crc32\": {crc32}, \"checkpoint\":\n{rest}"))
    }

    /// What the first line says of the rest, if that is whole.
    pub(super) fn checksum_of(text: &str) -> u32 {
        checksum(text.split_once('\n').unwrap_or_default().1)
    }

    pub(super) fn renamed(text: &str, old: &str, new: &str) -> String {
        let (first, rest) = text.split_once('\n').unwrap_or_default();
        format!("{}\n{rest}", first.replace(&format!("\"{old}\""), &format!("\"{new}\"")))
    }

    pub(super) fn from_text(text: &str) -> io::Result<Self> {
        let damaged = |error| io::Error::other(format!("it was cut off or altered: {error}"));
        let first = text.lines().next().and_then(Header::from_first_line);
        let Header { version, crc32, .. } = first.map_or_else(|| serde_json::from_str(text), Ok).map_err(damaged)?;
        if !(1..=VERSION).contains(&version) {
            let reason = format!("its format has version {version}, and this release reads versions 1 to {VERSION}");
            return Err(io::Error::other(reason));
        }
        if text.split_once('\n').map(|(_, rest)| checksum(rest)) != Some(crc32) {
            serde_json::from_str::<IgnoredAny>(text).map_err(damaged)?;
            return Err(io::Error::other("it was altered: its checksum is wrong"));
        }
        serde_json::from_str::<Envelope<Self>>(text).map(|envelope| envelope.checkpoint).map_err(damaged)
    }
}

/// Leaves out carriage returns, which a copy in text mode adds and which JSON allows only between values.
fn checksum(json: &str) -> u32 {
    crc32fast::hash(json.replace('\r', "").as_bytes())
}

impl TensorEntry {
    pub(crate) fn new(element_type: ElementType, shape: Vec<usize>, aliases: Vec<String>) -> Result<Self> {
        let dtype = match element_type {
            ElementType::U8 => Dtype::U8,
            ElementType::I8 => Dtype::I8,
            ElementType::I32 => Dtype::I32,
            ElementType::U32 => Dtype::U32,
            ElementType::I64 => Dtype::I64,
            ElementType::U64 => Dtype::U64,
            ElementType::F16 => Dtype::F16,
            ElementType::BF16 => Dtype::BF16,
            ElementType::F32 => Dtype::F32,
            ElementType::F64 => Dtype::F64,
            other => return Err(DdpError::invalid(format!("checkpoints cannot hold {other}"))),
        };
        Ok(Self { dtype, shape, aliases })
    }

    /// `None` if no memory could hold it.
    pub(super) fn bytes(&self) -> Option<usize> {
        self.shape.iter().try_fold(self.dtype.bitsize() / 8, |bytes, dim| bytes.checked_mul(*dim))
    }
}

impl fmt::Display for TensorEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype.to_string().to_lowercase(), self.shape)
    }
}
