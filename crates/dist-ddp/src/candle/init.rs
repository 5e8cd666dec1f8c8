//! Initial weights that follow from a seed, which candle's CPU device does not take.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::random::{Random, derive};

/// A source of fresh weights for [`Ddp::build`](super::Ddp::build), drawn as each layer's `Init` asks.
///
/// A tensor's values depend only on `seed` and its name, so a run can be repeated on any number of ranks.
pub fn seeded(seed: u64, dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded(seed)), dtype, Device::Cpu)
}

struct Seeded(u64);

impl SimpleBackend for Seeded {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let normal = |mean, deviation| (Random::normal as fn(&mut Random) -> f64, mean, deviation);
        let uniform = |low: f64, high: f64| (Random::uniform as fn(&mut Random) -> f64, low, high - low);
        let (draw, offset, scale) = match init {
            Init::Const(value) => {
                return Tensor::new(value, device)?.to_dtype(dtype)?.broadcast_as(shape)?.contiguous();
            }
            Init::Randn { mean, stdev } => normal(mean, stdev),
            Init::Uniform { lo, up } => uniform(lo, up),
            Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(&shape) as f64).sqrt();
                match dist {
                    NormalOrUniform::Normal => normal(0.0, deviation),
                    NormalOrUniform::Uniform => uniform(-deviation * 3f64.sqrt(), deviation * 3f64.sqrt()),
                }
            }
        };
        let mut random = Random(name.bytes().fold(self.0, |seed, byte| derive(seed, byte.into())));
        let values = (0..shape.elem_count()).map(|_| (offset + scale * draw(&mut random)) as f32).collect();
        Tensor::from_vec(values, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("cannot draw `{name}` without knowing its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
