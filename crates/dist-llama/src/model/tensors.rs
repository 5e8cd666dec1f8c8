//! Holding a model's files to its configuration, before anything large is read.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use dist::nn::var_builder::SimpleBackend;
use dist::nn::{Init, VarBuilder};
use dist::parallel::{SafetensorsFiles, TensorGroup};

use super::{Block, Config, EMBEDDING, Head, embedding};
use crate::files::CONFIG;

const HEAD: &str = "lm_head.weight";

/// Fails unless the files have just the tensors that the model uses, in their shapes.
pub(crate) fn check_weights(config: &Config, weights: &SafetensorsFiles) -> Result<()> {
    let asked = Mutex::default();
    let vb = VarBuilder::from_backend(Box::new(Shapes(&asked)), DType::F32, Device::Cpu);
    let group = &TensorGroup::alone();
    embedding(config, group, vb.clone())?;
    (0..config.windows.len()).try_for_each(|index| Block::new(config, index, group, vb.clone()).map(drop))?;
    Head::new(config, group, vb, None)?;

    let (asked, mut found) = (asked.into_inner()?, weights.shapes().collect::<BTreeMap<_, _>>());
    for (name, shape) in &asked {
        match found.remove(name.as_str()) {
            Some(own) => {
                ensure!(own == shape.dims(), "`{name}` has the shape {own:?}, but {CONFIG} makes it {:?}", shape.dims())
            }
            None => bail!("the model's files have no `{name}`, which {CONFIG} asks for"),
        }
    }
    if found.remove(HEAD).is_some() {
        let is_same =
            weights.checksum(HEAD, usize::MAX)? == weights.checksum(&format!("{EMBEDDING}.weight"), usize::MAX)?;
        ensure!(is_same, "`tie_word_embeddings` is true, but the files have a `{HEAD}` of its own: set it to false");
    }
    // Old files have the rotary embedding's frequencies, which follow from the configuration.
    if let Some(unused) = found.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
        bail!("the model's files have `{unused}`, which the model of this {CONFIG} would ignore");
    }
    Ok(())
}

struct Shapes<'a>(&'a Mutex<BTreeMap<String, Shape>>);

impl SimpleBackend for Shapes<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.0.lock().expect("one thread has it").insert(name.to_owned(), shape.clone());
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("`{name}` has no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
