//! `--tensor` and `--pipeline` give one rank's losses and tokens.

use serde_json::json;

use crate::common::*;

const FLAGS: &str = "--data data.jsonl --batch 7 --lr 1e-3 --steps 3 --held-out 2";

#[test]
fn each_family_trains_and_generates_as_on_one_rank() {
    let extras = ["--strategy full-shard", "--lora 2", "--recompute", "--strategy shard-grad-op", "--strategy hybrid"];
    for ((name, settings), extra) in families().into_iter().zip(extras) {
        let model = Model::new(&settings).with_ids();
        let finetune = |layout: &str| model.finetune(&format!("{FLAGS} {extra} {layout}"));
        let generate = |flags: &str| {
            results(&model.run(&format!("generate --model model --json --max-tokens 12 --prompt-ids 7,8,9 {flags}")))["ids"].take()
        };
        let (expected, greedy) = (finetune(""), generate(""));
        for layout in ["--ranks 8 --tensor 2 --pipeline 2", "--tensor 3", "--pipeline 3"] {
            let found = finetune(layout);
            ["first_loss", "loss", "held_out_loss"]
                .iter()
                .for_each(|key| assert_near(&found[key], &expected[key], 2e-4, (name, layout)));
            assert_eq!(generate(layout), greedy, "{name} {layout}");
        }
        assert_eq!(generate("--temperature 2 --tensor 2"), generate("--temperature 2"));
    }
}

#[test]
fn a_run_resumes_under_other_layouts_and_schedules_and_exports_the_ordinary_model() {
    let model =
        Model::new(&json!({"model_type": "llama", "tie_word_embeddings": true, "num_hidden_layers": 4})).with_ids();
    let flags = "--data data.jsonl --batch 7 --lr 1e-3";
    let expected = model.finetune(&format!("{flags} --steps 3 --export one"));
    let layouts = [
        "--tensor 3",
        "--pipeline 2 --pipeline-schedule interleaved",
        "--tensor 2 --pipeline 2 --pipeline-schedule gpipe",
    ];
    let run = |(steps, layout)| {
        model.finetune(&format!("{flags} --steps {steps} {layout} --checkpoint saved --export split"))
    };
    let last = (1..).zip(layouts).map(run).fold(json!(null), |_, results| results);
    assert_eq!(last["first_step"], 2);
    assert_near(&last["loss"], &expected["loss"], 2e-4, ());
    let [one, split] = ["one", "split"].map(|name| load(model.path(name).join("model.safetensors")));
    assert_eq!(one.len(), split.len());
    for (name, tensor) in one {
        let worst = (tensor - &split[&name]).and_then(|it| it.abs()?.max_all()?.to_scalar::<f32>()).unwrap();
        assert!(worst < 2e-4, "{name}: {worst}");
    }
}

#[test]
fn the_timeline_shows_each_pass_and_each_wait() {
    let model = Model::plain().with_ids();
    results(
        &model
            .command(&format!("finetune --model model --json {FLAGS} --pipeline 2"))
            .env("DIST_TIMELINE", "t.json")
            .output()
            .unwrap(),
    );
    let timeline = std::fs::read_to_string(model.path("t.json")).unwrap();
    assert!(["forward 1 of stage 1", "backward 2 of stage 0", "\"irecv\""].iter().all(|name| timeline.contains(name)));
}

#[test]
fn a_layout_that_cannot_work_is_refused_with_the_nearest_that_can() {
    let model = Model::plain().with_ids();
    for (layout, nearest) in [
        ("--tensor 4", "--tensor 3 --pipeline 1"),
        ("--pipeline 5 --tensor 2", "--tensor 2 --pipeline 3"),
        ("--ranks 4 --tensor 3", "--tensor 2 --pipeline 1"),
    ] {
        for command in ["finetune --data data.jsonl", "generate --prompt a"] {
            let refusal = model.refusal(&format!("{command} --model model {layout}"));
            assert!(refusal.trim_end().ends_with(nearest) && refusal.lines().count() == 1, "{refusal}");
        }
    }
}
