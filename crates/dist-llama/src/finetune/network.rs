//! The model as units, and its loss on some examples.

use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor};
use dist::ddp::candle::{Unit, Units};
use dist::nn::VarBuilder;
use dist::nn::loss::IGNORED;
use dist::parallel::{TensorGroup, VocabularyEmbedding};

use crate::layout::stages_of_blocks;
use crate::model::{Block, Config, Context, Head, Positions, embedding};
use crate::tokenizer::Token;

/// The examples of one pass, one after the other, with no padding.
#[derive(Default)]
pub(super) struct MicroBatch {
    pub(super) inputs: Vec<u32>,
    targets: Vec<u32>,
    lengths: Vec<usize>,
}

/// As few as hold `examples` with at most `limit` tokens each, or one example. Each comes with the tokens that its loss is the mean of.
pub(super) fn micro_batches(examples: &[Vec<Token>], limit: usize) -> Vec<(MicroBatch, usize)> {
    let mut all = Vec::<(MicroBatch, usize)>::new();
    for example in examples {
        // What follows the last token that counts has no effect on the loss.
        let Some(len) = example.iter().rposition(|(_, counts)| *counts).filter(|len| *len > 0) else { continue };
        let has_room = all.last().is_some_and(|(last, _)| last.inputs.len() + len <= limit);
        let (mut batch, weight) = all.pop_if(|_| has_room).unwrap_or_default();
        batch.inputs.extend(example[..len].iter().map(|(id, _)| id));
        batch.targets.extend(example[1..=len].iter().map(|&(id, counts)| if counts { id } else { IGNORED }));
        batch.lengths.push(len);
        all.push((batch, weight + example[1..].iter().filter(|(_, counts)| *counts).count()));
    }
    all
}

pub(super) struct Network {
    config: Arc<Config>,
    device: Device,
    embedding: Unit<VocabularyEmbedding>,
    blocks: Vec<Unit<Block>>,
    head: Unit<Head>,
}

impl Network {
    pub(super) fn new(config: &Config, stages: usize, vb: VarBuilder, units: &Units) -> Result<Self> {
        let config = Arc::new(config.clone());
        let shared = || (config.clone(), TensorGroup::of(units));
        let block = |(index, stage)| {
            let (config, group) = shared();
            units.stage(stage).wrap(vb.clone(), move |vb| Block::new(&config, index, &group, vb))
        };
        let (first, last) = (shared(), shared());
        Ok(Self {
            embedding: units.wrap(vb.clone(), move |vb| embedding(&first.0, &first.1, vb))?,
            blocks: stages_of_blocks(&config, stages).into_iter().enumerate().map(block).collect::<Result<_>>()?,
            head: units.stage(stages - 1).wrap(vb.clone(), move |vb| Head::new(&last.0, &last.1, vb, None))?,
            device: vb.device().clone(),
            config,
        })
    }

    /// What a stage makes of that which has `arrived` from the one before. The last gives the loss.
    pub(super) fn forward(&self, stage: usize, batch: &MicroBatch, mut arrived: Vec<Tensor>) -> Result<Tensor> {
        let MicroBatch { inputs, targets, lengths } = batch;
        let mut x = arrived.pop().map_or_else(|| self.embed(inputs), Ok)?;
        let positions = Positions::new(&self.config, lengths.iter().flat_map(|len| 0..*len), &self.device)?;
        for block in self.blocks.iter().filter(|block| block.stage() == stage) {
            let (positions, lengths) = (positions.clone(), lengths.clone());
            x = block.call(&x, move |block, x| block.forward(x, &positions, Context::Packed(&lengths)))?;
        }
        if stage < self.head.stage() {
            return Ok(x);
        }
        let targets = self.row(targets)?;
        self.head.call(&x, move |head, x| head.output.cross_entropy(&x.apply(&head.norm)?, &targets))
    }

    fn embed(&self, inputs: &[u32]) -> Result<Tensor> {
        let ids = self.row(inputs)?;
        let x = self.embedding.forward(&ids)?;
        match self.config.padding.filter(|padding| inputs.contains(padding)) {
            Some(padding) => ids.eq(padding)?.unsqueeze(2)?.broadcast_as(x.shape())?.where_cond(&x.detach(), &x),
            None => Ok(x),
        }
    }

    fn row(&self, ids: &[u32]) -> Result<Tensor> {
        Tensor::from_slice(ids, (1, ids.len()), &self.device)
    }
}
