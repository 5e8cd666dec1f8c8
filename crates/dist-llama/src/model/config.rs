//! `config.json`, with the meanings and defaults that transformers gives it.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::files::{CONFIG, Folder, Object};

/// Far above any published model, and low enough that no product of two sizes overflows.
const LARGEST_SIZE: usize = 1 << 24;
const MOST_BLOCKS: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) mlp_width: usize,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_width: usize,
    /// For each block, how many keys a query sees, if not all.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) epsilon: f64,
    pub(crate) is_tied: bool,
    pub(crate) has_query_bias: bool,
    pub(crate) has_output_bias: bool,
    pub(crate) has_mlp_bias: bool,
    pub(crate) has_head_norms: bool,
    /// The angle by which each pair of a head turns from one token to the next.
    pub(crate) frequencies: Vec<f32>,
    /// The token whose embedding gets no gradient.
    pub(crate) padding: Option<u32>,
    pub(crate) attention_dropout: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// `None` if the setting is missing or null.
pub(crate) fn setting<T: DeserializeOwned>(object: &Object, key: &str) -> Result<Option<T>> {
    let value = object.get(key).filter(|value| !value.is_null());
    value.map(|value| T::deserialize(value).with_context(|| format!("`{key}` is {value}"))).transpose()
}

/// Fails unless each of these settings is missing, null or has the value that changes nothing.
pub(crate) fn refuse_others(object: &Object, neutral: &Value) -> Result<()> {
    for (key, neutral) in neutral.as_object().into_iter().flatten() {
        let is_neutral =
            |it: &Value| it.is_null() || it == neutral || (it.is_number() && it.as_f64() == neutral.as_f64());
        if let Some(value) = object.get(key).filter(|value| !is_neutral(value)) {
            bail!("`{key}` is {:.60}, which is not supported", value.to_string());
        }
    }
    Ok(())
}

impl Config {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let Some(json) = folder.json(CONFIG)? else {
            let hint = if folder.0.join("adapter_config.json").exists() { ", only an adapter" } else { "" };
            bail!(
                "{} has no {CONFIG}{hint}: --model takes a whole model, such as one from --export",
                folder.0.display()
            )
        };
        Self::new(&json).with_context(|| folder.0.join(CONFIG).display().to_string())
    }

    fn new(json: &Object) -> Result<Self> {
        let family = match setting::<String>(json, "model_type")?.context("it has no `model_type`")?.as_str() {
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            other => bail!("the architecture `{other}` is not supported, only llama, mistral, qwen2 and qwen3"),
        };
        let classes: Vec<String> = setting(json, "architectures")?.unwrap_or_default();
        let is_known = |class: &&String| {
            ["llama", "mistral", "qwen2", "qwen3"].iter().any(|it| class.to_lowercase() == format!("{it}forcausallm"))
        };
        if let Some(other) = classes.iter().find(|class| !is_known(class)) {
            bail!(
                "the architecture `{other}` is not supported, only the causal language models of llama, mistral, qwen2 and qwen3"
            );
        }
        let neutral = json!({"quantization_config": null, "partial_rotary_factor": 1, "rope_interleaved": false, "is_causal": true});
        refuse_others(json, &neutral)?;
        if json.get("hidden_act") != Some(&json!("swish")) {
            refuse_others(json, &json!({"hidden_act": "silu"}))?;
        }

        let size = |key: &str, default: Option<usize>| {
            let size = setting(json, key)?.or(default).with_context(|| format!("it has no `{key}`"))?;
            ensure!((1..=LARGEST_SIZE).contains(&size), "`{key}` is {size}, not from 1 to {LARGEST_SIZE}");
            Ok(size)
        };
        let flag = |key: &str| setting(json, key).map(Option::unwrap_or_default);
        let (width, heads, blocks) =
            (size("hidden_size", None)?, size("num_attention_heads", None)?, size("num_hidden_layers", None)?);
        let key_heads = match family {
            _ if json.contains_key("num_key_value_heads") => size("num_key_value_heads", Some(heads))?,
            Family::Llama => heads,
            Family::Mistral => 8,
            Family::Qwen2 | Family::Qwen3 => 32,
        };
        let head_width = size("head_dim", Some(if family == Family::Qwen3 { 128 } else { width / heads }))?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`num_key_value_heads` is {key_heads}, which does not divide {heads} heads"
        );
        ensure!(head_width.is_multiple_of(2), "`head_dim` is {head_width}, which a rotary embedding cannot halve");
        ensure!(blocks <= MOST_BLOCKS, "`num_hidden_layers` is {blocks}, and the limit is {MOST_BLOCKS}");

        let vocabulary = size("vocab_size", None)?;
        let has_bias = matches!(family, Family::Llama | Family::Qwen3) && flag("attention_bias")?;
        // As in Python, -1 is the last.
        let padding = setting::<i64>(json, "pad_token_id")?.map(|id| if id < 0 { id + vocabulary as i64 } else { id });
        Ok(Self {
            mlp_width: size("intermediate_size", None)?,
            windows: windows(json, family, blocks)?,
            epsilon: setting(json, "rms_norm_eps")?.unwrap_or(1e-6),
            is_tied: flag("tie_word_embeddings")?,
            has_query_bias: has_bias || family == Family::Qwen2,
            has_output_bias: has_bias,
            has_mlp_bias: family == Family::Llama && flag("mlp_bias")?,
            has_head_norms: family == Family::Qwen3,
            frequencies: frequencies(json, head_width)?,
            padding: padding.and_then(|id| id.try_into().ok()),
            attention_dropout: setting(json, "attention_dropout")?.unwrap_or(0.0),
            vocabulary,
            width,
            heads,
            key_heads,
            head_width,
        })
    }
}

fn windows(json: &Object, family: Family, blocks: usize) -> Result<Vec<Option<usize>>> {
    let window = if json.contains_key("sliding_window") { setting(json, "sliding_window")? } else { Some(4096) };
    if matches!(family, Family::Llama | Family::Mistral) {
        let window = window.filter(|_| family == Family::Mistral);
        let own = if window.is_some() { "sliding_attention" } else { "full_attention" };
        refuse_others(json, &json!({"layer_types": vec![own; blocks]}))?;
        ensure!(window != Some(0), "`sliding_window` is 0");
        return Ok(vec![window; blocks]);
    }
    let window = window.filter(|_| json.get("use_sliding_window") == Some(&Value::Bool(true)));
    ensure!(window != Some(0), "`sliding_window` is 0");
    let Some(kinds) = setting::<Vec<String>>(json, "layer_types")? else {
        let first = setting(json, "max_window_layers")?.unwrap_or(28);
        return Ok((0..blocks).map(|block| window.filter(|_| block >= first)).collect());
    };
    ensure!(kinds.len() == blocks, "`layer_types` has {} entries for {blocks} layers", kinds.len());
    let of_kind = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => {
            window.map(Some).context("`layer_types` needs `use_sliding_window` and a `sliding_window`")
        }
        other => bail!("`layer_types` has `{other}`, which is not supported"),
    };
    kinds.iter().map(of_kind).collect()
}

/// In `f32`, since the models were trained with that rounding.
fn frequencies(json: &Object, head_width: usize) -> Result<Vec<f32>> {
    let older = setting::<Object>(json, "rope_scaling")?.filter(|it| !it.is_empty());
    let key = if older.is_some() { "rope_scaling" } else { "rope_parameters" };
    let rope = older.map_or_else(|| setting(json, key).map(Option::unwrap_or_default), Ok)?;
    ensure!(!rope.values().any(Value::is_object), "`{key}` differs by layer, which is not supported");
    refuse_others(&rope, &json!({"partial_rotary_factor": 1}))?;
    let number = |name: &str, default: Option<f32>| {
        let number = setting(&rope, name)?.or(default).with_context(|| format!("`{key}` has no `{name}`"))?;
        ensure!(number > 0.0, "`{name}` is {number}");
        Ok(number)
    };
    let base = number("rope_theta", setting(json, "rope_theta")?.or(Some(10_000.0)))?;
    let plain = (0..head_width / 2).map(|pair| base.powf((2 * pair) as f32 / head_width as f32).recip());
    match setting::<String>(&rope, "rope_type")?.or(setting(&rope, "type")?).as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => number("factor", None).map(|factor| plain.map(|frequency| frequency / factor).collect()),
        Some("llama3") => {
            let [factor, low, high] = ["factor", "low_freq_factor", "high_freq_factor"].map(|name| number(name, None));
            let (factor, low, high, name) = (factor?, low?, high?, "original_max_position_embeddings");
            let context =
                setting(json, name)?.map_or_else(|| number(name, setting(json, "max_position_embeddings")?), Ok)?;
            // Pairs that turn often within the old context stay as they are, and those that hardly do are slowed down.
            let scaled = |frequency: f32| {
                let kept = ((context * frequency / std::f32::consts::TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            Ok(plain.map(scaled).collect())
        }
        Some(other) => {
            bail!("`{key}` has the `rope_type` `{other}`, which is not supported, only default, linear and llama3")
        }
    }
}
