//! transformers as the oracle: the same model and rows must give the same losses and the same greedy tokens.
//!
//! `transformers_oracle.py` is its side. Its results are kept in `oracle.json`. `integration --oracle` computes them
//! afresh, and has transformers and PEFT load the exports.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::*;

const FLAGS: &str = "--data data.jsonl --in-order --batch 4 --seq-len 20 --lr 3e-3 --schedule cosine --warmup 1 \
                     --weight-decay 0.1 --max-grad-norm 2 --steps 6";
const LAYOUTS: [&str; 5] = [
    "--micro-batch-tokens 12",
    "--ranks 2",
    "--ranks 3 --strategy shard-grad-op --recompute",
    "--ranks 3 --strategy full-shard",
    "--ranks 4 --strategy hybrid --recompute",
];

fn greedy(model: &Model, folder: &str) -> Value {
    results(&model.run(&format!(
        "generate --model {folder} --prompt-ids 7,8,9,50,4,77,23 --max-tokens 12 --temperature 0 --json"
    )))["ids"]
        .take()
}

fn agree(model: &Model, name: &str, layout: &str, expected: &Value) {
    let found = model.finetune(&format!("{FLAGS} {layout} --export out"));
    assert_near(&found["first_loss"], &expected["losses"][0], 2e-5, (name, layout));
    assert_near(&found["loss"], &expected["losses"][5], 2e-4, (name, layout));
    assert_eq!(
        [greedy(model, "model"), greedy(model, "out")],
        expected["greedy"].as_array().unwrap()[..],
        "{name} {layout}"
    );
}

fn recorded() -> Value {
    serde_json::from_str(include_str!("oracle.json")).unwrap()
}

#[test]
fn each_family_and_each_strategy_agree_with_the_recorded_results_of_transformers() {
    for ((name, settings), layout) in families().into_iter().zip(LAYOUTS) {
        agree(&Model::new(&settings).with_ids(), name, layout, &recorded()[name]);
    }
}

fn python(task: &str, paths: &[&Path]) -> Value {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llama/transformers_oracle.py");
    results(&Command::new("python").arg(script).arg(task).args(paths).output().unwrap())
}

#[test]
#[ignore = "needs transformers: cargo xtask integration --oracle"]
fn every_family_agrees_with_transformers_live_under_every_strategy() {
    let mut all = json!({});
    for (name, settings) in families() {
        let model = Model::new(&settings).with_ids();
        // It saves the model again, as transformers writes it today and in several files.
        all[name] = python("train", &[&model.folder, &model.path("data.jsonl")]);
        assert!(model.folder.join("model.safetensors.index.json").exists());
        LAYOUTS.iter().for_each(|layout| agree(&model, name, layout, &all[name]));
        model.finetune(
            &format!("{FLAGS} --lora 3 --lr 0.01 --ranks 2 --strategy full-shard --export adapted")
                .replace("--lr 3e-3", ""),
        );
        let loaded = python("load", &[&model.path("out"), &model.path("adapted")]);
        assert_eq!(
            loaded,
            json!([greedy(&model, "out"), greedy(&model, "adapted"), greedy(&model, "adapted")]),
            "{name}"
        );
    }
    println!("oracle.json may hold: {all}");
    families()
        .iter()
        .for_each(|(name, _)| assert_near(&all[name]["losses"][5], &recorded()[name]["losses"][5], 1e-4, name));
}
