//! `cargo xtask finetune` and `generate`: the program `dist-llama`.

use std::process::Command;

use crate::{Flags, Result, shell};

pub(crate) fn run(command: &str, flags: Flags) -> Result {
    shell::exec(Command::new(shell::build_release(&["dist-llama"])?.join("dist-llama")).arg(command).args(flags.rest()))
}
