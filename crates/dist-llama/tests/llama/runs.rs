//! A run ends as the unbroken one does: after Ctrl-C, a lost rank, or on other ranks.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use candle_core::DType;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::*;

#[test]
fn a_model_learns_to_answer_as_its_data_does() {
    // As a base model does, it knows only the end of a text.
    let model = Model::new(&json!({"model_type": "llama", "eos_token_id": 1}));
    let row = |question, answer| json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]});
    model.write("data.jsonl", lines([row("a", "Yes"), row("b", "No")]));
    for (flags, dtype) in [("--dtype bf16 --lr 0.003", DType::BF16), ("--lora 8 --lr 0.01", DType::F32)] {
        model.finetune(&format!("--data data.jsonl --batch 2 --steps 150 --export out {flags}"));
        assert!(load(model.path("out/model.safetensors")).values().all(|it| it.dtype() == dtype));
        assert_eq!(model.path("out/adapter/adapter_model.safetensors").exists(), flags.contains("lora"));
        assert_eq!(
            ["a", "b"].map(|it| model.run(&format!("generate --model out --prompt {it}")).stdout),
            [&b"Yes\n"[..], b"No\n"]
        );
        let config: serde_json::Value =
            serde_json::from_slice(&fs::read(model.path("out/config.json")).unwrap()).unwrap();
        assert_eq!(config["eos_token_id"], json!([1, 3]));
    }
}

/// Starts a run that would take very long, and waits for its first step.
fn start(model: &Model, flags: &str) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut command = model.command(&format!("finetune --model model --json --steps 1000000 {flags}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("tokens/s")));
    (child, lines)
}

/// Sends Ctrl-C, and gives the steps that the run has taken.
fn stop(child: Child, lines: impl Iterator<Item = String>) -> u64 {
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let said: Vec<_> = lines.collect();
    assert!(said.iter().any(|line| line.starts_with("Stopped after step")), "{said:?}");
    let results: serde_json::Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    results["steps"].as_u64().unwrap()
}

/// Takes two more steps from the checkpoint. The rate is so low that rounding does not grow, however long the run was.
fn assert_resumes(model: &Model, flags: &str, steps: u64) {
    let resumed = model.finetune(&format!("{flags} --steps {} --checkpoint saved --ranks 2", steps + 2));
    assert_eq!(resumed["first_step"], steps);
    assert_near(&resumed["loss"], &model.finetune(&format!("{flags} --steps {}", steps + 2))["loss"], 1e-3, flags);
}

#[test]
fn ctrl_c_saves_and_the_run_resumes_on_other_ranks() {
    for layout in ["", "--ranks 3 --strategy full-shard"] {
        let (model, flags) = (Model::plain().with_ids(), "--data data.jsonl --batch 3 --lr 1e-4");
        let (child, lines) = start(&model, &format!("{flags} {layout} --checkpoint saved"));
        assert_resumes(&model, flags, stop(child, lines));
        assert!(
            !fs::read_dir(model.path("")).unwrap().any(|it| it
                .unwrap()
                .file_name()
                .to_string_lossy()
                .starts_with(".tmp"))
        );
    }
}

#[cfg(target_os = "linux")]
fn kill_rank(launcher: &Child, rank: usize) {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.id())).unwrap();
    let variable = format!("RANK={rank}");
    let is_it = |id: &&str| {
        fs::read(format!("/proc/{id}/environ")).unwrap().split(|it| *it == 0).any(|it| it == variable.as_bytes())
    };
    kill_process(
        Pid::from_raw(children.split_whitespace().find(is_it).unwrap().parse().unwrap()).unwrap(),
        Signal::KILL,
    )
    .unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_split_run_replaces_a_lost_rank_from_another_copy_or_else_from_its_checkpoint() {
    for (layout, goes_back) in [("--ranks 4 --pipeline 2", false), ("--tensor 2 --pipeline 2", true)] {
        let (model, flags) = (Model::plain().with_ids(), "--data data.jsonl --batch 3 --lr 1e-4");
        let (child, mut lines) = start(&model, &format!("{flags} {layout} --elastic --checkpoint saved"));
        kill_rank(&child, 1);
        let said: Vec<_> = lines.by_ref().take_while(|line| !line.starts_with("Training on 4 ranks")).collect();
        assert_eq!(
            said.iter().any(|line| line.contains("after the loss of rank 1: going back")),
            goes_back,
            "{said:?}"
        );
        assert_resumes(&model, flags, stop(child, lines));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_sharded_run_of_adapters_survives_a_lost_rank_and_refuses_another_base() {
    let (model, flags) = (Model::plain().with_ids(), "--data data.jsonl --batch 3 --lr 1e-4 --lora 2");
    let (child, mut lines) =
        start(&model, &format!("{flags} --ranks 3 --strategy full-shard --checkpoint saved --save-every 5"));
    kill_rank(&child, 0);
    assert!(lines.any(|line| line.starts_with("Training on 2 ranks")));
    assert_resumes(&model, flags, stop(child, lines));

    let mut weights = load(model.folder.join("model.safetensors"));
    weights.entry("model.norm.weight".into()).and_modify(|it| *it = (&*it * 2.0).unwrap());
    candle_core::safetensors::save(&weights, model.folder.join("model.safetensors")).unwrap();
    let refusal = model.refusal(&format!("finetune --model model {flags} --checkpoint saved"));
    assert!(refusal.contains("another base model: the frozen `model.norm.weight`"), "{refusal}");
}

#[test]
fn a_checkpoint_refuses_another_model_and_takes_other_data_only_on_request() {
    let (model, flags) = (Model::plain().with_ids(), "--batch 5 --checkpoint saved --in-order");
    assert_eq!(model.finetune(&format!("{flags} --data data.jsonl"))["steps"], 6);
    let refusal = |more: &str| model.refusal(&format!("finetune --model model {flags} {more}"));
    assert!(cfg!(feature = "cuda") || refusal("--data data.jsonl --device cuda").contains("`--features cuda`"));
    assert!(refusal("--data data.jsonl --steps 5").contains("has 6 steps, and this run would end at step 5"));

    let rows = fs::read_to_string(model.path("data.jsonl")).unwrap();
    model.write("other.jsonl", rows.lines().rev().collect::<Vec<_>>().join("\n"));
    let said = refusal("--data other.jsonl --ranks 2");
    assert_eq!(said.matches("was trained on other examples").count(), 1, "{said}");
    let run = model.finetune(&format!("{flags} --data other.jsonl --restart-epoch"));
    assert_eq!([&run["first_step"], &run["steps"]], [6, 12]);
    assert_eq!(model.finetune(&format!("{flags} --data other.jsonl"))["steps"], 12);

    let mut weights = load(model.folder.join("model.safetensors"));
    weights.entry("model.norm.weight".into()).and_modify(|it| *it = (&*it * 2.0).unwrap());
    candle_core::safetensors::save(&weights, model.folder.join("model.safetensors")).unwrap();
    assert!(refusal("--data other.jsonl").contains("another --model"));
}

#[test]
fn an_export_replaces_only_an_earlier_one_and_only_when_its_run_has_ended() {
    let (model, flags) = (Model::plain().with_ids(), "--data data.jsonl --export out");
    fs::create_dir(model.path("out")).unwrap();
    model.write("out/config.json", "mine");
    assert!(model.refusal(&format!("finetune --model model {flags}")).contains("has a config.json that no export"));
    fs::remove_file(model.path("out/config.json")).unwrap();

    model.finetune(&format!("{flags} --steps 1"));
    let finished = fs::read(model.path("out/model.safetensors")).unwrap();
    let (child, lines) = start(&model, flags);
    assert!(model.path(&format!("out/step-{}/model.safetensors", stop(child, lines))).exists());
    assert!(fs::read(model.path("out/model.safetensors")).unwrap() == finished);
}
