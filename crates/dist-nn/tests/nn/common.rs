use candle_core::{DType, Device, Result, Tensor, Var};

/// Numbers from -1 to 1 that follow from `seed`, and that `bf16` holds exactly.
pub(crate) fn numbers(seed: u64, shape: &[usize]) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as f64 / 128.0 - 1.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(|_: usize| next()).collect(), shape, &Device::Cpu).unwrap()
}

pub(crate) fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).and_then(|it| it.flatten_all()?.to_vec1()).unwrap()
}

/// Fails unless the two differ by at most `tolerance` times the largest element.
#[track_caller]
pub(crate) fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64, what: impl std::fmt::Debug) {
    assert_eq!(found.dims(), expected.dims(), "{what:?}");
    let (found, expected) = (values(found), values(expected));
    let largest = expected.iter().fold(1e-3, |largest: f64, x| largest.max(x.abs()));
    for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert!((found - expected).abs() <= tolerance * largest, "{found} for {expected} at {at}: {what:?}");
    }
}

pub(crate) type Operation<'a> = dyn Fn(&[Tensor]) -> Result<Tensor> + 'a;

/// Holds an operation on tensors of these shapes to `reference`, which is given them in `f64`.
///
/// In `f64` the operation falls back to candle's, and in the other types it runs its kernel. In each, its result must
/// be the reference's, and each input's gradient must give the reference's finite differences.
#[track_caller]
pub(crate) fn check(shapes: &[&[usize]], operation: &Operation, reference: &Operation) {
    let inputs: Vec<_> = (1..).zip(shapes).map(|(seed, shape)| numbers(seed, shape)).collect();
    let expected = reference(&inputs).unwrap();
    let projection = numbers(0, expected.dims());
    let mut exact = Vec::new();
    for (dtype, tolerance) in [(DType::F64, 1e-6), (DType::F32, 2e-5), (DType::F16, 6e-3), (DType::BF16, 4e-2)] {
        let vars: Vec<_> =
            inputs.iter().map(|it| Var::from_tensor(&it.to_dtype(dtype).unwrap()).unwrap().into_inner()).collect();
        let result = operation(&vars).unwrap();
        assert_close(&result, &expected, tolerance, (dtype, shapes));
        let gradients =
            (result.to_dtype(DType::F64).unwrap() * &projection).unwrap().sum_all().unwrap().backward().unwrap();
        for (index, var) in vars.iter().enumerate() {
            let gradient = gradients.get(var).unwrap_or_else(|| panic!("input {index} has no gradient in {dtype:?}"));
            if dtype == DType::F64 {
                exact.push(gradient.clone());
                (7..9).for_each(|seed| check_slope(&inputs, index, seed, gradient, &|it| reference(it)? * &projection));
            }
            assert_eq!(gradient.dtype(), dtype);
            assert_close(gradient, &exact[index], tolerance, ("the gradient of", index, dtype, shapes));
        }
    }
}

fn check_slope(inputs: &[Tensor], index: usize, seed: u64, gradient: &Tensor, terms: &Operation) {
    const STEP: f64 = 1e-5;
    let direction = numbers(seed, inputs[index].dims());
    let at = |step: f64| {
        let mut moved = inputs.to_vec();
        moved[index] = (&moved[index] + (&direction * step).unwrap()).unwrap();
        values(&terms(&moved).unwrap()).iter().sum::<f64>()
    };
    let (slope, predicted) =
        ((at(STEP) - at(-STEP)) / (2.0 * STEP), values(&(gradient * &direction).unwrap()).iter().sum::<f64>());
    assert!(
        (slope - predicted).abs() < 1e-5 * (1.0 + slope.abs()),
        "input {index}: {predicted} for a slope of {slope}"
    );
}
