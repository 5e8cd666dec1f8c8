//! Tiny models, and running the program on them.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use candle_core::{DType, Device, Tensor};
use dist::ddp::candle::seeded;
use dist::nn::Init;
use serde_json::{Value, json};

pub(crate) const VOCABULARY: usize = 101;
pub(crate) const SPECIAL: [&str; 4] = ["<s>", "</s>", "<turn>", "<end>"];
pub(crate) const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{{ '\n' }}\
                                   {% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\n' }}{% endif %}";

/// Each family at sizes that divide nothing, and with the settings that only it has.
pub(crate) fn families() -> [(&'static str, Value); 5] {
    let llama3 = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16});
    [
        (
            "llama2",
            json!({"model_type": "llama", "num_key_value_heads": 3, "attention_bias": true, "mlp_bias": true, "pad_token_id": 5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ),
        (
            "llama3",
            json!({"model_type": "llama", "tie_word_embeddings": true, "rope_theta": 500.0, "rope_scaling": llama3, "eos_token_id": [1, 3]}),
        ),
        ("mistral", json!({"model_type": "mistral", "sliding_window": 5, "head_dim": 6})),
        (
            "qwen2",
            json!({"model_type": "qwen2", "tie_word_embeddings": true, "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 1}),
        ),
        (
            "qwen3",
            json!({"model_type": "qwen3", "head_dim": 14, "eos_token_id": null, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ),
    ]
}

/// A model's folder, within a temporary one for all else.
pub(crate) struct Model {
    parent: tempfile::TempDir,
    pub(crate) folder: PathBuf,
}

impl Model {
    pub(crate) fn plain() -> Self {
        Self::new(&json!({"model_type": "llama"}))
    }

    pub(crate) fn new(settings: &Value) -> Self {
        let mut config = json!({
            "vocab_size": VOCABULARY, "hidden_size": 30, "intermediate_size": 37, "num_hidden_layers": 3, "eos_token_id": 3,
            "num_attention_heads": 3, "num_key_value_heads": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 64,
        });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        let parent = tempfile::tempdir().unwrap();
        let model = Self { folder: parent.path().join("model"), parent };
        fs::create_dir(&model.folder).unwrap();
        model.write("model/config.json", config.to_string());
        model.write("model/tokenizer.json", tokenizer().to_string());
        model.set_template(TEMPLATE);
        candle_core::safetensors::save(&weights(&config), model.folder.join("model.safetensors")).unwrap();
        model
    }

    pub(crate) fn set_template(&self, template: &str) {
        let settings = json!({"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}, "chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"});
        self.write("model/tokenizer_config.json", settings.to_string());
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.parent.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Writes the file `data.jsonl`: ten rows of `input_ids`, from 2 to 23 tokens long.
    pub(crate) fn with_ids(self) -> Self {
        let row =
            |row: usize| (0..2 + row * 7 % 22).map(|at| (row * 31 + at * at * 5 + 5) % VOCABULARY).collect::<Vec<_>>();
        self.write("data.jsonl", lines((0..10).map(|at| json!({"input_ids": row(at)}))));
        self
    }

    /// The program with these space-separated words, in the temporary folder. A run that names no output saves none.
    pub(crate) fn command(&self, words: &str) -> Command {
        let saves = ["--export", "--checkpoint"].iter().any(|flag| words.contains(flag));
        let mut command = self.bare_command(words);
        command.args((words.starts_with("finetune") && !saves).then_some("--no-save"));
        command
    }

    pub(crate) fn bare_command(&self, words: &str) -> Command {
        // `cargo xtask package` tests one that it has installed.
        let program = std::env::var_os("DIST_LLAMA").unwrap_or(env!("CARGO_BIN_EXE_dist-llama").into());
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).current_dir(self.parent.path()).env("TMPDIR", self.parent.path());
        command
    }

    pub(crate) fn run(&self, words: &str) -> Output {
        self.command(words).output().unwrap()
    }

    #[track_caller]
    pub(crate) fn finetune(&self, flags: &str) -> Value {
        results(&self.run(&format!("finetune --model model --json {flags}")))
    }

    /// What a run that must fail says.
    #[track_caller]
    pub(crate) fn refusal(&self, words: &str) -> String {
        let output = self.run(words);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{words}: {output:?}");
        String::from_utf8_lossy(&output.stderr).into_owned()
    }
}

#[track_caller]
pub(crate) fn results(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_str(String::from_utf8_lossy(&output.stdout).lines().last().unwrap()).unwrap()
}

pub(crate) fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

#[track_caller]
pub(crate) fn assert_near(found: &Value, expected: &Value, tolerance: f64, case: impl std::fmt::Debug) {
    assert!(
        (found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() <= tolerance,
        "{found} for {expected}: {case:?}"
    );
}

pub(crate) fn load(file: impl AsRef<Path>) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(file, &Device::Cpu).unwrap()
}

/// The special tokens, then a line's end, then each printable ASCII character.
fn names() -> impl Iterator<Item = String> {
    SPECIAL.into_iter().map(String::from).chain(['\n'].into_iter().chain(' '..='~').map(String::from))
}

/// The tokens of a text in which `<` begins a special token, and `«` stands for that character itself.
pub(crate) fn ids(mut text: &str) -> Vec<usize> {
    std::iter::from_fn(|| {
        if let Some(rest) = text.strip_prefix('«') {
            text = rest;
            return names().position(|name| name == "<");
        }
        let (id, name) = names().enumerate().find(|(_, name)| text.starts_with(name))?;
        text = &text[name.len()..];
        Some(id)
    })
    .collect()
}

fn tokenizer() -> Value {
    let added = |(id, name)| json!({"id": id, "content": name, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let (first, text) =
        (json!({"SpecialToken": {"id": "<s>", "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
    json!({
        "version": "1.0",
        "added_tokens": SPECIAL.into_iter().enumerate().map(added).collect::<Vec<_>>(),
        "model": {"type": "BPE", "vocab": names().zip(0..).collect::<HashMap<_, _>>(), "merges": []},
        "decoder": {"type": "Fuse"},
        "post_processor": {
            "type": "TemplateProcessing", "single": [first, text], "pair": [first, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
    })
}

fn weights(config: &Value) -> HashMap<String, Tensor> {
    let (size, is) = (|key: &str| config[key].as_u64().map(|it| it as usize), |key: &str| config[key] == true);
    let (width, wide, heads) =
        (size("hidden_size").unwrap(), size("intermediate_size").unwrap(), size("num_attention_heads").unwrap());
    let head = size("head_dim").unwrap_or(width / heads);
    let (queries, keys) = (heads * head, size("num_key_value_heads").unwrap() * head);
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, width]),
        ("model.norm.weight".into(), vec![width]),
    ];
    shapes.extend((!is("tie_word_embeddings")).then(|| ("lm_head.weight".into(), vec![VOCABULARY, width])));
    for block in 0..size("num_hidden_layers").unwrap() {
        let mut add = |name: &str, shape: &[usize], has_bias: bool| {
            shapes.push((format!("model.layers.{block}.{name}.weight"), shape.to_vec()));
            shapes.extend(has_bias.then(|| (format!("model.layers.{block}.{name}.bias"), vec![shape[0]])));
        };
        for (name, outputs) in [("q", queries), ("k", keys), ("v", keys)] {
            add(
                &format!("self_attn.{name}_proj"),
                &[outputs, width],
                is("attention_bias") || config["model_type"] == "qwen2",
            );
        }
        add("self_attn.o_proj", &[width, queries], is("attention_bias"));
        for (name, shape) in [("gate", [wide, width]), ("up", [wide, width]), ("down", [width, wide])] {
            add(&format!("mlp.{name}_proj"), &shape, is("mlp_bias"));
        }
        ["input_layernorm", "post_attention_layernorm"].iter().for_each(|name| add(name, &[width], false));
        if config["model_type"] == "qwen3" {
            ["self_attn.q_norm", "self_attn.k_norm"].iter().for_each(|name| add(name, &[head], false));
        }
    }
    let draw = |(name, shape): (String, Vec<usize>)| {
        let init = if name.ends_with("norm.weight") {
            Init::Uniform { lo: 0.5, up: 1.5 }
        } else {
            Init::Uniform { lo: -0.4, up: 0.4 }
        };
        let values = seeded(0, DType::F32).get_with_hints(shape, &name, init).unwrap();
        (name, values)
    };
    shapes.into_iter().map(draw).collect()
}
