//! Low-rank adapters (Hu and others, 2021), with the tensor names and the files of Hugging Face's PEFT.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Context, DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::kernel::{Product, matmul};
use crate::storage::{Locked, plain, tensor_like};

const A: &str = "lora_A.weight";
const B: &str = "lora_B.weight";
/// `alpha / rank`, once for each rank. That the `VarBuilder` has it is how a layer learns of its adapter.
const SCALE: &str = "lora_scale";

/// Gives linear layers an adapter, through the `VarBuilder` that they are made from. The model needs no edit.
///
/// A layer then computes `weight · x + alpha / rank · B · A · x`. `A` and `B` are `f32`, and `B` starts at zero.
///
/// ```
/// use candle_core::{DType, Device};
/// use dist_nn::{Lora, VarBuilder, VarMap};
///
/// let (pretrained, adapters) = (VarBuilder::zeros(DType::F32, &Device::Cpu), VarMap::new());
/// let fresh = VarBuilder::from_varmap(&adapters, DType::F32, &Device::Cpu);
/// let vb = Lora::new(4, ["q_proj"])?.adapt(pretrained, fresh);
/// let (_query, _key) = (dist_nn::linear(8, 8, vb.pp("q_proj"))?, dist_nn::linear(8, 8, vb.pp("k_proj"))?);
/// assert_eq!(adapters.all_vars().len(), 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
}

impl Lora {
    /// The pattern of the adapters' names, for `Options::train_only`.
    pub const PARAMETERS: &str = "*lora_*.weight";

    /// For the layers whose names are one of `targets`, or end with a dot and one. `alpha` is twice the `rank`.
    pub fn new(rank: usize, targets: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        if rank == 0 {
            bail!("an adapter needs a rank of at least 1")
        }
        Ok(Self { rank, alpha: 2.0 * rank as f64, targets: targets.into_iter().map(Into::into).collect() })
    }

    /// The same with another `alpha`.
    #[must_use]
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// A `VarBuilder` with the tensors of `pretrained`, and those of the adapters from `fresh`.
    pub fn adapt<'a>(&self, pretrained: VarBuilder<'a>, fresh: VarBuilder<'a>) -> VarBuilder<'a> {
        let (dtype, device) = (pretrained.dtype(), pretrained.device().clone());
        VarBuilder::from_backend(Box::new(Adapted { lora: self.clone(), pretrained, fresh }), dtype, device)
    }

    /// Adds the adapters among `tensors` to their layers' weights, and leaves the model as it was before it had any.
    pub fn merge(&self, mut tensors: HashMap<String, Tensor>) -> Result<HashMap<String, Tensor>> {
        let adapters: HashMap<_, _> = tensors.keys().filter_map(|name| Self::tensors_beside(name)).collect();
        for (name, [a, b, scale]) in adapters {
            tensors.remove(&scale);
            let mut take =
                |name: &String| tensors.remove(name).context(format!("an adapter cannot be merged without `{name}`"));
            let merged =
                Self::merged(&take(&name)?, [&take(&a)?, &take(&b)?, &Tensor::new(&[self.scale()], &Device::Cpu)?])?;
            tensors.insert(name, merged);
        }
        Ok(tensors)
    }

    /// If `name` is that of an adapter's tensor: the name of the weight that it adapts, and those of all three of them.
    #[doc(hidden)]
    pub fn tensors_beside(name: &str) -> Option<(String, [String; 3])> {
        let layer = [A, B, SCALE].iter().find_map(|last| name.strip_suffix(last))?;
        Some((format!("{layer}weight"), [A, B, SCALE].map(|last| format!("{layer}{last}"))))
    }

    /// `weight` with its adapter added, on the CPU.
    #[doc(hidden)]
    pub fn merged(weight: &Tensor, adapter: [&Tensor; 3]) -> Result<Tensor> {
        let [a, b, scale] = adapter.map(|it| plain(&it.to_device(&Device::Cpu)?.to_dtype(DType::F32)?));
        let (a, b, scale, weight) = (a?, b?, scale?.get(0)?.to_scalar()?, plain(&weight.to_device(&Device::Cpu)?)?);
        if weight.dims() != [b.dims2()?.0, a.dims2()?.1] || b.dim(1)? != a.dim(0)? {
            bail!("an adapter of {:?} by {:?} does not fit weights of shape {:?}", b.dims(), a.dims(), weight.dims())
        }
        let mut merged = Locked::new(&weight.to_dtype(DType::F32)?)?.floats().into_owned();
        let (a, b) = (Locked::new(&a)?, Locked::new(&b)?);
        matmul(&mut merged, Product::of(b.matrix(), a.matrix()).times(scale).added(true));
        tensor_like(merged, &weight)
    }

    /// Writes the adapters among `tensors` to `folder`, as PEFT's `PeftModel.from_pretrained` reads them.
    ///
    /// `task_type` is one of PEFT's, such as `CAUSAL_LM`. Any other tensor is an error, since PEFT would not load it.
    pub fn save(
        &self,
        tensors: &HashMap<String, Tensor>,
        folder: impl AsRef<Path>,
        (base_model, task_type): (&str, Option<&str>),
    ) -> Result<()> {
        if let Some(other) = tensors.keys().filter(|name| !self.has(name, A) && !self.has(name, B)).min() {
            bail!("`{other}` is no part of an adapter: export the merged model, or leave that tensor out")
        }
        let config = serde_json::json!({
            "peft_type": "LORA",
            "task_type": task_type,
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.targets,
        });
        let named: HashMap<_, _> =
            tensors.iter().map(|(name, it)| (format!("base_model.model.{name}"), it.clone())).collect();
        let folder = folder.as_ref();
        let write = || -> Result<()> {
            std::fs::create_dir_all(folder)?;
            candle_core::safetensors::save(&named, folder.join("adapter_model.safetensors"))?;
            Ok(std::fs::write(folder.join("adapter_config.json"), format!("{config:#}\n"))?)
        };
        write().map_err(|error| error.with_path(folder))
    }

    fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Whether `name` is that of the tensor `last` in one of the targets.
    fn has(&self, name: &str, last: &str) -> bool {
        let layer = name.strip_suffix(last).and_then(|rest| rest.strip_suffix('.'));
        let is_target = |target: &String| {
            layer.and_then(|it| it.strip_suffix(target)).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.targets.iter().any(is_target)
    }
}

struct Adapted<'a> {
    lora: Lora,
    pretrained: VarBuilder<'a>,
    fresh: VarBuilder<'a>,
}

impl SimpleBackend for Adapted<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        if self.lora.has(name, SCALE) {
            return self.get_unchecked(name, dtype, device);
        }
        let source = if self.lora.has(name, A) || self.lora.has(name, B) { &self.fresh } else { &self.pretrained };
        source.get_with_hints_dtype(shape, name, init, dtype)?.to_device(device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.lora.has(name, SCALE) {
            true => Tensor::from_vec(vec![self.lora.scale(); self.lora.rank], self.lora.rank, device)?.to_dtype(dtype),
            false => self.pretrained.get_unchecked_dtype(name, dtype)?.to_device(device),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.lora.has(name, SCALE) || self.pretrained.contains_tensor(name)
    }
}

/// A layer's adapter.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub(crate) a: Tensor,
    pub(crate) b: Tensor,
    pub(crate) scale: Tensor,
}

impl Adapter {
    /// That of the layer at `vb`, if it has one.
    pub(crate) fn find(in_dim: usize, out_dim: usize, vb: &VarBuilder) -> Result<Option<Self>> {
        if !vb.contains_tensor(SCALE) {
            return Ok(None);
        }
        let dtype = if vb.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let scale = match vb.get_unchecked_dtype(SCALE, dtype) {
            // A source that makes its tensors up, as `VarBuilder::zeros` does, claims to have any.
            Err(_) if vb.contains_tensor("no such tensor") => return Ok(None),
            scale => scale?,
        };
        let (rank, bound) = (scale.dims1()?, (in_dim as f64).sqrt().recip());
        let a = vb.get_with_hints_dtype((rank, in_dim), A, Init::Uniform { lo: -bound, up: bound }, dtype)?;
        Ok(Some(Self { a, b: vb.get_with_hints_dtype((out_dim, rank), B, Init::Const(0.0), dtype)?, scale }))
    }

    pub(crate) fn factor(&self) -> Result<f32> {
        self.scale.detach().get(0)?.to_scalar()
    }
}
