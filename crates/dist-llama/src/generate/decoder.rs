//! This rank's part of the model, with what it remembers of the tokens so far.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use dist::Communicator;
use dist::nn::VarBuilder;
use dist::parallel::{TensorGroup, VocabularyEmbedding};

use crate::args::Layout;
use crate::layout::stages_of_blocks;
use crate::model::{Block, Cache, Config, Context, Head, Positions, embedding};

pub(super) struct Decoder {
    config: Config,
    dtype: DType,
    /// Each has one stage.
    pipeline: Communicator,
    embedding: Option<VocabularyEmbedding>,
    blocks: Vec<(Block, Cache)>,
    head: Option<Head>,
    seen: usize,
}

impl Decoder {
    /// Collective.
    pub(super) fn load(comm: &Communicator, layout: &Layout, config: Config, vb: VarBuilder) -> Result<Self> {
        let (tensor, stages) = (layout.tensor.get(), layout.pipeline.get());
        let mesh =
            comm.mesh(&[("data", comm.world_size() / layout.parts()), ("pipeline", stages), ("tensor", tensor)])?;
        let (pipeline, group) = (mesh.axis("pipeline")?.clone(), &TensorGroup::new(mesh.axis("tensor")?));
        let (stage, dtype) = (pipeline.rank(), vb.dtype());
        let own = stages_of_blocks(&config, stages).into_iter().enumerate().filter(|(_, of_block)| *of_block == stage);
        let blocks =
            own.map(|(index, _)| Ok((Block::new(&config, index, group, vb.clone())?, None))).collect::<Result<_>>()?;
        let embedding = (stage == 0).then(|| embedding(&config, group, vb.clone())).transpose()?;
        let head = (stage + 1 == stages).then(|| Head::new(&config, group, vb, embedding.as_ref())).transpose()?;
        comm.barrier()?;
        Ok(Self { config, dtype, pipeline, embedding, blocks, head, seen: 0 })
    }

    /// `tokens` begin with those of the last call. Only the last stage gets logits. Collective.
    pub(super) fn logits_after(&mut self, tokens: &[u32]) -> Result<Option<Vec<f32>>> {
        let (new, stage) = (std::mem::replace(&mut self.seen, tokens.len())..tokens.len(), self.pipeline.rank());
        let mut x = match &self.embedding {
            Some(embedding) => embedding.forward(&Tensor::new(&tokens[new.clone()], &Device::Cpu)?.unsqueeze(0)?)?,
            None => {
                let mut values = vec![0f32; new.len() * self.config.width];
                self.pipeline.recv(&mut values, stage - 1)?;
                Tensor::from_vec(values, (1, new.len(), ()), &Device::Cpu)?.to_dtype(self.dtype)?
            }
        };
        let positions = Positions::new(&self.config, new.clone(), &Device::Cpu)?;
        for (block, cache) in &mut self.blocks {
            x = block.forward(&x, &positions, Context::Cached(cache))?;
        }
        let floats = |x: Tensor| x.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
        match &self.head {
            Some(head) => Ok(Some(floats(x.narrow(1, new.len() - 1, 1)?.apply(&head.norm)?.apply(&head.output)?)?)),
            None => Ok(self.pipeline.send(&floats(x)?, stage + 1).map(|()| None)?),
        }
    }
}
