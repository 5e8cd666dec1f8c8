//! The program on real processes.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// A text that stays the same while the repository is being edited.
const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../LICENSE-APACHE");

/// Starts the ranks as any launcher would.
fn start(ranks: usize, args: &[&str]) -> Vec<Child> {
    let job = format!("{:x}", RandomState::new().hash_one(std::process::id()));
    let start_rank = |rank: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dist-train"));
        let numbers = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks), ("LOCAL_WORLD_SIZE", ranks)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([
            ("DIST_RUN_ID", &*job),
            ("DIST_SECRET", &job),
            ("RAYON_NUM_THREADS", "1"),
            ("DIST_TIMEOUT", "120"),
        ]);
        command.args(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    (0..ranks).map(start_rank).collect()
}

/// Rank 0's output. The others must have said nothing, and ended as it did.
fn finish(ranks: Vec<Child>) -> Output {
    let mut outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    for other in &outputs[1..] {
        assert!(other.stdout.is_empty() && other.stderr.is_empty() && other.status == outputs[0].status, "{outputs:?}");
    }
    outputs.swap_remove(0)
}

fn results(output: Output) -> Value {
    results_after(0, output)
}

fn results_after(ranks_lost: usize, output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    let results: Value =
        serde_json::from_str(String::from_utf8(output.stdout).unwrap().lines().last().unwrap()).unwrap();
    assert!(results["replicas_identical"] == true && results["ranks_lost"] == ranks_lost, "{results}");
    results
}

fn train(ranks: usize, args: &[&str]) -> Value {
    results(finish(start(ranks, &[args, &["--json", "--text", TEXT]].concat())))
}

fn number(results: &Value, field: &str) -> f64 {
    results[field].as_f64().unwrap()
}

#[test]
fn the_loss_falls_alike_on_any_number_of_ranks_and_across_a_checkpoint() {
    let alone = train(1, &["--steps", "30"]);
    assert!(number(&alone, "loss") < number(&alone, "first_loss") - 1.0, "{alone}");
    assert!(alone["first_step"] == 0 && number(&alone, "tokens_per_second") > 0.0, "{alone}");

    let folder = tempfile::tempdir().unwrap();
    let resume = |ranks, strategy, steps| {
        train(ranks, &["--strategy", strategy, "--steps", steps, "--checkpoint", folder.path().to_str().unwrap()])
    };
    resume(2, "full-shard", "15");
    resume(4, "hybrid", "20");
    let resumed = resume(3, "shard-grad-op", "30");
    assert_eq!(resumed["first_step"], 20);
    for other in [train(2, &["--steps", "30"]), train(3, &["--steps", "30"]), resumed] {
        assert!((number(&other, "loss") - number(&alone, "loss")).abs() < 1e-3, "{other} against {alone}");
    }
    assert_eq!(resume(1, "no-shard", "30")["loss"], Value::Null);

    let other_text = finish(start(2, &["--checkpoint", folder.path().to_str().unwrap()]));
    let refusal = String::from_utf8_lossy(&other_text.stderr);
    assert!(refusal.contains("which would skip or repeat examples") && refusal.lines().count() == 1, "{refusal}");

    let one = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let refused = finish(start(2, &["--text", TEXT, "--checkpoint", one.to_str().unwrap()]));
    assert_eq!(refused.stderr, b"error: --checkpoint takes the folder that holds the checkpoints, not one of them\n");
}

/// Runs the program as `cargo xtask train` does.
fn launch(line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dist-train"));
    command.args(["--json", "--text", TEXT]).args(line.split(' '));
    command.envs([("RAYON_NUM_THREADS", "1"), ("DIST_TIMEOUT", "120")]).output().unwrap()
}

#[test]
fn killed_ranks_cost_nothing_or_the_steps_since_a_checkpoint() {
    let (unbroken, folder) = (train(1, &["--steps", "16"]), tempfile::tempdir().unwrap());
    let sharded = format!("--strategy full-shard --save-every 4 --checkpoint {} --kill 1@7", folder.path().display());
    for (line, ranks_lost, steps_lost) in [
        ("--kill 0@3 --kill 2@3 --kill 1@16", 3, 0),
        ("--kill 0@0 --elastic", 1, 0),
        ("--kill 3@5 --strategy hybrid", 1, 0),
        (&sharded, 1, 3),
    ] {
        let results = results_after(ranks_lost, launch(&format!("--ranks 4 --steps 16 {line}")));
        assert!((number(&results, "loss") - number(&unbroken, "loss")).abs() < 1e-3, "{results} against {unbroken}");
        assert_eq!(results["steps_lost"], steps_lost, "{line}");
    }
}

#[test]
fn a_kill_that_cannot_be_survived_or_made_fails_with_its_reason() {
    for (line, expected) in [
        (
            "--ranks 2 --kill 0@1 --strategy full-shard",
            "no copy left after the loss of rank 0, and there is no checkpoint",
        ),
        ("--ranks 2 --kill 2@1", "there is no rank 2 among 2"),
        ("--ranks 2 --kill 1@9 --steps 8", "the training ends after 8 steps"),
        ("--ranks 2 --kill 1", "expected RANK@STEP"),
    ] {
        let output = launch(line);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}

#[test]
fn a_signal_to_one_rank_saves_a_step_to_resume_from() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["--checkpoint", folder.path().to_str().unwrap(), "--steps"];
    let mut ranks = start(2, &[&args[..], &["1000000", "--json", "--text", TEXT]].concat());
    let mut progress = BufReader::new(ranks[0].stderr.take().unwrap());
    assert!(progress.by_ref().lines().any(|line| line.unwrap().contains("tokens/s")));
    kill_process(Pid::from_child(&ranks[1]), Signal::TERM).unwrap();
    results(finish(ranks));

    let last_line = progress.lines().last().unwrap().unwrap();
    let steps = last_line.strip_prefix("Stopped by a signal after step ").unwrap().parse::<u64>().unwrap();
    assert_eq!(train(1, &[&args[..], &[&(steps + 1).to_string()]].concat())["first_step"], steps);
}

#[test]
fn the_default_text_is_the_repository() {
    assert!(number(&results(finish(start(1, &["--steps", "1", "--json"]))), "loss") > 5.0);
}

#[test]
fn a_missing_empty_or_short_file_gets_one_clear_line() {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents, expected) in
        [("gone", None, "No such file"), ("none", Some(""), "is empty"), ("few", Some("abc"), "too short")]
    {
        let file = folder.path().join(name);
        contents.inspect(|contents| std::fs::write(&file, contents).unwrap());
        let output = finish(start(3, &["--text", file.to_str().unwrap()]));
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.lines().count() == 1 && said.contains(name) && said.contains(expected), "{said}");
        assert!(output.status.code() == Some(1) && output.stdout.is_empty());
    }
}
