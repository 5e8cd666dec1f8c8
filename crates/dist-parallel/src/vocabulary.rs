//! A language model's first and last layer, of which each rank has some of the tokens. The two may be tied.

use candle_core::{D, DType, Module, Result, Tensor, bail};
use dist_nn::loss::{IGNORED, linear_cross_entropy};
use dist_nn::{Classes, Embedding, VarBuilder, linear_cross_entropy_of_part};

use crate::group::{Call, digest, lift};
use crate::{ColumnLinear, TensorGroup};

/// Begins a collective on some tokens, and gives them. Other examples on another rank would not show in the loss.
#[track_caller]
fn agree_on(group: &TensorGroup, name: &'static str, tokens: &Tensor) -> Result<Option<(Call, Vec<i64>)>> {
    let Some(call) = group.begin(name, tokens, None)? else { return Ok(None) };
    let all = tokens.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    call.agree(digest(all.iter().map(|token| *token as usize)), "their tokens")?;
    Ok(Some((call, all)))
}

/// `dist::nn::Embedding` with a split table. It takes whole tokens, and gives a whole tensor.
#[derive(Clone, Debug)]
pub struct VocabularyEmbedding {
    group: TensorGroup,
    vocabulary: usize,
    rows: Embedding,
}

impl VocabularyEmbedding {
    /// One of which this rank has its [`share`](TensorGroup::share) of the `vocabulary`.
    pub fn new(group: &TensorGroup, vocabulary: usize, width: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self { group: group.clone(), vocabulary, rows: dist_nn::embedding(vocabulary, width, group.parts(vb, 0))? })
    }

    /// The last layer of a model that ties it to this one, on the same memory.
    pub fn tied(&self) -> VocabularyLinear {
        let layer = dist_nn::Linear::new(self.rows.embeddings().clone(), None);
        VocabularyLinear { logits: ColumnLinear { group: self.group.clone(), layer }, vocabulary: self.vocabulary }
    }
}

impl Module for VocabularyEmbedding {
    #[track_caller]
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let Some((_, all)) = agree_on(&self.group, "VocabularyEmbedding", tokens)? else {
            return self.rows.forward(tokens);
        };
        // candle gives zeros for the largest index.
        let is_unknown = |token: &&i64| **token as usize >= self.vocabulary && **token != i64::from(u32::MAX);
        if let Some(token) = all.iter().find(is_unknown) {
            bail!("there is no token {token} in a vocabulary of {}", self.vocabulary)
        }
        let own = self.group.share(self.vocabulary);
        let row = |token: i64| if own.contains(&(token as usize)) { token as u32 - own.start as u32 } else { u32::MAX };
        let rows = Tensor::from_iter(all.into_iter().map(row), tokens.device())?.reshape(tokens.shape())?;
        self.group.allreduce(&self.rows.forward(&rows)?)
    }
}

/// The layer that gives logits, of which each rank has its share. As a [`Module`] it gives all of them.
#[derive(Clone, Debug)]
pub struct VocabularyLinear {
    logits: ColumnLinear,
    vocabulary: usize,
}

impl VocabularyLinear {
    /// Under `Ddp::build`, the `VarBuilder` of a [`VocabularyEmbedding`] ties it to that, also from another stage.
    pub fn new(group: &TensorGroup, width: usize, vocabulary: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self { logits: ColumnLinear::new(group, width, vocabulary, bias, vb)?, vocabulary })
    }

    /// `dist::nn::loss::linear_cross_entropy` over the split logits, of which two numbers a token travel.
    ///
    /// In `f64` and on GPUs the logits are gathered.
    #[track_caller]
    pub fn cross_entropy(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let ColumnLinear { group, layer } = &self.logits;
        let Some((Call { comm, .. }, all)) = agree_on(group, "VocabularyLinear::cross_entropy", targets)? else {
            return linear_cross_entropy(hidden, layer, targets);
        };
        if !layer.has_kernel(hidden) {
            let counted = (0..).zip(all).filter(|(_, target)| *target != i64::from(IGNORED));
            let (places, targets): (Vec<u32>, Vec<i64>) = counted.unzip();
            let rows = hidden.flatten_to(D::Minus2)?.index_select(&Tensor::new(places, hidden.device())?, 0)?;
            let wide = if hidden.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            return dist_nn::loss::cross_entropy(
                &self.forward(&rows)?.to_dtype(wide)?,
                &Tensor::new(targets, hidden.device())?,
            );
        }
        let combine = Box::new(move |own: &mut [[f32; 2]]| {
            let mut all = vec![[0.0; 2]; own.len() * comm.world_size()];
            lift(comm.all_gather(own.as_flattened(), all.as_flattened_mut()))?;
            let tokens = own.len();
            for (token, own) in own.iter_mut().enumerate() {
                let parts = || all[token..].iter().step_by(tokens).map(|part| part.map(f64::from));
                let largest = parts().fold(f64::MIN, |largest, [sum, _]| largest.max(sum));
                let sum = largest + parts().map(|[sum, _]| (sum - largest).exp()).sum::<f64>().ln();
                *own = [sum as f32, parts().map(|[_, target]| target).sum::<f64>() as f32];
            }
            Ok(())
        });
        let (first, most) = (group.share(self.vocabulary).start, self.vocabulary.div_ceil(group.size()));
        let part = Classes { first, total: self.vocabulary, most, combine };
        linear_cross_entropy_of_part(&group.copy(hidden)?, layer, targets, Some(part))
    }
}

impl Module for VocabularyLinear {
    #[track_caller]
    fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        self.logits.group.gather(&self.logits.forward(hidden)?, hidden.rank().saturating_sub(1))
    }
}
