//! `cargo xtask package`: makes the crates' packages, and uses the project from outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{self, Scratch};
use crate::shell::{self, cargo};
use crate::{Flags, Result, ci, crates, torch};

const USAGE: &str = "\
Usage: cargo xtask package [--target-dir DIR]

Writes the crates' packages and the wheel to target/package. Then it uses them in a temporary folder, and again the
checkout's last commit by its git URL: distrun trains a split candle model, dist-llama fine-tunes, and PyTorch (from
conda-forge) trains on the backend. It also trains on single crates, without the facade.

  --target-dir DIR   builds there, so that the next run need not start from nothing";

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAM: &str = include_str!("../consumer/train.rs");
/// It needs dist-nn and dist-parallel.
const SPLIT_MODEL: &str = include_str!("../../examples/parallel/src/bin/split_model.rs");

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
    let package = |name: &str| ["--path".into(), unpacked.join(name).display().to_string()];
    let distrun = outside.install("packages", "distrun", &package("dist-launch"))?;
    // With these features the facade builds every other library.
    let facade = format!("dist-rs = {{ version = {VERSION:?}, features = [\"nccl\", \"parallel\"] }}");
    outside.train_split_model("packages", &facade, &distrun)?;
    fine_tune(&outside.install("packages", "dist-llama", &package("dist-llama"))?)?;

    let url = format!("file://{}", shell::root().display());
    let commit = shell::output(&mut shell::command("git", "rev-parse HEAD"))?.trim().to_owned();
    let repository = |name: &str| ["--git", &url, "--rev", &commit, "--locked", name].map(Into::into);
    let distrun = outside.install("git", "distrun", &repository("dist-launch"))?;
    let source = format!("git = {url:?}, rev = {commit:?}");
    outside.train_split_model("git", &format!("dist-rs = {{ {source}, features = [\"parallel\"] }}"), &distrun)?;
    fine_tune(&outside.install("git", "dist-llama", &repository("dist-llama"))?)?;
    let crates = ["dist-collectives", "dist-ddp", "dist-transport"].map(|name| format!("{name} = {{ {source} }}\n"));
    outside.train_on_crates(&crates.concat(), &distrun)?;

    torch::package(&format!("git+{url}@{commit}#subdirectory=crates/dist-torch"), &outside.target)?;
    println!("All ways work. The packages are in {}", shell::target_dir().join("package").display());
    Ok(())
}

/// Has an installed `dist-llama` teach a tiny model, export it, and answer with it.
fn fine_tune(program: &Path) -> Result {
    let test = "--test llama -- --exact runs::a_model_learns_to_answer_as_its_data_does";
    let printed = shell::output(ci::test(test).env("DIST_LLAMA", program))?;
    if printed.contains(" 1 passed") { Ok(()) } else { Err(format!("the test did not run:\n{printed}")) }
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

    /// Gives the installed program.
    fn install(&self, way: &str, program: &str, source: &[String]) -> Result<PathBuf> {
        eprintln!("\n== {program} from {way}");
        let root = self.folder.join(way).join("installed");
        let mut install = cargo("install --debug --root");
        self.build(install.arg(&root).args(source).current_dir(self.folder))?;
        Ok(root.join("bin").join(program))
    }

    fn train_split_model(&self, way: &str, facade: &str, distrun: &Path) -> Result {
        let dependencies = format!("{facade}\ncandle-core = \"0.11\"");
        self.train(way, (&dependencies, SPLIT_MODEL), (distrun, &["2", "1"]), "the loss has gone from")
    }

    fn train_on_crates(&self, dependencies: &str, distrun: &Path) -> Result {
        self.train("crates", (dependencies, PROGRAM), (distrun, &[]), "of 2 learnt")
    }

    /// Builds a program, and has both of its ranks print `expected`.
    fn train(
        &self,
        way: &str,
        (dependencies, main): (&str, &str),
        (distrun, args): (&Path, &[&str]),
        expected: &str,
    ) -> Result {
        eprintln!("\n== training from {way}");
        let cargo = new_project(&self.folder.join(way).join("program"), dependencies, main)?;
        self.build(&mut cargo("build"))?;
        let mut job = Command::new(distrun);
        job.args(["-n", "2"]).arg(self.target.join("debug/program")).args(args).current_dir(self.folder);
        let printed = shell::output(&mut job)?;
        print!("{printed}");
        match printed.matches(expected).count() {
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
