//! A model that would be run wrongly is refused, by the name of the cause.

use std::fs;

use serde_json::{Value, json};

use crate::common::*;

#[test]
fn a_setting_that_would_be_ignored_and_files_that_do_not_fit_are_refused_by_name() {
    let model = Model::new(&json!({"model_type": "llama", "mlp_bias": true})).with_ids();
    let config: Value = serde_json::from_slice(&fs::read(model.folder.join("config.json")).unwrap()).unwrap();
    for (key, value, reason) in [
        ("model_type", json!("gemma"), "the architecture `gemma`"),
        ("architectures", json!(["LlamaForSequenceClassification"]), "`LlamaForSequenceClassification`"),
        ("hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
        ("rope_scaling", json!({"type": "yarn", "factor": 4}), "`yarn`"),
        ("partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
        ("quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("attention_dropout", json!(0.1), "`attention_dropout`"),
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("hidden_size", json!("30"), "`hidden_size` is \"30\""),
        ("num_hidden_layers", json!(4), "have no `model.layers.3."),
        ("intermediate_size", json!(38), "has the shape [30, 37], but config.json makes it [30, 38]"),
        (
            "mlp_bias",
            json!(false),
            "`model.layers.0.mlp.down_proj.bias`, which the model of this config.json would ignore",
        ),
        ("tie_word_embeddings", json!(true), "`lm_head.weight` of its own"),
    ] {
        let mut changed = config.clone();
        changed[key] = value;
        model.write("model/config.json", format!("\u{feff}{changed}"));
        let refusal = model.refusal("finetune --model model --data data.jsonl");
        assert!(refusal.contains(reason) && refusal.len() < 300, "{refusal}");
    }
}

#[test]
fn a_run_that_would_keep_nothing_is_refused_before_it_trains() {
    let output = Model::plain().with_ids().bare_command("finetune --model model --data data.jsonl").output().unwrap();
    let refusal = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && refusal.contains("--export <FOLDER>|--checkpoint"), "{output:?}");
}

#[test]
fn slips_on_the_command_line_are_named() {
    let model = Model::plain().with_ids();
    for (words, reason) in [
        ("finetune --model ./modle --data data.jsonl", "there is no folder ./modle"),
        ("finetune --model model/config.json --data data.jsonl", "is a file"),
        ("finetune --model model --data dtaa", "cannot read dtaa"),
        ("finetune --model model --data data.jsonl --export model/", "is the folder of --model"),
        ("finetune --model model --data data.jsonl --export data.jsonl", "cannot write to --export"),
        ("finetune --model model --data data.jsonl --lr -1", "a number from 0"),
        ("finetune --model model --data data.jsonl --held-out 10", "leaves none"),
        ("generate --model model --prompt-ids 1,200", "the token 200"),
    ] {
        assert!(model.refusal(words).contains(reason), "{}", model.refusal(words));
    }
    let weights = fs::read(model.folder.join("model.safetensors")).unwrap();
    for (contents, reason) in [(&weights[..weights.len() - 1], "cut off"), (b"version https://git-lfs", "Git LFS")] {
        model.write("model/model.safetensors", contents);
        assert!(model.refusal("generate --model model --prompt a").contains(reason));
    }
}

#[test]
fn a_prompt_goes_through_the_template_and_drawn_tokens_follow_the_seed() {
    let model = Model::plain();
    let generate = |flags: &str| {
        results(&model.run(&format!("generate --model model --json --max-tokens 9 {flags}")))["ids"].take()
    };
    let by_ids = |text| generate(&format!("--prompt-ids {}", json!(ids(text))));
    assert_eq!(generate("--prompt Hi"), by_ids("<s><turn>user\nHi<end>\n<turn>assistant\n"));
    assert_eq!(generate("--prompt Hi --raw"), by_ids("<s>Hi"));
    let drawn = |seed| generate(&format!("--prompt Hi --temperature 2 --seed {seed}"));
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
    model.write("model/generation_config.json", r#"{"top_p": 0.001}"#);
    assert_eq!(drawn(1), generate("--prompt Hi"));
}
