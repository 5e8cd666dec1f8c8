//! Running micro-batches through stages that lie on different ranks.
//!
//! A schedule is a `plan`, which `check` proves before this module runs it.

mod check;
mod links;
mod plan;
mod stage;
mod wire;

use std::collections::HashMap;

use candle_core::{DType, Tensor};
use dist_ddp::candle::Ddp;
use dist_ddp::{DdpError, Result};
use dist_engine::CallSite;
use links::Links;
use plan::{Order, Pass, Size};
use stage::Activations;

/// An evaluation has no backward pass to hold its first stage back, so it takes this many micro-batches a rank at a time.
const EVALUATED_AT_ONCE: usize = 8;

/// A schedule for the stages that `Units::stage` has named. All ranks of a copy of the model call it together, with the
/// same micro-batches.
///
/// The model's `forward` is given a stage's number, a micro-batch, and what the stage before has returned. The first
/// stage gets no tensors, and the last returns only the mean loss. Tensors may have any shape in each micro-batch.
///
/// With more stages than ranks, the ranks take them in turn, which *interleaves* the schedule: less time is idle, and more
/// travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pipeline {
    /// 1F1B: after a warm-up, each rank alternates between a forward and a backward pass. With one stage a rank, it holds
    /// the activations of at most as many micro-batches as there are ranks.
    #[default]
    OneForwardOneBackward,
    /// All forward passes, and then all backward passes. It holds the activations of all micro-batches.
    GPipe,
}

type Forward<'a, B> = dyn FnMut(usize, &B, Vec<Tensor>) -> candle_core::Result<Vec<Tensor>> + 'a;

impl Pipeline {
    /// Adds the micro-batches to the next step, as `Ddp::accumulate` adds one. `Ddp::finish_step` then takes the step.
    ///
    /// Each comes with its weight: the examples or tokens that its loss is the mean of. Those of weight 0 are left out.
    #[track_caller]
    pub fn accumulate<B>(
        self,
        ddp: &mut Ddp,
        batches: &[(B, usize)],
        mut forward: impl FnMut(usize, &B, Vec<Tensor>) -> candle_core::Result<Vec<Tensor>>,
    ) -> Result<()> {
        let _call = CallSite::enter("Pipeline::accumulate");
        let order = if self == Self::GPipe { Order::GPipe } else { Order::OneForwardOneBackward };
        dist_nn::autograd::with_grad(|| run(order, ddp, &counted(batches), &mut forward)).map(drop)
    }

    /// The mean loss of the micro-batches and their weight, with no gradients. `Ddp::weighted_mean` takes the two.
    #[track_caller]
    pub fn evaluate<B>(
        self,
        ddp: &mut Ddp,
        batches: &[(B, usize)],
        mut forward: impl FnMut(usize, &B, Vec<Tensor>) -> candle_core::Result<Vec<Tensor>>,
    ) -> Result<(f64, usize)> {
        let _call = CallSite::enter("Pipeline::evaluate");
        let ((stages, device, comm), batches, mut sum) = (ddp.pipeline_axis(), counted(batches), 0.0);
        for some in batches.chunks(EVALUATED_AT_ONCE * comm.as_ref().map_or(1, |comm| comm.world_size())) {
            sum += dist_nn::no_grad(|| run(Order::ForwardOnly, ddp, some, &mut forward))?;
        }
        let weight = batches.iter().map(|(_, weight)| weight).sum();
        Ok((Links::new(comm, device).share(ddp, stages - 1, sum)? / weight as f64, weight))
    }
}

fn counted<B>(batches: &[(B, usize)]) -> Vec<&(B, usize)> {
    batches.iter().filter(|(_, weight)| *weight > 0).collect()
}

/// Runs this rank's plan. Without backward passes, the last stage's rank gets the sum of the losses, each times its weight.
fn run<B>(order: Order, ddp: &mut Ddp, batches: &[&(B, usize)], forward: &mut Forward<B>) -> Result<f64> {
    let (stages, device, comm) = ddp.pipeline_axis();
    let (rank, ranks) = comm.as_ref().map_or((0, 1), |comm| (comm.rank(), comm.world_size()));
    let size = Size { ranks, stages, batches: batches.len() };
    let plans = Vec::from_iter((0..ranks).map(|rank| order.plan(size, rank)));
    let unsound = |reason| DdpError::InvalidUse { reason: format!("the schedule for {size:?} is unsound: {reason}") };
    check::check(order, size, &plans).map_err(unsound)?;

    let (plan, world) = (&plans[rank], ddp.comm().clone());
    let (mut links, mut live, mut sum) = (Links::new(comm, device.clone()), HashMap::new(), 0.0);
    for (at, &pass @ Pass { is_backward, stage, batch: number }) in plan.iter().enumerate() {
        plan[at..].iter().take(2).filter_map(|pass| pass.source(size)).for_each(|source| links.expect(source));
        let (batch, weight) = batches[number];
        let label = [number, *weight, batches.len()].map(|it| it as u64);
        let arrived = pass.source(size).map(|source| links.receive(ddp, source, label)).transpose()?;
        let name = || format!("{} {number} of stage {stage}", if is_backward { "backward" } else { "forward" });
        if is_backward {
            let activations: Activations = live.remove(&(stage, number)).expect("the plan has been checked");
            let root = activations.root(arrived.map(|all| all.into_iter().map(|(gradient, _)| gradient).collect()))?;
            // A rank counts a micro-batch once, in the last of its stages.
            let counts = stage + ranks >= stages;
            world.backend().group().span(name, || ddp.accumulate_stage(&root, *weight, counts))?;
            if stage > 0 {
                links.send(pass, stage - 1, label, activations.gradients()?)?;
            }
            continue;
        }
        let own_calls = CallSite::clear();
        let compute =
            || Activations::forward(arrived.unwrap_or_default(), &device, |inputs| forward(stage, batch, inputs));
        let activations = world.backend().group().span(name, compute)?;
        drop(own_calls);
        if stage + 1 < stages {
            links.send(pass, stage + 1, label, activations.leaving())?;
        } else if order == Order::ForwardOnly {
            sum += activations.loss()?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()? * *weight as f64;
        }
        live.extend((order != Order::ForwardOnly).then_some(((stage, number), activations)));
    }
    links.flush(ddp).map(|()| sum)
}
