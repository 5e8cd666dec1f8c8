//! One thread's matrix products beside candle's and the processor's peak, in the shapes of a small Llama's step.
//!
//! Run it as `RAYON_NUM_THREADS=1 cargo bench -p dist-nn`.

use std::hint::black_box;
use std::time::Instant;

use candle_core::{Device, Result, Tensor};
use pulp::{Simd, WithSimd};

/// Each product's rows, depth and columns, and which of its factors lie transposed.
const PRODUCTS: [(&str, [usize; 3], [bool; 2]); 4] = [
    ("forward", [512, 576, 1536], [false, true]),
    ("input's gradient", [512, 1536, 576], [false, false]),
    ("weight's gradient", [1536, 512, 576], [true, false]),
    ("logits", [256, 576, 49152], [false, true]),
];
/// The right factors take turns, and are together too large for a cache, as a model's weights are.
const WEIGHTS: usize = 30_000_000;

/// Multiplications and additions that wait for nothing.
struct Peak;

impl WithSimd for Peak {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const ROUNDS: usize = 50_000_000;
        let (mut sums, half) = black_box(([simd.splat_f32s(1.0); 12], simd.splat_f32s(0.5)));
        let start = Instant::now();
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, half, half);
            }
        }
        black_box(sums);
        (2 * ROUNDS * 12 * S::F32_LANES) as f64 / start.elapsed().as_secs_f64() / 1e9
    }
}

/// The median GFLOP/s of `product(turn)`.
fn speed(multiplications: usize, mut product: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let time = |turn| {
        let start = Instant::now();
        product(turn).map(|()| start.elapsed())
    };
    let mut times = (0..(30_000_000_000 / multiplications).max(5)).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(2.0 * multiplications as f64 / times[times.len() / 2].as_secs_f64() / 1e9)
}

fn main() -> Result<()> {
    dist_nn::keep_freed_memory();
    println!(
        "peak: {:.0} GFLOP/s\n\n| Product | Size | Ours | candle |\n|---|---|---|---|",
        pulp::Arch::new().dispatch(Peak)
    );
    for (name, [m, k, n], turned) in PRODUCTS {
        let values = |len: usize| Vec::from_iter((0..len).map(|at| (at % 7) as f32 - 3.0));
        let (a, weights) = (values(m * k), vec![values(k * n); WEIGHTS / (k * n)]);
        let (sizes, mut out) = ([(m, k), (k, n)], vec![0.0; m * n]);
        let strides = [0, 1].map(|at| if turned[at] { (1, sizes[at].0) } else { (sizes[at].1, 1) });
        let ours = speed(m * k * n, |turn| {
            dist_nn::matmul_for_benchmark(&mut out, [&a, &weights[turn % weights.len()]], sizes, strides);
            Ok(())
        })?;

        let tensor = |values: &[f32], at: usize| match turned[at] {
            true => Tensor::from_slice(values, (sizes[at].1, sizes[at].0), &Device::Cpu)?.t(),
            false => Tensor::from_slice(values, sizes[at], &Device::Cpu),
        };
        let (a, weights) = (tensor(&a, 0)?, weights.iter().map(|it| tensor(it, 1)).collect::<Result<Vec<_>>>()?);
        let candle = speed(m * k * n, |turn| a.matmul(&weights[turn % weights.len()]).map(drop))?;
        assert!(a.matmul(&weights[0])?.flatten_all()?.to_vec1::<f32>()? == out, "the products differ");
        println!("| {name} | {m} x {k} x {n} | {ours:.0} | {candle:.0} |");
    }
    Ok(())
}
