//! `cargo xtask finetune` and `generate`: the program `dist-llama`.

use crate::{Flags, Result, gpu, shell};

pub(crate) fn run(command: &str, mut flags: Flags) -> Result {
    let is_on_gpu = command == "finetune" && gpu::is_chosen(&mut flags)?;
    let mut program = gpu::build("dist-llama", "release", is_on_gpu)?;
    shell::exec(program.arg(command).args(is_on_gpu.then_some("--device=cuda")).args(flags.rest()))
}
