//! The project's chores, run as `cargo xtask TASK`.

mod api;
mod bench;
mod ci;
mod crates;
mod features;
mod files;
mod flags;
mod gpu;
mod integration;
mod llama;
#[cfg(test)]
mod modules;
mod package;
mod scale;
mod shell;
mod torch;
mod train;
mod training_suites;
mod valgrind;

use std::process::ExitCode;

use flags::Flags;

/// A task's outcome. The error is the line to print.
type Result<T = ()> = std::result::Result<T, String>;

const USAGE: &str = "\
Usage: cargo xtask TASK [FLAGS]

  train         train a small language model on several processes; --release builds longer, and runs faster
  finetune      fine-tune a Llama, Mistral or Qwen model on a file
  generate      have such a model answer a prompt
  bench         time the collectives, alone or beside MPI and PyTorch
  gpu           build the program that checks and times real GPUs, and run it if there are any;
                with --no-training, it needs no CUDA toolkit
  integration   run the multi-process tests, or one of the slower suites
  ci            run every check that CI runs
  package       make the packages, and use them and the git repository from outside the checkout
  features      check every feature alone and with all the others
  api           write the listings of the public API

`cargo xtask TASK --help` lists a task's flags.";

fn main() -> ExitCode {
    let mut args = std::env::args_os().skip(1);
    let task = args.next().unwrap_or_default();
    let flags = Flags::new(args);
    let outcome = match &*task.to_string_lossy() {
        "train" => train::run(flags),
        command @ ("finetune" | "generate") => llama::run(command, flags),
        "bench" => bench::run(flags),
        "gpu" => gpu::run(flags),
        "integration" => integration::run(flags),
        "ci" => ci::run(flags),
        "package" => package::run(flags),
        "features" => features::run(flags),
        "api" => api::run(flags),
        "" | "help" | "-h" | "--help" => {
            println!("{USAGE}");
            Ok(())
        }
        other => Err(format!("there is no task `{other}`\n\n{USAGE}")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            eprintln!("xtask: {reason}");
            ExitCode::FAILURE
        }
    }
}
