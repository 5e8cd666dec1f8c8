//! `cargo xtask bench`: the multi-process benchmark in `benches`, alone or beside its peers.

use std::process::Command;

use crate::{Flags, Result, gpu, shell};

pub(crate) fn run(mut flags: Flags) -> Result {
    if gpu::is_chosen(&mut flags)? {
        return gpu::bench(flags);
    }
    if flags.switch("--torch") {
        return flags.finish().and_then(|()| crate::torch::bench());
    }
    if flags.switch("--finetune") {
        let ours = shell::build_release(&["dist-llama"])?.join("dist-llama");
        let script = shell::root().join("benches/peers/finetune.py");
        return shell::exec(Command::new(script).arg("--ours").arg(ours).args(flags.rest()));
    }
    let benchmark = shell::build_release(&["dist-benches"])?.join("dist-bench");
    if !flags.switch("--peers") {
        return shell::exec(Command::new(benchmark).args(flags.rest()));
    }
    // The script splits the command as a shell would.
    let quoted = format!("'{}'", benchmark.display().to_string().replace('\'', r"'\''"));
    shell::exec(
        Command::new(shell::root().join("benches/peers/compare.py")).args(["--ours", &quoted]).args(flags.rest()),
    )
}
