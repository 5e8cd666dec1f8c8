//! The slow suites of training, which `cargo xtask integration` runs on request.

use std::path::PathBuf;
use std::{env, fs};

use crate::shell::{self, cargo};
use crate::{Result, ci};

pub(crate) fn oracle() -> Result {
    let programs = |which: &str| {
        let folder =
            shell::output(&mut shell::command(shell::root().join("benches/peers/run"), &format!("env {which}")));
        folder.map(|folder| PathBuf::from(folder.trim()))
    };
    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = [programs("transformers")?, programs("main")?].into_iter().chain(env::split_paths(&inherited));
    let path = env::join_paths(folders).map_err(|error| error.to_string())?;
    let mut tests = ci::test("--test training --test llama -- --ignored --nocapture oracle::");
    shell::run(tests.env("PATH", path))
}

/// Holds `cases` seeded jobs to one process, and has as many rough but sound models pass the gradient check.
pub(crate) fn properties(cases: u32, first_seed: u32) -> Result {
    let mut test = ci::test("--test training -- property:: are_no_cuts");
    let cases = cases.to_string();
    shell::run(
        test.env("TRAINING_CASES", &cases).env("ROUGH_MODELS", &cases).env("TRAINING_SEED", first_seed.to_string()),
    )
}

pub(crate) fn s3() -> Result {
    let programs = shell::output(&mut shell::command(shell::root().join("benches/peers/run"), "env seaweedfs"))?;
    let mut test = ci::test("--features dist-rs/s3 --test training -- --ignored s3::");
    shell::run(test.env("WEED", PathBuf::from(programs.trim()).join("weed")))
}

pub(crate) fn memory() -> Result {
    shell::run(&mut ci::test("--test train -- --ignored --nocapture memory::"))
}

/// Downloads a real model, and teaches it the manner of the sample file.
pub(crate) fn finetune() -> Result {
    let (program, export) =
        (shell::build_release(&["dist-llama"])?.join("dist-llama"), shell::target_dir().join("captain"));
    let flags = "--model HuggingFaceTB/SmolLM2-135M-Instruct --data crates/dist-llama/data/captain.jsonl --ranks 2";
    shell::run(shell::command(&program, &format!("finetune {flags} --export")).arg(&export))?;
    let answer =
        shell::output(shell::command(&program, "generate --model").arg(export).args(["--prompt", "What is snow?"]))?;
    print!("{answer}");
    if answer.starts_with("Ahoy, matey!") { Ok(()) } else { Err("the model has not learnt the file's manner".into()) }
}

/// Trains the BERT of candle-transformers, whose source it fetches, on two ranks.
pub(crate) fn bert() -> Result {
    let (stock, failed) = (shell::target_dir().join("stock"), |error: std::io::Error| error.to_string());
    shell::output(&mut cargo("info --quiet candle-transformers@0.11.1"))?;
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = fs::read_dir(home.unwrap_or_default().join("registry/src")).map_err(failed)?.flatten();
    let mut models = registries.map(|registry| registry.path().join("candle-transformers-0.11.1/src"));
    let models = models.find(|folder| folder.exists()).ok_or("cargo has not unpacked candle-transformers")?;
    fs::create_dir_all(&stock).map_err(failed)?;
    for file in ["models/bert.rs", "models/with_tracing.rs", "quantized_var_builder.rs"] {
        // `include!` takes no doc comment of a module.
        let source = fs::read_to_string(models.join(file)).map_err(failed)?;
        fs::write(stock.join(file.trim_start_matches("models/")), source.replace("//!", "//")).map_err(failed)?;
    }
    let packages = "--package dist-bert-example --package dist-llama --package dist-launch";
    shell::run(cargo(&format!("build --release {packages} --features stock")).env("STOCK_MODELS", stock))?;
    let programs = shell::target_dir().join("release");
    shell::run(shell::command(programs.join("distrun"), "-n 2").arg(programs.join("dist-bert-example")))
}

pub(crate) fn burn() -> Result {
    let build =
        "--profile unoptimized --package dist-burn-example --package dist-ddp --features dist-burn-example/burn";
    shell::run(&mut cargo(&format!("test {build} --bins -- --include-ignored --show-output")))?;
    shell::run(&mut cargo(&format!("test {build} --doc Guide")))
}
