//! What the benchmark prints. Nothing here depends on how fast it runs.

use std::process::{Command, Output};

use serde_json::Value;

fn bench(flags: &str) -> (Output, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_dist-bench")).args(flags.split(' ')).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    (output, stdout, stderr)
}

#[test]
fn json_has_a_line_for_each_operation_and_size() {
    let ops =
        ["allreduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier", "rpc_sync", "rpc_async"];
    let (output, stdout, stderr) =
        bench(&format!("--transport tcp --ranks 3 --ops {} --bytes 5000 --json", ops.join(",")));
    assert!(output.status.success(), "{stderr}");
    let rows: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["op"])), ops);
    for row in rows {
        assert!(row["impl"] == "dist-tcp" && row["ranks"] == 3 && row["us"].as_f64().unwrap() > 0.0, "{row}");
        assert_eq!(row["bytes"], if row["op"] == "barrier" { 0 } else { 5000 });
    }
}

#[test]
fn the_table_names_the_algorithm_that_was_forced() {
    let (_, stdout, stderr) = bench("--bytes 4K --algorithm tree");
    let row = Vec::from_iter(stdout.lines().last().expect(&stderr).split_whitespace());
    assert_eq!([row[0], row[1], row[5]], ["allreduce", "4096", "tree"]);
    // With two ranks, an allreduce moves each byte over the link once.
    assert_eq!(row[3], row[4]);
}

#[test]
fn results_are_right_with_touched_buffers_from_alloc() {
    let (output, stdout, stderr) =
        bench("--ops allreduce,broadcast,all_gather --bytes 100000 --touch --buffers shared --json");
    assert!(output.status.success() && stdout.lines().count() == 3, "{stdout}{stderr}");
}

#[test]
fn work_that_cannot_be_done_is_refused_with_no_figure() {
    for (flags, reason) in [("--bytes 7", "not a multiple of 4"), ("--ops all_to_all --algorithm tree", "as tree")] {
        let (output, stdout, stderr) = bench(flags);
        assert!(!output.status.success() && stdout.is_empty() && stderr.contains(reason), "{stdout}{stderr}");
    }
}

#[test]
fn each_rank_is_killed_in_turn() {
    let (output, stdout, stderr) = bench("--ranks 3 --kills 4 --json");
    assert!(output.status.success(), "{stderr}");
    let rows: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let kills =
        Vec::from_iter(rows.iter().map(|row| (row["victim"].as_str().unwrap(), row["kills"].as_u64().unwrap())));
    assert_eq!(kills, [("0", 2), ("1", 1), ("2", 1), ("any", 4)]);
    assert!(rows.iter().all(|row| row["median_ms"].as_f64() > Some(0.0)), "{stdout}");
}
