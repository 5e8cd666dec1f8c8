//! The backend for PyTorch, as a wheel in a fresh environment outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{self, Scratch};
use crate::{Result, shell};

struct Environment(Scratch);

impl Environment {
    /// It has the PyTorch of the benchmarks' peers.
    fn new() -> Result<Self> {
        let (own, root) = (Self(Scratch::new("dist-torch")?), shell::root());
        let peers = PathBuf::from(shell::output(&mut shell::command(root.join("benches/peers/run"), "env"))?.trim());
        shell::run(shell::command(peers.join("python"), "-m venv --system-site-packages").arg(own.path("env")))?;
        shell::run(own.python("-m pip wheel --quiet --wheel-dir wheels").arg(root.join("crates/dist-torch")))?;
        shell::run(own.python("-m pip install --quiet expecttest").args(files::list(&own.path("wheels"))?))?;
        Ok(own)
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.0.join(name)
    }

    fn python(&self, words: &str) -> Command {
        let mut python = shell::command(self.path("env/bin/python"), words);
        python.current_dir(self.path("")).envs([("OMP_NUM_THREADS", "1"), ("GLOO_SOCKET_IFNAME", "lo")]);
        python
    }
}

pub(crate) fn test() -> Result {
    let (environment, tests) = (Environment::new()?, shell::root().join("crates/dist-torch/tests"));
    let distrun = shell::build_release(&["dist-launch"])?.join("distrun");
    shell::run(environment.python("-m unittest discover -s").arg(&tests).env("DISTRUN", distrun))?;
    shell::run(environment.python("").arg(tests.join("pytorch_suite.py")))
}

pub(crate) fn bench() -> Result {
    let environment = Environment::new()?;
    let mut torchrun =
        environment.python("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2");
    shell::run(torchrun.arg(shell::root().join("benches/peers/torch_backends.py")))
}
