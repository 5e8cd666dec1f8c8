//! The program `finetune` on the GPUs, beside the same run on the CPU.

use std::collections::HashMap;
use std::process::Command;
use std::{env, fs};

use candle_core::DType;
use candle_nn::Init;
use dist_ddp::candle::seeded;
use serde_json::{Value, json};

use super::Needs::Alone;
use super::{Case, ONLY_NCCL, case};
use crate::job::Setting;

/// The case's one rank only starts the program, which starts its own.
const SETTINGS: &[Setting] = &[(None, "FOLDER", "{}"), (None, "GPUS", "{gpus}"), ONLY_NCCL];
/// Two ranks, on however few GPUs.
const PAIR: &[Setting] = &[(None, "FOLDER", "{}"), (None, "GPUS", "2")];

pub(super) const CASES: &[Case] = &[
    case("training/finetune", Alone, |_| compare("--strategy full-shard", 1e-3)).with(SETTINGS),
    case("training/finetune-lora", Alone, |_| compare("--lora 2 --dtype bf16 --recompute", 0.1)).with(SETTINGS),
    case("training/finetune-pipeline", Alone, |_| compare("--pipeline 2", 1e-3)).with(PAIR),
    case("training/finetune-tensor", Alone, |_| compare("--tensor 2", 1e-3)).with(PAIR),
];

const VOCABULARY: usize = 11;
const WIDTH: usize = 8;
const BLOCKS: usize = 2;

fn write_model_and_data() {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": BLOCKS, "num_attention_heads": 2, "tie_word_embeddings": true,
    });
    let mut shapes = vec![("embed_tokens".to_owned(), vec![VOCABULARY, WIDTH]), ("norm".to_owned(), vec![WIDTH])];
    for block in 0..BLOCKS {
        let layers = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
        shapes.extend(layers.map(|name| (format!("layers.{block}.{name}_proj"), vec![WIDTH, WIDTH])));
        shapes
            .extend(["input", "post_attention"].map(|name| (format!("layers.{block}.{name}_layernorm"), vec![WIDTH])));
    }
    let draw = |(name, shape): (String, Vec<usize>)| {
        let init = if shape.len() == 1 { Init::Const(1.0) } else { Init::Uniform { lo: -0.5, up: 0.5 } };
        (format!("model.{name}.weight"), seeded(0, DType::F32).get_with_hints(shape, &name, init).unwrap())
    };
    let row = |row: usize| json!({"input_ids": Vec::from_iter((0..3 + row).map(|at| (row + 2 * at) % VOCABULARY))});
    fs::create_dir("model").and_then(|()| fs::write("model/config.json", config.to_string())).unwrap();
    fs::write("data.jsonl", (0..4).map(|at| format!("{}\n", row(at))).collect::<String>()).unwrap();
    let weights: HashMap<_, _> = shapes.into_iter().map(draw).collect();
    candle_core::safetensors::save(&weights, "model/model.safetensors").unwrap();
}

/// The loss of the first step, and of the last.
fn finetune(flags: &str) -> [f64; 2] {
    let mut command = Command::new(env::current_exe().unwrap());
    for name in ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "DIST_RUN_ID"] {
        command.env_remove(name);
    }
    let line = format!("finetune --data data.jsonl --batch 4 --lr 0.02 --json {flags}");
    let output = command.args(line.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    let results: Value = serde_json::from_slice(&output.stdout).unwrap();
    ["first_loss", "loss"].map(|name| results[name].as_f64().unwrap())
}

/// The next step's loss on the CPU also shows that the export has the GPU's weights.
fn compare(flags: &str, tolerance: f64) {
    env::set_current_dir(env::var("FOLDER").unwrap()).unwrap();
    write_model_and_data();
    let ranks = env::var("GPUS").unwrap().parse::<usize>().unwrap().min(3);
    let [found, expected] = ["cuda", "cpu"].map(|device| {
        let [first, last] =
            finetune(&format!("--model model --steps 3 --ranks {ranks} --device {device} --export {device} {flags}"));
        [first, last, finetune(&format!("--model {device} --steps 1 --no-save"))[0]]
    });
    let is_close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance);
    assert!(is_close && found[2] < found[0], "{found:?} on the GPU, and {expected:?} on the CPU");
}
