//! All of `candle_nn`, in which the layers that training needs are fused and have backward passes.
//!
//! candle's own fast norms, softmax, rotary embedding and attention pass no gradient on. These have the same names and
//! signatures, so a model that was written for inference trains once its import is changed:
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use dist_nn as candle_nn;
//! use candle_nn::{VarBuilder, VarMap};
//!
//! let weights = VarMap::new();
//! let vb = VarBuilder::from_varmap(&weights, DType::F32, &Device::Cpu);
//! let (layer, norm) = (candle_nn::linear(4, 8, vb.pp("layer"))?, candle_nn::rms_norm(8, 1e-5, vb.pp("norm"))?);
//! let hidden = Tensor::ones((2, 4), DType::F32, &Device::Cpu)?.apply(&layer)?.apply(&norm)?;
//! let gradients = candle_nn::ops::softmax_last_dim(&hidden)?.sqr()?.sum_all()?.backward()?;
//! assert!(weights.all_vars().iter().all(|var| gradients.get(var).is_some()));
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! It adds [`Attention`], [`SwiGlu`], [`loss::linear_cross_entropy`], [`Lora`], [`no_grad`] and [`set_seed`].
//!
//! The kernels take `f32`, `bf16` and `f16` on the CPU, and compute in `f32`. Any other type or device goes through
//! candle's own differentiable operations.

pub mod autograd;
mod fused;
mod heap;
mod kernel;
mod lora;
mod random;
mod storage;
mod weight;

pub use autograd::no_grad;
pub use candle_nn::*;
pub use embedding::{Embedding, embedding};
pub use fused::attention::Attention;
pub use fused::swiglu::SwiGlu;
pub use heap::keep_freed_memory;
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use lora::Lora;
pub use ops::Dropout;
pub use random::set_seed;
#[doc(hidden)]
pub use {
    fused::cross_entropy::{Classes, Combine, linear_cross_entropy_of_part},
    kernel::matmul_for_benchmark,
    random::Generator,
    weight::{Manager, with_frozen, with_manager},
};

/// Embeddings.
pub mod embedding {
    pub use crate::fused::embedding::{Embedding, embedding};
}

/// Layer norm and RMS norm.
pub mod layer_norm {
    pub use candle_nn::layer_norm::LayerNormConfig;

    pub use crate::fused::norm::layers::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
}

/// Linear layers.
pub mod linear {
    pub use crate::fused::linear::{Linear, linear, linear_b, linear_no_bias};
}

/// Losses.
pub mod loss {
    pub use candle_nn::loss::*;

    pub use crate::fused::cross_entropy::{IGNORED, linear_cross_entropy};
}

/// Operations without weights of their own.
pub mod ops {
    pub use candle_nn::ops::*;

    pub use crate::fused::attention::sdpa;
    pub use crate::fused::dropout::{Dropout, dropout};
    pub use crate::fused::norm::{layer_norm, rms_norm};
    pub use crate::fused::softmax::softmax_last_dim;
    pub use crate::fused::swiglu::swiglu;
}

/// Rotary position embedding.
pub mod rotary_emb {
    pub use candle_nn::rotary_emb::*;

    pub use crate::fused::rope::{rope, rope_i, rope_thd};
}
