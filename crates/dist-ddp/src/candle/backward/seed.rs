//! Starting a backward pass from other gradients than candle's ones.

use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Layout, Result, Shape, Tensor};

use super::leaves::Leaves;
use super::pass::Pass;

/// A backward pass from `output`, whose own gradient is `gradient`.
pub(in crate::candle) fn backward_from(output: &Tensor, gradient: &Tensor) -> Result<GradStore> {
    output.apply_op1(Seed(gradient.clone()))?.backward()
}

/// A number whose backward pass is that from `loss`, and goes on from the leaves of the `escaped` runs, oldest first.
///
/// candle visits what it has found first last. So it gets to each run after all that can lead to that run's leaves,
/// which is later runs and the loss, and before the run's input.
pub(super) fn root<'a>(
    escaped: impl Iterator<Item = &'a Arc<Leaves>>,
    loss: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let mut earlier: Option<Tensor> = None;
    for run in escaped {
        let anchor = &run.anchor.0;
        let first = earlier.map_or(Ok(anchor.clone()), |earlier| earlier.to_device(anchor.device())?.add(anchor))?;
        earlier = Some(first.apply_op2(run.input.as_ref().unwrap_or(anchor), Escaped(run.clone()))?);
    }
    let seeded = loss.apply_op1(Seed(gradient.clone()))?;
    earlier.map_or(Ok(seeded.clone()), |earlier| earlier.to_device(loss.device())? + seeded)
}

fn cpu_zero() -> Result<(CpuStorage, Shape)> {
    Ok((CpuStorage::F32(vec![0.0]), ().into()))
}

fn cuda_zero(like: &CudaStorage) -> Result<(CudaStorage, Shape)> {
    Ok((like.device().zeros_impl(&().into(), DType::F32)?, ().into()))
}

struct Seed(Tensor);

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "dist-seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        cpu_zero()
    }

    fn cuda_fwd(&self, storage: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        cuda_zero(storage)
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

/// Passes on what has reached a run's leaves.
struct Escaped(Arc<Leaves>);

impl CustomOp2 for Escaped {
    fn name(&self) -> &'static str {
        "dist-escaped"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        cpu_zero()
    }

    fn cuda_fwd(&self, storage: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        cuda_zero(storage)
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let Self(run) = self;
        let gradients: Vec<_> = run.gathered().map(|index| (index, run.take_gradient(Some(index)))).collect();
        if let Some(pass) = Pass::current().filter(|pass| Arc::ptr_eq(&pass.graph, &run.graph)) {
            pass.deliver(gradients.into_iter())?;
        }
        Ok((Some(gradient.clone()), run.take_input_gradient()?))
    }
}
