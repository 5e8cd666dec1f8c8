//! `generate`: continuing a prompt, token by token.

mod decoder;
mod sampling;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use decoder::Decoder;
use sampling::Sampling;
use serde_json::json;

use crate::args::{Generate, Ids};
use crate::files::Folder;
use crate::layout::launch;
use crate::model::{Config, check_weights};
use crate::tokenizer::Tokenizer;

pub(crate) fn run(args: &Generate) -> Result<ExitCode> {
    let to_start = if args.prepared.is_some() {
        None
    } else {
        args.layout.ranks_to_start()?.filter(|ranks| *ranks > 1 || args.layout.parts() > 1)
    };
    let ranks = to_start.unwrap_or(dist::Config::from_env()?.world_size);
    let model = args.prepared.as_ref().unwrap_or(&args.common.model);
    let folder = Folder::find(model, |folder| args.layout.check(&Config::read(folder)?, ranks, 1))?;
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

    let weights = folder.weights()?;
    check_weights(&config, &weights)?;
    if to_start.is_some() {
        return launch(ranks, &[], &[&folder.0]);
    }

    let comm = dist::init()?;
    let mut decoder = Decoder::load(&comm, &args.layout, config, weights.source(args.common.dtype.into()))?;
    let mut stdout: Box<dyn Write> = if comm.rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
    let (first, started) = (tokens.len(), Instant::now());
    let text_of = |ids: &[u32]| tokenizer.as_ref().map(|tokenizer| tokenizer.decode(ids)).transpose();
    let mut shown = String::new();
    while tokens.len() - first < args.max_tokens && !tokens[first..].last().is_some_and(|it| sampling.ends.contains(it))
    {
        // One rank draws for all, which would otherwise part ways over a difference in rounding.
        let (logits, last) = (decoder.logits_after(&tokens)?, comm.world_size() - 1);
        let mut token =
            [logits.filter(|_| comm.rank() == last).map_or(Ok(0), |logits| sampling.next(logits, &tokens))?];
        comm.broadcast(&mut token, last)?;
        tokens.extend(token);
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
    Ok(ExitCode::SUCCESS)
}
