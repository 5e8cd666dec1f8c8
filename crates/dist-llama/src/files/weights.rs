//! Safetensors files, read one tensor at a time. A mapping would count all of them as this process's memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Shape, Tensor, WithDType};
use dist::nn::var_builder::SimpleBackend;
use dist::nn::{Init, VarBuilder};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Folder, WEIGHTS};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;
const PIECE: usize = 1 << 20;

/// By name.
#[derive(Clone)]
pub(crate) struct Weights(Arc<BTreeMap<String, Entry>>);

/// A tensor's file, where the data begins in that, and what the header says of the tensor.
type Entry = (Arc<File>, u64, TensorInfo);

impl Weights {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        let (names, mut all) =
            (if folder.0.join(WEIGHTS).exists() { vec![WEIGHTS.into()] } else { folder.shards()? }, BTreeMap::new());
        for path in names.iter().map(|name| folder.0.join(name)) {
            let (file, start, header) = header(&path).with_context(|| format!("cannot read {}", path.display()))?;
            all.extend(header.tensors().into_iter().map(|(name, info)| (name, (file.clone(), start, info.clone()))));
        }
        Ok(Self(Arc::new(all)))
    }

    /// Each tensor's name and shape.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.0.iter().map(|(name, (_, _, info))| (name.as_str(), &info.shape[..]))
    }

    pub(crate) fn read(&self, name: &str) -> Result<Tensor> {
        fn typed<T: WithDType + bytemuck::Pod>(file: &File, at: u64, shape: &[usize]) -> Result<Tensor> {
            let mut values = vec![T::zero(); shape.iter().product()];
            file.read_exact_at(bytemuck::cast_slice_mut(&mut values), at)?;
            Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
        }
        let (file, start, info) = self.0.get(name).with_context(|| format!("the model's files have no `{name}`"))?;
        let read = match info.dtype {
            Dtype::F64 => typed::<f64>,
            Dtype::F32 => typed::<f32>,
            Dtype::F16 => typed::<dist::f16>,
            Dtype::BF16 => typed::<dist::bf16>,
            other => bail!("`{name}` is {other}, and quantized weights are not supported"),
        };
        read(file, start + info.data_offsets.0 as u64, &info.shape).with_context(|| format!("cannot read `{name}`"))
    }

    /// The checksum of a tensor's first `limit` bytes.
    pub(crate) fn checksum(&self, name: &str, limit: usize) -> Result<u32> {
        let (file, start, info) = self.0.get(name).with_context(|| format!("the model's files have no `{name}`"))?;
        let (first, end) = (info.data_offsets.0, info.data_offsets.1.min(info.data_offsets.0.saturating_add(limit)));
        let (mut checksum, mut piece) = (crc32fast::Hasher::new(), vec![0; PIECE.min(end - first)]);
        for at in (first..end).step_by(PIECE) {
            let piece = &mut piece[..PIECE.min(end - at)];
            file.read_exact_at(piece, start + at as u64).with_context(|| format!("cannot read `{name}`"))?;
            checksum.update(piece);
        }
        Ok(checksum.finalize())
    }

    /// Tells one model from another, without reading all of it.
    pub(crate) fn fingerprint(&self) -> Result<u32> {
        let all = self.0.keys().map(|name| self.checksum(name, 16 << 10)).collect::<Result<Vec<_>>>()?;
        Ok(crc32fast::hash(&all.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>()))
    }

    pub(crate) fn source(&self, dtype: DType) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), dtype, Device::Cpu)
    }
}

fn header(path: &Path) -> Result<(Arc<File>, u64, Metadata)> {
    let (file, mut start) = (File::open(path)?, [0; 8]);
    let size = file.metadata()?.len();
    file.read_exact_at(&mut start, 0).context("it is cut off")?;
    ensure!(start != *b"version ", "it is a Git LFS pointer: run `git lfs pull`");
    let len = u64::from_le_bytes(start);
    ensure!(len <= LONGEST_HEADER.min(size - 8), "it is no safetensors file");
    let mut text = vec![0; len as usize];
    file.read_exact_at(&mut text, 8)?;
    let header: Metadata = serde_json::from_slice(&text)?;
    let whole = (8 + len).saturating_add(header.data_len() as u64);
    ensure!(size >= whole, "it is cut off after {size} of {whole} bytes");
    Ok((Arc::new(file), 8 + len, header))
}

impl SimpleBackend for Weights {
    /// The shapes have been held to the configuration.
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.get_unchecked(name, dtype, device)?.reshape(shape)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        self.read(name).map_err(|error| candle_core::Error::Msg(format!("{error:#}")))?.to_dtype(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
