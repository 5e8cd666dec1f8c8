//! Batch normalisation over the global batch.

use candle_core::{DType, Device, ModuleT, Result, Tensor, Var, bail};
use candle_nn::{BatchNorm, BatchNormConfig, VarBuilder};
use dist_collectives::{Communicator, ReduceOp};
use dist_engine::CallSite;

use super::collectives::{TensorCollectives, training_ranks};
use crate::DdpError;

/// Batch normalisation with the statistics of all ranks' batches together, in the forward and the backward pass.
///
/// It has the tensors of candle's `BatchNorm`, under the same names. In training it is collective on `comm`: all
/// ranks must run it equally often, on at least one example each, which rules out `Ddp::join`. Under a
/// [`Trainer`](super::Trainer) whose model was made from `comm`, it uses the ranks that train at the time.
#[derive(Clone, Debug)]
pub struct SyncBatchNorm {
    comm: Communicator,
    local: BatchNorm,
}

impl SyncBatchNorm {
    /// As `candle_nn::batch_norm`. Dimension 1 of the input has the `features`.
    pub fn new(comm: &Communicator, features: usize, config: BatchNormConfig, vb: VarBuilder) -> Result<Self> {
        if !config.remove_mean {
            bail!("SyncBatchNorm always removes the mean")
        }
        Ok(Self { comm: comm.clone(), local: candle_nn::batch_norm(features, config, vb)? })
    }

    #[track_caller]
    fn forward_train(&self, input: &Tensor) -> Result<Tensor> {
        let _call = CallSite::enter("SyncBatchNorm");
        let features = self.local.running_mean().elem_count();
        if input.dims().get(1) != Some(&features) {
            bail!("SyncBatchNorm has {features} features, but its input has the shape {:?}", input.dims())
        }
        let comm = training_ranks(&self.comm)?;
        let own_count = input.elem_count() / features.max(1);
        let mut counts = vec![0; comm.world_size()];
        comm.all_gather(&[own_count as u64], &mut counts).map_err(DdpError::from)?;
        // candle records no graph for empty tensors, so such a rank would miss the backward pass's collectives.
        if let Some(rank) = counts.iter().position(|count| *count == 0) {
            bail!("SyncBatchNorm needs examples on every rank, but rank {rank} has an empty batch")
        }
        let count: u64 = counts.iter().sum();
        if count < 2 {
            bail!("batch normalisation needs at least 2 values of each feature")
        }

        let wide = if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let mean_of = |rows: &Tensor| {
            let sums = rows.sum_keepdim(1)?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            (comm.allreduce_tensor(&sums, ReduceOp::Sum)? / count as f64)?.to_dtype(wide)?.to_device(rows.device())
        };
        let by_feature = input.to_dtype(wide)?.transpose(0, 1)?;
        let rows = by_feature.reshape((features, own_count))?;
        let mean = mean_of(&rows)?;
        let centred = rows.broadcast_sub(&mean)?;
        let variance = mean_of(&centred.sqr()?)?;
        self.track(self.local.running_mean(), &mean)?;
        self.track(self.local.running_var(), &(variance.detach() * (count as f64 / (count - 1) as f64))?)?;

        let mut rows = centred.broadcast_div(&(variance + self.local.eps())?.sqrt()?)?.to_dtype(input.dtype())?;
        if let Some((weight, bias)) = self.local.weight_and_bias() {
            rows = rows.broadcast_mul(&weight.unsqueeze(1)?)?.broadcast_add(&bias.unsqueeze(1)?)?;
        }
        rows.reshape(by_feature.shape())?.transpose(0, 1)
    }

    fn track(&self, running: &Tensor, latest: &Tensor) -> Result<()> {
        let (momentum, latest) = (self.local.momentum(), latest.detach().flatten_all()?);
        let updated = ((running.detach().to_dtype(latest.dtype())? * (1.0 - momentum))? + (latest * momentum)?)?;
        Var::from_tensor(running)?.set(&updated.to_dtype(running.dtype())?)
    }
}

impl ModuleT for SyncBatchNorm {
    #[track_caller]
    fn forward_t(&self, input: &Tensor, train: bool) -> Result<Tensor> {
        if train { self.forward_train(input) } else { self.local.forward_t(input, false) }
    }
}
