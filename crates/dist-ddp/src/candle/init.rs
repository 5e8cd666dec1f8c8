//! Where first weights come from: a seed, which candle's CPU device does not take, or that and a pretrained model.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::options::Patterns;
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

/// A source with the tensors of `pretrained`, but for those that match one of `patterns`, which come from `fresh`.
///
/// `*` stands for any text. Any other tensor that `pretrained` lacks is an error, so a wrong name is never made up.
pub fn with_new_tensors<'a>(
    pretrained: VarBuilder<'a>,
    fresh: VarBuilder<'a>,
    patterns: impl IntoIterator<Item: Into<String>>,
) -> VarBuilder<'a> {
    let (dtype, device, mut new) = (pretrained.dtype(), pretrained.device().clone(), Patterns::default());
    patterns.into_iter().for_each(|pattern| new.add(pattern.into()));
    VarBuilder::from_backend(Box::new(WithNew { pretrained, fresh, new }), dtype, device)
}

struct WithNew<'a> {
    pretrained: VarBuilder<'a>,
    fresh: VarBuilder<'a>,
    new: Patterns,
}

impl WithNew<'_> {
    fn source(&self, name: &str) -> &VarBuilder<'_> {
        if self.new.matches(name) { &self.fresh } else { &self.pretrained }
    }
}

impl SimpleBackend for WithNew<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        self.source(name).get_with_hints_dtype(shape, name, init, dtype)?.to_device(device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.source(name).get_unchecked_dtype(name, dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source(name).contains_tensor(name)
    }
}
