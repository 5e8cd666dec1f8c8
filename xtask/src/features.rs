//! `cargo xtask features`: every feature alone and with all the others, and what each crate costs to depend on.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::crates::{self, Crate};
use crate::files::Scratch;
use crate::shell::{self, cargo};
use crate::{Flags, Result, gpu};

const USAGE: &str = "\
Usage: cargo xtask features [--only FEATURE | --dependencies | --cold]

Checks each crate with no feature, with each alone and with all, and refuses warnings. `cuda` needs no toolkit here.

  --only FEATURE   checks one feature; or `none`, or `all`, or `light` for every set without a tensor framework
  --dependencies   counts the packages that each crate brings into a build instead
  --cold           times the first build of a program that uses only dist-collectives instead";

/// The features that bring in a tensor framework.
const HEAVY: [&str; 3] = ["burn", "candle", "cuda"];

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let only: Option<String> = flags.value("--only")?;
    let (dependencies, cold) = (flags.switch("--dependencies"), flags.switch("--cold"));
    flags.finish()?;
    let crates = crates::all()?;
    if dependencies {
        return crates.iter().try_for_each(count_dependencies);
    }
    if cold {
        return time_cold_build();
    }

    let mut checked = 0;
    for krate in &crates {
        let features = krate.features();
        let alone = features.iter().map(|feature| (*feature, std::slice::from_ref(feature)));
        let together = (features.len() > 1).then_some(("all", &features[..]));
        for (name, set) in [("none", &[][..])].into_iter().chain(alone).chain(together) {
            let is_light = !set.iter().any(|feature| HEAVY.contains(feature));
            if only.as_deref().is_none_or(|only| only == name || (only == "light" && is_light)) {
                eprintln!("== {} with {name}", krate.name);
                check(krate, set)?;
                checked += 1;
            }
        }
    }
    if checked == 0 {
        return Err(format!("there is no such feature\n\n{USAGE}"));
    }
    println!("{checked} sets of features build");
    Ok(())
}

fn check(krate: &Crate, features: &[&str]) -> Result {
    let words = format!("clippy --quiet --locked --package {} --no-default-features", krate.name);
    let mut clippy = if features.contains(&"cuda") { gpu::without_kernels(&words)? } else { cargo(&words) };
    shell::run(clippy.args(["--features", &features.join(","), "--", "-D", "warnings"]))
}

fn count_dependencies(krate: &Crate) -> Result {
    let tree = format!("tree --locked --package {} --edges normal,build --prefix none --format {{p}}", krate.name);
    let tree = shell::output(&mut cargo(&tree))?;
    let packages: BTreeSet<Vec<_>> = tree.lines().map(|line| line.split(' ').take(2).collect()).collect();
    let others = packages.iter().filter(|package| !package[0].starts_with("dist-")).count();
    println!("{:<18}{others:>4} packages from outside the workspace", krate.name);
    Ok(())
}

/// In a project of its own, since the workspace's profiles would apply to one within it.
fn time_cold_build() -> Result {
    const PROGRAM: &str = "fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = dist_collectives::Communicator::new(dist_transport::connect(dist_transport::Config::from_env()?)?);
    Ok(comm.allreduce(&mut [1.0f32; 4], dist_collectives::ReduceOp::Sum)?)
}";
    let scratch = Scratch::new("dist-cold")?;
    let by_path = |name| format!("{name} = {{ path = {:?} }}\n", shell::root().join("crates").join(name));
    let dependencies = ["dist-collectives", "dist-transport"].map(by_path).concat();
    let cargo = crate::package::new_project(&scratch.0, &dependencies, PROGRAM)?;
    shell::run(&mut cargo("fetch --quiet"))?;
    let start = Instant::now();
    shell::run(cargo("build --quiet --target-dir").arg(scratch.0.join("target")))?;
    println!("a cold build took {:.1} s", start.elapsed().as_secs_f64());
    Ok(())
}
