//! `cargo xtask api`: the listings of the public API in `docs/api`.

use std::path::Path;

use crate::ci::{self, WORKSPACE};
use crate::crates::Crate;
use crate::shell::{self, cargo};
use crate::{Flags, Result, crates, files, gpu};

const USAGE: &str = "\
Usage: cargo xtask api [--check]

Writes each crate's public items to docs/api, with all features.

  --check   changes nothing, and fails with a diff if a listing is out of date";

/// The crates whose every name the facade has at its root.
const FLATTENED: [&str; 4] = ["dist-transport", "dist-collectives", "dist-rpc", "dist-nccl"];

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let check = flags.switch("--check");
    flags.finish()?;
    shell::run(&mut cargo(&format!("build {WORKSPACE} --bin dist-api-listing")))?;
    let listings = list_crates()?;

    let (committed, fresh) = (shell::root().join("docs/api"), shell::target_dir().join("api"));
    let mut changed = Vec::new();
    for (name, listing) in &listings {
        let file = format!("{name}.txt");
        files::write(&if check { &fresh } else { &committed }.join(&file), listing)?;
        // `-F` heads each hunk with the item that it is in.
        let mut diff = shell::command("diff", "-u -F ^[a-z]");
        if check && shell::run(diff.arg(committed.join(&file)).arg(fresh.join(&file))).is_err() {
            changed.push(name.as_str());
        }
    }
    if changed.is_empty() {
        return check_facade(&listings);
    }
    Err(format!("the public API of {} has changed. If that is meant, run `cargo xtask api`", changed.join(", ")))
}

fn list_crates() -> Result<Vec<(String, String)>> {
    document()?;
    let library = |name: &str| if name == "dist-rs" { "dist".to_owned() } else { name.replace('-', "_") };
    let (internal, public): (Vec<_>, Vec<_>) =
        crates::all()?.into_iter().filter(Crate::is_library).partition(Crate::is_internal);
    let internal = internal.iter().map(|krate| list(&library(&krate.name))).collect::<Result<String>>()?;
    public.into_iter().map(|krate| Ok((krate.name.clone(), inline(&list(&library(&krate.name))?, &internal)))).collect()
}

/// Puts in place of each export of an internal crate's item what the `internal` listings say of it.
fn inline(listing: &str, internal: &str) -> String {
    let expand = |line: &str| {
        let (name, source) = line.strip_prefix("use ")?.split_once(" = ")?;
        ["dist_core::", "dist_engine::"].iter().find(|krate| source.starts_with(*krate))?;
        let mut lines = internal.split_inclusive('\n');
        let is_named = |path: &&str| path.rsplit("::").next() == Some(name);
        let (first, path) = lines.find_map(|line| Some((line, path_of(line).filter(is_named)?)))?;
        Some(first.replacen(path, name, 1) + &lines.take_while(|line| line.starts_with(' ')).collect::<String>())
    };
    listing.split_inclusive('\n').map(|line| expand(line).unwrap_or_else(|| line.to_owned())).collect()
}

fn document() -> Result {
    let mut doc = ci::with_every_feature("doc --quiet --lib --no-deps")?;
    doc.env("RUSTDOC", shell::root().join("xtask/api/rustdoc"));
    // Hidden modules can hold items that are exported elsewhere.
    shell::run(
        doc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json --document-hidden-items --cap-lints allow"),
    )
}

fn list(library: &str) -> Result<String> {
    let json = gpu::no_kernels().join("doc").join(Path::new(library).with_extension("json"));
    shell::output(shell::command(shell::target_dir().join("debug/dist-api-listing"), "").arg(json))
}

/// The path of the item that a line declares, unless the line is a member's.
fn path_of(line: &str) -> Option<&str> {
    let (declared, _) = line.split_at(line.find(['<', '(', '{', '=', '/']).unwrap_or(line.len()));
    let (declared, _) = declared.split_once(": ").unwrap_or((declared, ""));
    declared.split_whitespace().next_back().filter(|_| !line.starts_with(' '))
}

fn check_facade(listings: &[(String, String)]) -> Result {
    let names = |krate: &'static str| {
        let lines = listings.iter().filter(move |(name, _)| name == krate).flat_map(|(_, listing)| listing.lines());
        lines.filter_map(path_of).filter_map(|path| path.split("::").next())
    };
    let mut wanted = FLATTENED.into_iter().flat_map(|krate| names(krate).map(move |name| (krate, name)));
    let missing = wanted.find(|&(_, name)| names("dist-rs").all(|exported| exported != name));
    missing.map_or(Ok(()), |(krate, name)| Err(format!("the facade does not export `{name}` of {krate}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_of_an_internal_crate_is_listed_where_it_is_exported() {
        let internal = "struct config::Other\nstruct config::Config { .. }\n    fn validate(&self)\nfn log::warn()\n";
        let listing = inline("use Config = dist_core::config::Config\nuse Call = dist_rpc::Call\n", internal);
        assert_eq!(listing, "struct Config { .. }\n    fn validate(&self)\nuse Call = dist_rpc::Call\n");
    }

    #[test]
    fn a_name_that_the_facade_lacks_is_found() {
        let rpc = "struct Agent<T> { .. }\n    fn new() -> Self\nconst fn limit()\ntrait testing::Probe: Send\n";
        let listings = |facade: &str| [("dist-rpc".into(), rpc.into()), ("dist-rs".into(), facade.into())];
        let facade = "use Agent = dist_rpc::Agent\nuse testing = dist_rpc::testing\n";
        assert_eq!(check_facade(&listings(facade)), Err("the facade does not export `limit` of dist-rpc".into()));
        assert_eq!(check_facade(&listings(&format!("{facade}use limit = dist_rpc::limit\n"))), Ok(()));
    }
}
