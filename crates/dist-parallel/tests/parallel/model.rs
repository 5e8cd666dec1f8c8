//! A small language model whose sizes divide nothing, and its training.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Unit, seeded};
use dist_ddp::{Options, Sampler, Step};
use dist_nn::{Lora, Optimizer, ParamsAdamW, RmsNorm, VarBuilder};
use dist_parallel::*;
use dist_transport::testing::Simulation;

const VOCABULARY: usize = 13;
const WIDTH: usize = 10;
const BLOCKS: usize = 5;

pub(crate) fn simulate<R: Send>(ranks: usize, rank: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    Simulation::new(ranks).run(|backend| rank(Communicator::new(backend)))
}

struct Block {
    norm: RmsNorm,
    heads: Heads,
    inputs: [ColumnLinear; 3],
    query_norm: RmsNorm,
    output: RowLinear,
    mlp: SwiGlu,
}

impl Block {
    fn new(group: &TensorGroup, vb: VarBuilder) -> Result<Self> {
        let (heads, widen) =
            (Heads::new(group, 9, 3, 2)?, |name| ColumnLinear::new(group, WIDTH, 7, true, vb.pp(name)));
        Ok(Self {
            norm: dist_nn::rms_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            inputs: [
                heads.queries(WIDTH, true, vb.pp("q"))?,
                heads.keys(WIDTH, false, vb.pp("k"))?,
                heads.keys(WIDTH, true, vb.pp("v"))?,
            ],
            query_norm: dist_nn::rms_norm(2, 0.1, group.summed(vb.pp("q_norm")))?,
            output: heads.output(WIDTH, true, vb.pp("o"))?,
            mlp: SwiGlu::new(widen("gate")?, widen("up")?, RowLinear::new(group, 7, WIDTH, true, vb.pp("down"))?),
            heads,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [q, k, v] = ColumnLinear::forward_together(self.inputs.each_ref(), &x.apply(&self.norm)?)?;
        let q = q.reshape(((), 2))?.apply(&self.query_norm)?.reshape(q.shape())?;
        let x = (x + self.heads.attention().causal(true).forward(&q, &k, &v)?.apply(&self.output)?)?;
        x.apply(&self.norm)?.apply(&self.mlp)? + x
    }
}

pub(crate) struct Model {
    embedding: Unit<VocabularyEmbedding>,
    blocks: Vec<Unit<Block>>,
    head: Unit<VocabularyLinear>,
    /// It is in no unit, and so on all stages.
    gain: Tensor,
}

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) options: Options,
    pub(crate) stages: usize,
    pub(crate) pipeline: Pipeline,
    pub(crate) dtype: DType,
    pub(crate) has_lora: bool,
}

impl Case {
    pub(crate) fn new(tensor: usize, pipeline: usize) -> Self {
        let options = Options::default().tensor(tensor).pipeline(pipeline).max_grad_norm(0.5);
        Self { options, stages: pipeline, pipeline: Pipeline::default(), dtype: DType::F32, has_lora: false }
    }

    pub(crate) fn with(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }

    pub(crate) fn build(&self, comm: &Communicator) -> dist_ddp::Result<(Ddp, AdamW, Model)> {
        let (mut source, mut options) = (seeded(1, self.dtype), self.options.clone());
        if self.has_lora {
            source = Lora::new(2, ["q", "k", "o", "down"])?.adapt(source, seeded(2, DType::F32));
            options = options.train_only(Lora::PARAMETERS);
        }
        let (mut ddp, model) = Ddp::build(comm, source.clone(), options, |vb, units| {
            let (first, last) = (TensorGroup::of(units), TensorGroup::of(units));
            let block = |at| {
                let group = TensorGroup::of(units);
                units.stage(at * self.stages / BLOCKS).wrap(vb.pp(at), move |vb| Block::new(&group, vb))
            };
            Ok(Model {
                gain: vb.get_with_hints(WIDTH, "gain", dist_nn::Init::Const(0.5))?,
                embedding: units
                    .wrap(vb.pp("table"), move |vb| VocabularyEmbedding::new(&first, VOCABULARY, WIDTH, vb))?,
                blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
                head: units
                    .wrap(vb.pp("table"), move |vb| VocabularyLinear::new(&last, WIDTH, VOCABULARY, false, vb))?,
            })
        })?;
        ddp.keep_source(source);
        let optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 0.01, eps: 1e-4, ..Default::default() })?;
        Ok((ddp, optimizer, model))
    }

    /// Adds the next batch to the step.
    pub(crate) fn accumulate(&self, ddp: &mut Ddp, model: &Model, sampler: &mut Sampler) -> dist_ddp::Result<()> {
        let batches = micro_batches(sampler.next_batch(ddp.comm()));
        self.pipeline.accumulate(ddp, &batches, |stage, example, arrived| model.forward(stage, *example, arrived))
    }

    /// Each step, then the loss of an evaluation, and the weights.
    pub(crate) fn train(&self, comm: &Communicator, steps: usize) -> dist_ddp::Result<Outcome> {
        let ((mut ddp, mut optimizer, model), mut sampler) = (self.build(comm)?, sampler());
        let step = |_| self.accumulate(&mut ddp, &model, &mut sampler).and_then(|()| ddp.finish_step(&mut optimizer));
        let steps = (0..steps).map(step).collect::<dist_ddp::Result<_>>()?;
        let batches = micro_batches(Sampler::evaluation(comm, 3, 1)?.flatten());
        let (loss, weight) =
            self.pipeline.evaluate(&mut ddp, &batches, |stage, it, arrived| model.forward(stage, *it, arrived))?;
        let evaluated = ddp.weighted_mean(loss, weight)?;
        ddp.check_replicas()?;
        Ok(Outcome { steps, evaluated, weights: ddp.weights()? })
    }
}

pub(crate) fn sampler() -> Sampler {
    Sampler::new(50, 7, 3).unwrap()
}

/// One for each example, whose lengths differ.
pub(crate) fn micro_batches(examples: impl IntoIterator<Item = usize>) -> Vec<(usize, usize)> {
    examples.into_iter().map(|example| (example, 1 + example % 6)).collect()
}

impl Model {
    /// The targets travel with the activations.
    pub(crate) fn forward(&self, stage: usize, example: usize, arrived: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let tokens = |skipped: usize| {
            let all = (skipped..skipped + 1 + example % 6).map(|at| ((example + at * at) % VOCABULARY) as u32);
            Tensor::from_iter(all, &Device::Cpu)?.unsqueeze(0)
        };
        let (x, targets) = match &arrived[..] {
            [x, targets] => (x.clone(), targets.clone()),
            _ => (self.embedding.forward(&tokens(0)?)?.broadcast_mul(&self.gain)?, tokens(1)?),
        };
        let x = self.blocks.iter().filter(|block| block.stage() == stage).try_fold(x, |x, block| x.apply(block))?;
        if stage < self.head.stage() {
            return Ok(vec![x, targets]);
        }
        Ok(vec![self.head.call(&x.broadcast_mul(&self.gain)?, move |head, x| head.cross_entropy(x, &targets))?])
    }
}

pub(crate) struct Outcome {
    pub(crate) steps: Vec<Step>,
    evaluated: f64,
    pub(crate) weights: HashMap<String, Tensor>,
}

#[track_caller]
pub(crate) fn assert_near(found: f64, expected: f64, what: impl std::fmt::Debug) {
    assert!((found - expected).abs() <= 1e-4 * expected.abs().max(1.0), "{found} for {expected}: {what:?}");
}

#[track_caller]
pub(crate) fn assert_same_weights(found: &HashMap<String, Tensor>, expected: &HashMap<String, Tensor>) {
    assert_eq!(found.len(), expected.len());
    for (name, expected) in expected {
        let worst = (&found[name] - expected).and_then(|it| it.abs()?.max_all()?.to_dtype(DType::F64)?.to_scalar());
        assert_near(worst.unwrap(), 0.0, name);
    }
}

impl Outcome {
    #[track_caller]
    pub(crate) fn assert_like(&self, expected: &Self, case: &Case) {
        for (found, expected) in self.steps.iter().zip(&expected.steps) {
            assert_eq!(found.weight, expected.weight);
            assert_near(found.loss, expected.loss, &case.options);
            assert_near(found.grad_norm.unwrap(), expected.grad_norm.unwrap(), &case.options);
        }
        assert_near(self.evaluated, expected.evaluated, &case.options);
        assert_same_weights(&self.weights, &expected.weights);
    }
}
