//! Fine-tunes a Llama, Mistral or Qwen model from Hugging Face's files, and generates text with one.
//!
//! This crate is the program `dist-llama`, and has no API.

mod args;
mod data;
mod files;
mod finetune;
mod generate;
mod layout;
mod model;
mod tokenizer;

use std::ffi::OsString;
use std::process::ExitCode;

use args::Command;
use clap::Parser;

/// The program, which the one that checks GPUs has within it. `line` begins with its name.
#[doc(hidden)]
pub fn run(line: impl IntoIterator<Item = OsString>) -> ExitCode {
    dist::nn::keep_freed_memory();
    let outcome = match Command::parse_from(line) {
        Command::Finetune(args) => finetune::run(&args),
        Command::Generate(args) => generate::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", describe(&error));
        ExitCode::FAILURE
    })
}

/// An error and its causes, without those that it has quoted already.
fn describe(error: &anyhow::Error) -> String {
    error
        .chain()
        .skip(1)
        .map(ToString::to_string)
        .fold(error.to_string(), |all, cause| if all.contains(&cause) { all } else { format!("{all}: {cause}") })
}
