//! The model as units, and its loss on some examples.

use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor};
use dist::ddp::candle::{Unit, Units};
use dist::nn::loss::{IGNORED, linear_cross_entropy};
use dist::nn::{Embedding, VarBuilder};

use crate::model::{Block, Config, Context, Head, Positions, embedding};
use crate::tokenizer::Token;

/// The examples of one pass, one after the other, with no padding.
#[derive(Default)]
pub(super) struct MicroBatch {
    pub(super) inputs: Vec<u32>,
    targets: Vec<u32>,
    lengths: Vec<usize>,
    /// The tokens that its loss is the mean of.
    pub(super) weight: usize,
}

/// As few as hold `examples` with at most `limit` tokens each, or one example.
pub(super) fn micro_batches(examples: &[Vec<Token>], limit: usize) -> Vec<MicroBatch> {
    let mut all = Vec::<MicroBatch>::new();
    for example in examples {
        // What follows the last token that counts has no effect on the loss.
        let Some(len) = example.iter().rposition(|(_, counts)| *counts).filter(|len| *len > 0) else { continue };
        let has_room = all.last().is_some_and(|last| last.inputs.len() + len <= limit);
        let mut batch = all.pop_if(|_| has_room).unwrap_or_default();
        batch.inputs.extend(example[..len].iter().map(|(id, _)| id));
        batch.targets.extend(example[1..=len].iter().map(|&(id, counts)| if counts { id } else { IGNORED }));
        batch.weight += example[1..].iter().filter(|(_, counts)| *counts).count();
        batch.lengths.push(len);
        all.push(batch);
    }
    all
}

pub(super) struct Network {
    config: Arc<Config>,
    embedding: Unit<Embedding>,
    blocks: Vec<Unit<Block>>,
    head: Unit<Head>,
}

impl Network {
    pub(super) fn new(config: &Config, vb: VarBuilder, units: &Units) -> Result<Self> {
        let config = Arc::new(config.clone());
        let block = |index| {
            let config = config.clone();
            units.wrap(vb.clone(), move |vb| Block::new(&config, index, vb))
        };
        let (of_embedding, of_head) = (config.clone(), config.clone());
        Ok(Self {
            embedding: units.wrap(vb.clone(), move |vb| embedding(&of_embedding, vb))?,
            blocks: (0..config.windows.len()).map(block).collect::<Result<_>>()?,
            head: units.wrap(vb.clone(), move |vb| Head::new(&of_head, vb))?,
            config,
        })
    }

    pub(super) fn loss(&self, MicroBatch { inputs, targets, lengths, .. }: &MicroBatch) -> Result<Tensor> {
        let row = |ids: &[u32]| Tensor::from_slice(ids, (1, ids.len()), &Device::Cpu);
        let (ids, targets) = (row(inputs)?, row(targets)?);
        let mut x = self.embedding.forward(&ids)?;
        if let Some(padding) = self.config.padding.filter(|padding| inputs.contains(padding)) {
            x = ids.eq(padding)?.unsqueeze(2)?.broadcast_as(x.shape())?.where_cond(&x.detach(), &x)?;
        }
        let positions = Positions::new(&self.config, lengths.iter().flat_map(|len| 0..*len))?;
        for block in &self.blocks {
            let (positions, lengths) = (positions.clone(), lengths.clone());
            x = block.call(&x, move |block, x| block.forward(x, &positions, Context::Packed(&lengths)))?;
        }
        self.head.call(&x, move |head, x| linear_cross_entropy(&x.apply(&head.norm)?, &head.output, &targets))
    }
}
