//! `generate`: continuing a prompt, token by token.

mod sampling;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use candle_core::{DType, Device, Module, Tensor};
use dist::nn::{Embedding, VarBuilder};
use sampling::Sampling;
use serde_json::json;

use crate::args::{Generate, Ids};
use crate::files::{Folder, Weights};
use crate::model::{Block, Cache, Config, Context, Head, Positions, check_weights, embedding};
use crate::tokenizer::Tokenizer;

pub(crate) fn run(args: &Generate) -> Result<()> {
    let folder = Folder::find(&args.common.model, |folder| Config::read(folder).map(drop))?;
    let (config, tokenizer) = (Config::read(&folder)?, Tokenizer::read(&folder)?);
    let mut sampling = Sampling::read(&folder, args)?;
    let mut tokens = match (&args.prompt_ids, args.prompt.as_deref().unwrap_or_default()) {
        (Some(Ids(ids)), _) => ids.clone(),
        (None, prompt) => {
            let tokenizer = tokenizer.as_ref().context("the model has no tokenizer.json: give --prompt-ids")?;
            let is_chat = tokenizer.has_template() && !args.raw;
            sampling.ends.extend(tokenizer.end.into_iter().chain(tokenizer.turn_end().filter(|_| is_chat)));
            if is_chat { tokenizer.encode_prompt(prompt)? } else { tokenizer.encode(prompt, true)? }
        }
    };
    ensure!(!tokens.is_empty(), "the prompt is empty");
    if let Some(id) = tokens.iter().find(|id| **id as usize >= config.vocabulary) {
        bail!("the prompt has the token {id}, but the model has only {}", config.vocabulary);
    }

    let mut decoder = Decoder::load(config, &Weights::open(&folder)?, args.common.dtype.into())?;
    let (first, started, mut stdout) = (tokens.len(), Instant::now(), io::stdout());
    let text_of = |ids: &[u32]| tokenizer.as_ref().map(|tokenizer| tokenizer.decode(ids)).transpose();
    let mut shown = String::new();
    while tokens.len() - first < args.max_tokens && !tokens[first..].last().is_some_and(|it| sampling.ends.contains(it))
    {
        tokens.push(sampling.next(decoder.logits_after(&tokens)?, &tokens)?);
        // A token may be only a part of a character.
        let text = text_of(&tokens[first..])?.unwrap_or_default();
        if let Some(new) = text.trim_end_matches(char::REPLACEMENT_CHARACTER).strip_prefix(&shown) {
            write!(stdout, "{new}").and_then(|()| stdout.flush())?;
            shown += new;
        }
    }
    let (ids, seconds) = (&tokens[first..], started.elapsed().as_secs_f64());
    let text = text_of(ids)?;
    let numbers = || ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    writeln!(
        stdout,
        "{}",
        text.as_ref().map_or_else(numbers, |text| text.strip_prefix(&shown).unwrap_or_default().into())
    )?;
    if args.common.json {
        writeln!(stdout, "{}", json!({"ids": ids, "text": text, "tokens_per_second": ids.len() as f64 / seconds}))?;
    }
    Ok(())
}

/// The model, with what it remembers of the tokens so far.
struct Decoder {
    config: Config,
    embedding: Embedding,
    blocks: Vec<(Block, Cache)>,
    head: Head,
    seen: usize,
}

impl Decoder {
    fn load(config: Config, weights: &Weights, dtype: DType) -> Result<Self> {
        let read = |name: String| Ok((name.clone(), weights.read(&name)?.to_dtype(dtype)?));
        let tensors = check_weights(&config, weights)?.into_iter().map(read).collect::<Result<_>>()?;
        let vb = VarBuilder::from_tensors(tensors, dtype, &Device::Cpu);
        let block = |index| Ok((Block::new(&config, index, vb.clone())?, None));
        let blocks = (0..config.windows.len()).map(block).collect::<Result<_>>()?;
        Ok(Self { embedding: embedding(&config, vb.clone())?, head: Head::new(&config, vb)?, blocks, config, seen: 0 })
    }

    /// `tokens` begin with those of the last call.
    fn logits_after(&mut self, tokens: &[u32]) -> candle_core::Result<Vec<f32>> {
        let new = std::mem::replace(&mut self.seen, tokens.len())..tokens.len();
        let positions = Positions::new(&self.config, new.clone())?;
        let mut x = self.embedding.forward(&Tensor::new(&tokens[new.clone()], &Device::Cpu)?.unsqueeze(0)?)?;
        for (block, cache) in &mut self.blocks {
            x = block.forward(&x, &positions, Context::Cached(cache))?;
        }
        let last = x.narrow(1, new.len() - 1, 1)?;
        last.apply(&self.head.norm)?.apply(&self.head.output)?.flatten_all()?.to_dtype(DType::F32)?.to_vec1()
    }
}
