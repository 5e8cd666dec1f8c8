//! Safetensors files, read one part of a tensor at a time. A mapping would count all of them as this process's memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use dist_ddp::candle::requested_part;
use dist_ddp::{DdpError, Memory};
use dist_nn::var_builder::SimpleBackend;
use dist_nn::{Init, VarBuilder};
use safetensors::tensor::{Metadata, TensorInfo};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;
const PIECE: usize = 1 << 20;

/// A source of pretrained weights from which each rank reads only its own part of a split tensor.
///
/// Any other `VarBuilder` works too, but gives each tensor whole before it is cut.
#[derive(Clone, Debug)]
pub struct SafetensorsFiles(Arc<BTreeMap<String, Entry>>);

/// A tensor's file, where the data begins in that, and what the header says of the tensor.
type Entry = (Arc<File>, u64, TensorInfo);

fn unreadable(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> candle_core::Error {
    move |source| DdpError::Io { action: format!("read {what}"), source }.into()
}

impl SafetensorsFiles {
    /// Reads the files' headers.
    pub fn open(paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        let mut all = BTreeMap::new();
        for path in paths {
            let (file, start, header) = header(path.as_ref()).map_err(unreadable(path.as_ref().display()))?;
            all.extend(header.tensors().into_iter().map(|(name, info)| (name, (file.clone(), start, info.clone()))));
        }
        Ok(Self(Arc::new(all)))
    }

    /// Gives their tensors on the CPU, as `dtype` unless a layer asks for another type.
    pub fn source(&self, dtype: DType) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), dtype, Device::Cpu)
    }

    /// Each tensor's name and shape, by name.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.0.iter().map(|(name, (_, _, info))| (name.as_str(), &info.shape[..]))
    }

    /// The CRC-32 of a tensor's first `limit` bytes.
    #[doc(hidden)]
    pub fn checksum(&self, name: &str, limit: usize) -> Result<u32> {
        let (file, start, info) = self.entry(name)?;
        let (first, end) = (info.data_offsets.0, info.data_offsets.1.min(info.data_offsets.0.saturating_add(limit)));
        let (mut checksum, mut piece) = (crc32fast::Hasher::new(), vec![0; PIECE.min(end - first)]);
        for at in (first..end).step_by(PIECE) {
            let piece = &mut piece[..PIECE.min(end - at)];
            file.read_exact_at(piece, start + at as u64).map_err(unreadable(format_args!("`{name}`")))?;
            checksum.update(piece);
        }
        Ok(checksum.finalize())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.0.get(name).ok_or_else(|| candle_core::Error::Msg(format!("the model's files have no `{name}`")))
    }
}

fn header(path: &Path) -> io::Result<(Arc<File>, u64, Metadata)> {
    let (file, mut start) = (File::open(path)?, [0; 8]);
    let (size, refuse) = (file.metadata()?.len(), |reason: &str| Err(io::Error::other(reason)));
    if size < 8 {
        return refuse("it is cut off");
    }
    file.read_exact_at(&mut start, 0)?;
    let len = u64::from_le_bytes(start);
    if start == *b"version " {
        return refuse("it is a Git LFS pointer: run `git lfs pull`");
    } else if len > LONGEST_HEADER.min(size - 8) {
        return refuse("it is no safetensors file");
    }
    let mut text = vec![0; len as usize];
    file.read_exact_at(&mut text, 8)?;
    let header: Metadata = serde_json::from_slice(&text)?;
    let whole = (8 + len).saturating_add(header.data_len() as u64);
    if size < whole {
        return refuse(&format!("it is cut off after {size} of {whole} bytes"));
    }
    Ok((Arc::new(file), 8 + len, header))
}

impl SimpleBackend for SafetensorsFiles {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let found = &self.entry(name)?.2.shape;
        if found != shape.dims() {
            bail!("`{name}` has the shape {found:?} in its file, but the model asks for {:?}", shape.dims())
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let (file, start, TensorInfo { dtype: stored, shape: whole, data_offsets }) = self.entry(name)?;
        let Some(of) = DType::try_from(*stored)
            .ok()
            .filter(|of| of.is_float() == dtype.is_float() && (of.size_in_bytes() > 1 || !of.is_float()))
        else {
            bail!("`{name}` is {stored}, and quantized weights are not supported")
        };
        // The part is one run of bytes for each place in the dimensions before its own.
        let bytes_from = |dim: usize| whole[dim..].iter().product::<usize>() * of.size_in_bytes();
        let (mut shape, mut run, mut stride) = (whole.clone(), 0..bytes_from(0), 0);
        if let Some((dim, range)) =
            requested_part().filter(|(dim, range)| whole.get(*dim).is_some_and(|len| range.end <= *len))
        {
            (shape[dim], stride) = (range.len(), bytes_from(dim));
            run = range.start * bytes_from(dim + 1)..range.end * bytes_from(dim + 1);
        }
        let (tensor, first) = (Tensor::zeros(shape, of, &Device::Cpu)?, start + (data_offsets.0 + run.start) as u64);
        let read = |(at, bytes): (u64, &mut [u8])| file.read_exact_at(bytes, first + at * stride as u64);
        let outcome = tensor.write(|bytes| (0..).zip(bytes.chunks_mut(run.len().max(1))).try_for_each(read))?;
        outcome.map_err(unreadable(format_args!("`{name}`")))?;
        tensor.to_dtype(dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
