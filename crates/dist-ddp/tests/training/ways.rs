//! Every way of taking a step: under each strategy, with and without a trainer.

use candle_core::{DType, Device, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use dist_collectives::Communicator;
use dist_ddp::candle::{Ddp, ParamsSgd, Sgd, Trainer, seeded};
use dist_ddp::{Next, Options, Step, Strategy};

use crate::common::*;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    pub(crate) strategy: Strategy,
    pub(crate) has_trainer: bool,
}

/// A rank's micro-batches in a step, each a loss and its weight.
pub(crate) type Losses<'a> = dyn FnMut(&Ddp, u64) -> Result<Vec<(Tensor, usize)>> + 'a;

pub(crate) fn ways(ranks: usize) -> impl Iterator<Item = Way> {
    strategies(ranks).into_iter().flat_map(|strategy| [false, true].map(|has_trainer| Way { strategy, has_trainer }))
}

/// Runs `rank` in every way.
pub(crate) fn in_every_way(ranks: usize, rank: impl Fn(&Communicator, Way) -> Result + Sync) {
    let rank: &(dyn Fn(&Communicator, Way) -> Result + Sync) = &rank;
    for way in ways(ranks) {
        on_ranks(ranks, |comm| rank(comm, way).map_err(|error| format!("{way:?}: {error}").into()));
    }
}

pub(crate) fn sgd(ddp: &Ddp, lr: f64) -> Result<Sgd> {
    Ok(Sgd::new(ddp.parameters(), ParamsSgd { lr, ..Default::default() })?)
}

impl Way {
    pub(crate) fn options(self) -> Options {
        under(self.strategy).fault_tolerant(self.has_trainer)
    }

    /// Takes `count` steps of SGD at the rate `lr`.
    pub(crate) fn train(self, ddp: Ddp, lr: f64, count: u64, losses: &mut Losses) -> Result<(Weights, Vec<Step>)> {
        let optimizer = sgd(&ddp, lr)?;
        self.train_with(ddp, optimizer, count, losses)
    }

    pub(crate) fn train_with(
        self,
        mut ddp: Ddp,
        mut optimizer: Sgd,
        count: u64,
        losses: &mut Losses,
    ) -> Result<(Weights, Vec<Step>)> {
        let mut accumulate = |ddp: &mut Ddp| -> Result {
            let mut losses = losses(ddp, ddp.steps())?;
            let last = losses.pop();
            losses.iter().try_for_each(|(loss, weight)| ddp.accumulate(loss, *weight))?;
            Ok(last.map_or(Ok(()), |(loss, weight)| ddp.accumulate_last(&loss, weight))?)
        };
        let (mut steps, mut weights) = (Vec::new(), Weights::new());
        if !self.has_trainer {
            for _ in 0..count {
                accumulate(&mut ddp)?;
                steps.push(ddp.finish_step(&mut optimizer)?);
            }
            return Ok((ddp.weights()?, steps));
        }
        let mut trainer = Trainer::new(ddp, optimizer, ())?;
        while let Some(step) = trainer.step(|ddp, _, ()| {
            if ddp.steps() == count {
                weights = ddp.weights()?;
                return Ok(Next::Stop);
            }
            accumulate(ddp).map(|()| Next::Step)
        })? {
            steps.push(step);
        }
        Ok((weights, steps))
    }
}

/// A model as candle alone has it, with the first weights that `seeded(0, dtype)` gives.
pub(crate) fn alone<M>(dtype: DType, model: impl Fn(VarBuilder) -> candle_core::Result<M>) -> Result<(VarMap, M)> {
    let (first, solo) = (on_ranks(1, |comm| Ok(comm.clone())).remove(0), Options::default());
    let (mut ddp, _) = Ddp::build(&first, seeded(0, dtype), solo, |vb, _| model(vb))?;
    let varmap = varmap_of(&ddp.weights()?)?;
    let model = model(VarBuilder::from_varmap(&varmap, dtype, &Device::Cpu))?;
    Ok((varmap, model))
}

/// The weights after `count` steps of candle's own SGD.
pub(crate) fn train_alone(
    varmap: &VarMap,
    lr: f64,
    count: u64,
    loss: impl Fn(u64) -> Result<Tensor>,
) -> Result<Weights> {
    let mut optimizer = candle_nn::SGD::new(varmap.all_vars(), lr)?;
    (0..count).try_for_each(|step| -> Result { Ok(optimizer.backward_step(&loss(step)?)?) })?;
    Ok(weights_of(varmap))
}

/// A part of a model that is a unit where there are units.
pub(crate) enum Part<M> {
    Plain(M),
    Unit(dist_ddp::candle::Unit<M>),
}

impl<M: Send + Sync + 'static> Part<M> {
    pub(crate) fn new(
        units: Option<&dist_ddp::candle::Units>,
        vb: VarBuilder,
        new: impl Fn(VarBuilder) -> candle_core::Result<M> + Send + Sync + 'static,
    ) -> candle_core::Result<Self> {
        match units {
            Some(units) => units.wrap(vb, new).map(Self::Unit),
            None => new(vb).map(Self::Plain),
        }
    }

    pub(crate) fn call(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> candle_core::Result<Tensor> {
        match self {
            Self::Plain(module) => forward(module, input),
            Self::Unit(unit) => unit.call(input, forward),
        }
    }

    pub(crate) fn call_many(
        &self,
        inputs: &[&Tensor],
        forward: impl Fn(&M, &[Tensor]) -> candle_core::Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> candle_core::Result<Vec<Tensor>> {
        match self {
            Self::Plain(module) => forward(module, &inputs.iter().map(|&it| it.clone()).collect::<Vec<_>>()),
            Self::Unit(unit) => unit.call_many(inputs, forward),
        }
    }
}

/// Some rows of the input of a step.
pub(crate) fn rows(step: u64, rows: std::ops::Range<usize>, width: usize) -> Result<Tensor> {
    Ok(random(step, "input", &[rows.end, width])?.narrow(0, rows.start, rows.len())?)
}
