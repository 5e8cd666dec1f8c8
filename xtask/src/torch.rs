//! The backend for PyTorch, as a wheel in a fresh environment outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{self, Scratch};
use crate::{Result, shell};

struct Environment(Scratch);

impl Environment {
    /// It has the PyTorch of the benchmarks' peers.
    fn empty() -> Result<Self> {
        let own = Self(Scratch::new("dist-torch")?);
        let peers = shell::output(&mut shell::command(shell::root().join("benches/peers/run"), "env"))?;
        let python = Path::new(peers.trim()).join("python");
        shell::run(shell::command(python, "-m venv --system-site-packages").arg(own.path("env")))?;
        Ok(own)
    }

    /// With the wheel, which it builds into its folder `wheels`.
    fn new() -> Result<Self> {
        let (own, source) = (Self::empty()?, shell::root().join("crates/dist-torch"));
        shell::run(own.python("-m pip wheel --quiet --wheel-dir wheels").arg(source))?;
        shell::run(own.python("-m pip install --quiet expecttest").args(files::list(&own.path("wheels"))?))?;
        Ok(own)
    }

    fn torchrun(&self) -> Command {
        self.python("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2")
    }

    /// Runs the program of the guide.
    fn train(&self) -> Result {
        let guide = files::read(&shell::root().join("docs/pytorch.md"))?;
        let program = guide.split("```").find_map(|block| block.strip_prefix("python")).ok_or("no program")?;
        files::write(&self.path("train.py"), program)?;
        let printed = shell::output(self.torchrun().arg("train.py"))?;
        print!("{printed}");
        if printed.matches("loss 0.0000").count() == 2 { Ok(()) } else { Err("PyTorch did not train".into()) }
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
    let run_tests = || {
        shell::run(&mut environment.python("-c print(__import__('torch').__version__)"))?;
        environment.train()?;
        shell::run(environment.python("-m unittest discover -s").arg(&tests).env("DISTRUN", &distrun))?;
        shell::run(environment.python("").arg(tests.join("pytorch_suite.py")))
    };
    run_tests()?;
    // Users get PyPI's newest, which is ahead of conda-forge's, and releases change what they ask of a group.
    shell::run(&mut environment.python("-m pip install --quiet --upgrade torch"))?;
    run_tests()
}

/// Writes the wheel to `target/package`, and trains with it and with what pip makes of `url`.
pub(crate) fn package(url: &str, target: &Path) -> Result {
    eprintln!("\n== PyTorch from the wheel");
    let environment = Environment::new()?;
    environment.train()?;
    let wheels = files::list(&environment.path("wheels"))?;
    shell::run(shell::command("cp", "").args(wheels).arg(shell::target_dir().join("package")))?;
    drop(environment);

    eprintln!("\n== PyTorch from git");
    let environment = Environment::empty()?;
    shell::run(environment.python("-m pip install --quiet").arg(url).env("CARGO_TARGET_DIR", target))?;
    environment.train()
}

pub(crate) fn bench() -> Result {
    shell::run(Environment::new()?.torchrun().arg(shell::root().join("benches/peers/torch_backends.py")))
}
