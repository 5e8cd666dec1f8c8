//! The tensors that go from one stage to the next, as one message of `u64`s.

use candle_core::{DType, Device, Result, Tensor, bail};
use dist_ddp::Memory;

const TYPES: [DType; 8] =
    [DType::U8, DType::U32, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

/// What the sender takes the micro-batch for: its number, its weight, and how many there are.
pub(super) type Label = [u64; 3];

/// Each tensor comes with whether it needs a gradient.
pub(super) fn encode(label: Label, tensors: &[(Tensor, bool)]) -> Result<Vec<u64>> {
    let mut words = label.to_vec();
    for (tensor, is_tracked) in tensors {
        let Some(code) = TYPES.iter().position(|dtype| *dtype == tensor.dtype()) else {
            bail!("a stage cannot pass on a tensor of {:?}", tensor.dtype())
        };
        words.extend([code, (*is_tracked).into(), tensor.rank()].iter().chain(tensor.dims()).map(|it| *it as u64));
        tensor.detach().contiguous()?.to_device(&Device::Cpu)?.read(|bytes| {
            let start = words.len();
            words.resize(start + bytes.len().div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
        })?;
    }
    Ok(words)
}

/// `None` if it is no such message.
pub(super) fn decode(words: &[u64], device: &Device) -> Option<(Label, Vec<(Tensor, bool)>)> {
    let ((label, mut rest), mut tensors) = (words.split_first_chunk()?, Vec::new());
    while !rest.is_empty() {
        let (&[code, is_tracked, rank], more) = rest.split_first_chunk()?;
        let (dtype, (dims, more)) = (*TYPES.get(code as usize)?, more.split_at_checked(rank as usize)?);
        let dims = Vec::from_iter(dims.iter().map(|len| *len as usize));
        dims.iter().try_fold(8usize, |size, len| size.checked_mul((*len).max(1)))?;
        let bytes = dims.iter().product::<usize>() * dtype.size_in_bytes();
        let (data, more) = more.split_at_checked(bytes.div_ceil(8))?;
        let tensor = Tensor::zeros(dims, dtype, &Device::Cpu).ok()?;
        tensor.write(|own| own.copy_from_slice(&bytemuck::cast_slice(data)[..bytes])).ok()?;
        tensors.push((tensor.to_device(device).ok()?, is_tracked == 1));
        rest = more;
    }
    Some((*label, tensors))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_come_back_and_no_damage_panics() {
        let odd = Tensor::new(&[[1u8, 2, 3], [4, 5, 6]], &Device::Cpu).unwrap().t().unwrap();
        let words = encode([1, 2, 3], &[(odd, false), (Tensor::new(0.5f64, &Device::Cpu).unwrap(), true)]).unwrap();
        let (label, tensors) = decode(&words, &Device::Cpu).unwrap();
        assert_eq!(
            (label, tensors[0].0.to_vec2::<u8>().unwrap()),
            ([1, 2, 3], vec![vec![1, 4], vec![2, 5], vec![3, 6]])
        );
        assert_eq!((tensors[1].0.to_scalar::<f64>().unwrap(), tensors[1].1), (0.5, true));
        for at in 3..8 {
            let mut damaged = words.clone();
            damaged[at] = u64::MAX;
            assert_eq!(decode(&damaged, &Device::Cpu).is_some(), at == 4);
        }
    }
}
