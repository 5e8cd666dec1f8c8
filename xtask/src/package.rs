//! `cargo xtask package`: makes the crates' packages, and uses the project from outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{self, Scratch};
use crate::shell::{self, cargo};
use crate::{Flags, Result, crates};

const USAGE: &str = "\
Usage: cargo xtask package [--target-dir DIR]

Writes the crates' packages to target/package. Then, in a temporary folder, installs distrun and trains on two processes
three ways: from the packages, from the checkout's last commit by its git URL, and from that without the facade.

  --target-dir DIR   builds there, so that the next run need not start from nothing";

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAM: &str = include_str!("../consumer/train.rs");

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let target: Option<PathBuf> = flags.value("--target-dir")?;
    flags.finish()?;
    let scratch = Scratch::new("dist-package")?;
    let target = std::path::absolute(target.unwrap_or(scratch.0.join("target"))).map_err(|error| error.to_string())?;
    let outside = Outside { folder: &scratch.0, target };

    let unpacked = outside.unpack()?;
    let distrun =
        outside.install("packages", &["--path".into(), unpacked.join("dist-launch").display().to_string()])?;
    // With `nccl` the facade builds every other library.
    outside.train("packages", &format!("dist-rs = {{ version = {VERSION:?}, features = [\"nccl\"] }}"), &distrun)?;

    let url = format!("file://{}", shell::root().display());
    let commit = shell::output(&mut shell::command("git", "rev-parse HEAD"))?.trim().to_owned();
    let distrun =
        outside.install("git", &["--git", &url, "--rev", &commit, "--locked", "dist-launch"].map(Into::into))?;
    let from_git = |name| format!("{name} = {{ git = {url:?}, rev = {commit:?} }}\n");
    outside.train("git", &from_git("dist-rs"), &distrun)?;
    outside.train("crates", &["dist-collectives", "dist-ddp", "dist-transport"].map(from_git).concat(), &distrun)?;
    println!("All three ways work. The packages are in {}", shell::target_dir().join("package").display());
    Ok(())
}

/// The folder in which a user works. It has a folder for each way, and they share what they build.
struct Outside<'a> {
    folder: &'a Path,
    target: PathBuf,
}

impl Outside<'_> {
    /// Makes and unpacks the packages, and lets them stand in for a registry's beneath the folder `packages`.
    fn unpack(&self) -> Result<PathBuf> {
        let mut crates = crates::all()?;
        // That one is a Python package.
        crates.retain(|krate| krate.name != "dist-torch");
        // Building them below does what `cargo package` would do to verify each.
        let mut package = cargo("package --locked --no-verify --allow-dirty");
        shell::run(package.args(crates.iter().flat_map(|krate| ["--package", &krate.name])))?;

        let (unpacked, mut patches) = (self.folder.join("packages/unpacked"), "[patch.crates-io]\n".to_owned());
        for name in crates.iter().map(|krate| &krate.name) {
            let (archive, folder) =
                (shell::target_dir().join(format!("package/{name}-{VERSION}.crate")), unpacked.join(name));
            shell::run(shell::command("mkdir", "-p").arg(&folder))?;
            shell::run(shell::command("tar", "--strip-components 1 -xzf").arg(archive).arg("-C").arg(&folder))?;
            for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                files::read(&folder.join(file))?;
            }
            check_paths(&folder, 0)?;
            patches += &format!("{name} = {{ path = {folder:?} }}\n");
        }
        files::write(&self.folder.join("packages/.cargo/config.toml"), &patches)?;
        Ok(unpacked)
    }

    /// One profile for all ways, so that each dependency is compiled once: a git source brings the workspace's.
    fn build(&self, cargo: &mut Command) -> Result {
        let profile = [("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")];
        shell::run(cargo.env("CARGO_TARGET_DIR", &self.target).envs(profile))
    }

    /// Gives the installed `distrun`.
    fn install(&self, way: &str, source: &[String]) -> Result<PathBuf> {
        eprintln!("\n== distrun from {way}");
        let root = self.folder.join(way).join("installed");
        let mut install = cargo("install --debug --root");
        self.build(install.arg(&root).args(source).current_dir(self.folder))?;
        Ok(root.join("bin/distrun"))
    }

    fn train(&self, way: &str, dependencies: &str, distrun: &Path) -> Result {
        eprintln!("\n== training from {way}");
        let imports = if dependencies.contains("dist-rs") {
            "use dist::ddp::{Buffer, HostBuffer, Options, Parameter, Replica};\nuse dist::init;\n"
        } else {
            "use dist_ddp::{Buffer, HostBuffer, Options, Parameter, Replica};
fn init() -> dist_transport::Result<dist_collectives::Communicator> {
    dist_transport::connect(dist_transport::Config::from_env()?).map(dist_collectives::Communicator::new)
}\n"
        };
        let cargo = new_project(&self.folder.join(way).join("program"), dependencies, &format!("{PROGRAM}{imports}"))?;
        self.build(&mut cargo("build"))?;
        let mut job = Command::new(distrun);
        let printed =
            shell::output(job.args(["-n", "2"]).arg(self.target.join("debug/program")).current_dir(self.folder))?;
        print!("{printed}");
        match printed.matches("of 2 learnt").count() {
            2 => Ok(()),
            _ => Err(format!("the program from {way} did not train on two ranks")),
        }
    }
}

/// Writes a project whose binary is `program`, and gives a way to run cargo in it. It starts from the workspace's lock
/// file, so that it is built with the versions that were tested.
pub(crate) fn new_project(folder: &Path, dependencies: &str, main: &str) -> Result<impl Fn(&str) -> Command + use<>> {
    let manifest =
        format!("[workspace]\n[package]\nname = \"program\"\nedition = \"2024\"\n[dependencies]\n{dependencies}");
    files::write(&folder.join("Cargo.toml"), &manifest)?;
    files::write(&folder.join("Cargo.lock"), &files::read(&shell::root().join("Cargo.lock"))?)?;
    files::write(&folder.join("src/main.rs"), main)?;
    let folder = folder.to_owned();
    Ok(move |words: &str| {
        let mut command = cargo(words);
        command.current_dir(&folder);
        command
    })
}

/// Fails if a source or a page, in a folder that lies `depth` deep in its package, names a path that climbs out of it.
fn check_paths(folder: &Path, depth: usize) -> Result {
    for path in files::list(folder)? {
        if path.is_dir() {
            check_paths(&path, depth + 1)?;
        } else if path.extension().is_some_and(|extension| ["rs", "md", "toml"].iter().any(|text| extension == *text))
            && files::read(&path)?.contains(&"../".repeat(depth + 1))
        {
            return Err(format!("{} refers to a file outside its package", path.display()));
        }
    }
    Ok(())
}
