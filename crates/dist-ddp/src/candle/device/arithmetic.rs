//! The core's arithmetic in candle's operations, which run on any device. Half-precision floats are computed in `f32`.
//!
//! The tensors are contiguous and outside any graph. A GPU cannot launch a kernel on no elements.

use candle_core::{DType, Result, Tensor};

/// The most elements in one product. It bounds both the rounding and a converted copy.
const LONGEST_PRODUCT: usize = 1 << 24;
/// In a smaller sum, the squares that vanish in `f32` could matter.
const LEAST_SURE: f64 = 1e-20;

fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Overwrites `target` in place.
pub(in crate::candle) fn assign(target: &Tensor, values: &Tensor) -> Result<()> {
    if target.elem_count() == 0 && values.elem_count() == 0 {
        return Ok(());
    }
    target.flatten_all()?.slice_set(&values.to_dtype(target.dtype())?.reshape(target.elem_count())?, 0, 0)
}

pub(super) fn add_scaled(target: &Tensor, factor: f64, other: &Tensor) -> Result<()> {
    if target.elem_count() == 0 {
        return Ok(());
    }
    let wide = wide(if other.dtype() == DType::F64 { DType::F64 } else { target.dtype() });
    let other = other.to_dtype(wide)?;
    assign(target, &(target.to_dtype(wide)? + if factor == 1.0 { other } else { (other * factor)? })?)
}

pub(super) fn scale(target: &Tensor, factor: f64) -> Result<()> {
    if target.elem_count() == 0 { Ok(()) } else { assign(target, &(target.to_dtype(wide(target.dtype()))? * factor)?) }
}

/// Reads each element once, and waits for the device once. Only a sum beyond what `f32` holds well is taken again.
pub(super) fn sum_of_squares(tensors: &[Tensor]) -> Result<f64> {
    let total = total_of_products(tensors, wide)?;
    if (LEAST_SURE..=f64::MAX).contains(&total) { Ok(total) } else { total_of_products(tensors, |_| DType::F64) }
}

/// A tensor's product with itself takes the whole GPU and no memory. candle's own sum would run as one block.
fn total_of_products(tensors: &[Tensor], computed_in: fn(DType) -> DType) -> Result<f64> {
    let mut products = Vec::new();
    for tensor in tensors {
        let (len, flat) = (tensor.elem_count(), tensor.flatten_all()?);
        for start in (0..len).step_by(LONGEST_PRODUCT) {
            let piece = flat.narrow(0, start, LONGEST_PRODUCT.min(len - start))?.to_dtype(computed_in(flat.dtype()))?;
            products.push(piece.reshape((1, ()))?.matmul(&piece.reshape(((), 1))?)?);
        }
    }
    if products.is_empty() {
        return Ok(0.0);
    }
    let common = if products.iter().any(|it| it.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
    let products = products.iter().map(|it| it.to_dtype(common)).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&products, 0)?.to_dtype(DType::F64)?.sum_all()?.to_scalar()
}

/// Whether two tensors of one shape differ anywhere. Two NaNs do not.
pub(in crate::candle) fn differ(first: &Tensor, second: &Tensor) -> Result<bool> {
    if first.elem_count() == 0 {
        return Ok(false);
    }
    let either_is_a_number = first.eq(first)?.maximum(&second.eq(second)?)?;
    Ok(first.ne(second)?.minimum(&either_is_a_number)?.flatten_all()?.max(0)?.to_scalar::<u8>()? == 1)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::Buffer;
    use crate::candle::device::buffer_of;

    const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

    fn tensor(values: &[f64], dtype: DType) -> Tensor {
        Tensor::new(values, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
    }

    fn values(tensor: &Tensor) -> Vec<f64> {
        tensor.to_dtype(DType::F64).unwrap().to_vec1().unwrap()
    }

    #[test]
    fn operations_on_a_part_give_what_the_loops_on_the_host_give() {
        for (own_type, other_type) in FLOATS.into_iter().flat_map(|own| FLOATS.map(|other| (own, other))) {
            for len in [0, 3] {
                let [ours, theirs] = [(); 2].map(|()| tensor(&[9.0, 1.5, -300.0, 0.125, 7.0], own_type));
                let other = tensor(&[0.25, 2.0, -8.0][..len], other_type);
                let (part, buffer) = (ours.narrow(0, 1, len).unwrap(), buffer_of(&theirs).unwrap().slice(1..1 + len));

                assert_eq!(sum_of_squares(std::slice::from_ref(&part)).unwrap(), buffer.sum_of_squares().unwrap());
                add_scaled(&part, -0.5, &other).and_then(|()| scale(&part, 4.0)).unwrap();
                buffer.add_scaled(-0.5, &buffer_of(&other).unwrap()).and_then(|()| buffer.scale(4.0)).unwrap();
                assert_eq!(values(&ours), values(&theirs));
                assert_eq!(values(&buffer.fetch().unwrap()), values(&theirs)[1..1 + len]);

                assign(&part, &other).unwrap();
                buffer.copy_from(&buffer_of(&other).unwrap()).unwrap();
                assert_eq!(values(&ours), values(&theirs));
            }
        }
    }

    #[test]
    fn squares_that_f32_cannot_hold_are_summed_all_the_same() {
        for unit in [2f64.powi(-100), 1.0, 2f64.powi(100)] {
            let parts = [tensor(&[3.0 * unit], DType::F32), tensor(&[0.0, 4.0 * unit], DType::BF16)];
            assert_eq!(sum_of_squares(&parts).unwrap(), 25.0 * unit * unit);
        }
        assert!(sum_of_squares(&[tensor(&[1.0], DType::F64), tensor(&[f64::NAN], DType::F32)]).unwrap().is_nan());
    }

    #[test]
    fn a_nan_differs_from_numbers_only() {
        let differs = |first, second| differ(&tensor(&[1.0, first], DType::F32), &tensor(&[1.0, second], DType::F32));
        let pairs = [(2.0, 2.0), (f64::NAN, f64::NAN), (2.0, 3.0), (2.0, f64::NAN), (f64::NAN, 2.0)];
        assert_eq!(pairs.map(|(first, second)| differs(first, second).unwrap()), [false, false, true, true, true]);
    }
}
