//! Choosing the next token, with the settings of `generation_config.json`.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use dist::ddp::seed_for;
use serde_json::{Value, json};

use crate::args::Generate;
use crate::files::{CONFIG, Folder, GENERATION, Object};
use crate::model::{refuse_others, setting};

pub(super) struct Sampling {
    /// The tokens that end the text.
    pub(super) ends: Vec<u32>,
    temperature: f64,
    seed: u64,
    repetition_penalty: f32,
    top_k: usize,
    top_p: f64,
}

impl Sampling {
    pub(super) fn read(folder: &Folder, args: &Generate) -> Result<Self> {
        let name = if folder.0.join(GENERATION).exists() { GENERATION } else { CONFIG };
        Self::new(&folder.json(name)?.unwrap_or_default(), args).context(name)
    }

    fn new(json: &Object, args: &Generate) -> Result<Self> {
        let neutral = json!({
            "num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [],
            "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": null, "forced_bos_token_id": null,
            "forced_eos_token_id": null, "stop_strings": [],
        });
        refuse_others(json, &neutral)?;
        if args.temperature > 0.0 {
            refuse_others(json, &json!({"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}))?;
        }
        let ends = match json.get("eos_token_id") {
            Some(Value::Array(_)) => setting(json, "eos_token_id")?.unwrap_or_default(),
            _ => setting(json, "eos_token_id")?.into_iter().collect(),
        };
        Ok(Self {
            ends,
            temperature: args.temperature,
            seed: args.common.seed,
            repetition_penalty: setting(json, "repetition_penalty")?.unwrap_or(1.0),
            top_k: setting(json, "top_k")?.map_or(50, |count| if count == 0 { usize::MAX } else { count }),
            top_p: setting(json, "top_p")?.unwrap_or(1.0),
        })
    }

    pub(super) fn next(&self, mut logits: Vec<f32>, so_far: &[u32]) -> Result<u32> {
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        for &token in so_far.iter().collect::<HashSet<_>>() {
            let logit = &mut logits[token as usize];
            *logit *= if *logit < 0.0 { self.repetition_penalty } else { self.repetition_penalty.recip() };
        }
        let mut likeliest: Vec<_> = (0..).zip(logits).collect();
        let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let count = if self.temperature == 0.0 { 1 } else { self.top_k.min(likeliest.len()) };
        likeliest.select_nth_unstable_by(count - 1, order);
        likeliest.truncate(count);
        likeliest.sort_unstable_by(order);

        let weight = |logit: f32| (f64::from(logit - likeliest[0].1) / self.temperature.max(f64::MIN_POSITIVE)).exp();
        let add = |sum: &mut f64, (_, logit): &(u32, f32)| {
            *sum += weight(*logit);
            Some(*sum)
        };
        let sums: Vec<_> = likeliest.iter().scan(0.0, add).collect();
        let reaching = |share: f64| sums.partition_point(|sum| *sum < share).min(count - 1);
        let total = sums[reaching(self.top_p * sums[count - 1])];
        Ok(likeliest[reaching(total * seed_for(self.seed, 0, so_far.len() as u64) as f64 / u64::MAX as f64)].0)
    }
}
