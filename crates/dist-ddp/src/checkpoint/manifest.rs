//! `manifest.json`, which says what a checkpoint holds and where. The manual's page on checkpoints has the format.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::{fmt, fs};

use dist_collectives::ElementType;
use safetensors::Dtype;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::{DdpError, Result};

const MANIFEST: &str = "manifest.json";
const VERSION: u64 = 1;

/// What the names of the model's own tensors start with.
pub(crate) const WEIGHTS: &str = "model/";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) contents: Contents,
    pub(super) shards: Vec<ShardEntry>,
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
    pub(crate) state: serde_json::Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) aliases: Vec<String>,
}

/// One rank's file.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ShardEntry {
    pub(super) bytes: u64,
    pub(super) crc32: u32,
    /// For each piece in the file, the index of its first element in the flattened tensor.
    pub(super) starts: BTreeMap<String, usize>,
}

/// The file's outer layer, which every version keeps.
#[derive(Deserialize)]
struct Envelope<T> {
    version: u64,
    /// Of all lines but the first.
    crc32: u32,
    checkpoint: T,
}

impl Manifest {
    /// Writes the manifest into `folder`, durably.
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(MANIFEST);
        let write = || {
            let rest = serde_json::to_string_pretty(self)? + "}\n";
            let first_line = format!(r#"{{"version": {VERSION}, "crc32": {}, "checkpoint":"#, checksum(&rest));
            let mut file = fs::File::create(&path)?;
            file.write_all(format!("{first_line}\n{rest}").as_bytes())?;
            file.sync_all()
        };
        write().map_err(DdpError::io("write", &path))
    }

    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let refuse = |reason: String| DdpError::bad_checkpoint(&path, reason);
        let damaged = |error| refuse(format!("it was cut off or altered: {error}"));
        let text = fs::read_to_string(&path).map_err(|error| refuse(error.to_string()))?;
        let Envelope::<IgnoredAny> { version, crc32, .. } = serde_json::from_str(&text).map_err(damaged)?;
        if version != VERSION {
            return Err(refuse(format!("its format has version {version}, and this release reads version {VERSION}")));
        }
        if text.split_once('\n').map(|(_, rest)| checksum(rest)) != Some(crc32) {
            return Err(refuse("it was altered: its checksum is wrong".into()));
        }
        serde_json::from_str::<Envelope<Self>>(&text).map(|envelope| envelope.checkpoint).map_err(damaged)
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
