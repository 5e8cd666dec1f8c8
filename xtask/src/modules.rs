//! The test that no crate has an import cycle between its modules, which the compiler would allow.
//!
//! A module counts as one with those inside it, which may all use what it defines. Among modules that lie side by side,
//! at any depth, imports must run one way. A name counts for the module that defines it, through any re-export but a
//! glob.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::{files, shell};

type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name that it imports stands for.
    imports: BTreeMap<String, ModulePath>,
    /// All the paths into the crate that it has.
    uses: Vec<ModulePath>,
}

/// The words and signs of a source file, without its comments, literals and unit tests.
fn tokens(source: &str) -> Vec<&str> {
    let mut rest = source.split("\nmod tests {").next().unwrap_or_default();
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let end_of = |from: usize, end: &str| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
        let len = match first {
            '/' if rest.starts_with("//") => end_of(0, "\n"),
            '#' if rest.starts_with("#\"") => end_of(2, "\"#"),
            '\'' if rest.as_bytes().get(2) == Some(&b'\'') => 3,
            '"' => string_len(rest),
            ':' if rest.starts_with("::") => 2,
            _ => rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(rest.len()),
        };
        let (token, later) = rest.split_at(len.max(first.len_utf8()));
        tokens.extend((!token.starts_with("//") && !first.is_whitespace()).then_some(token));
        rest = later;
    }
    tokens
}

/// The length of the string literal that `source` begins with.
fn string_len(source: &str) -> usize {
    // The opening quote is passed over like an escaped one.
    let mut is_escaped = true;
    let is_end = |letter| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && letter == '\\';
        !was_escaped && letter == '"'
    };
    source.find(is_end).map_or(source.len(), |at| at + 1)
}

/// Reads a path, or a tree of them in braces, and gives each with the name that it would be imported as.
fn paths(tokens: &mut &[&str], mut path: ModulePath) -> Vec<(String, ModulePath)> {
    loop {
        match tokens.split_off_first().copied().unwrap_or_default() {
            "{" => {
                let mut all = Vec::new();
                while tokens.first().is_some_and(|token| *token != "}") {
                    all.extend(paths(tokens, path.clone()));
                    *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
                }
                tokens.split_off_first();
                return all;
            }
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            name => path.push(name.to_owned()),
        }
        match *tokens {
            ["::", rest @ ..] => *tokens = rest,
            ["as", name, rest @ ..] => {
                *tokens = rest;
                return vec![((*name).to_owned(), path)];
            }
            _ => return vec![(path.last().cloned().unwrap_or_default(), path)],
        }
    }
}

/// Adds the module whose source is `file`, and those that it declares unless they are for tests.
fn read(file: &Path, path: ModulePath, modules: &mut BTreeMap<ModulePath, Module>) {
    let source = files::read(file).unwrap();
    let owns_its_folder = path.is_empty() || file.ends_with("mod.rs");
    let folder = if owns_its_folder { file.with_file_name("") } else { file.with_extension("") };
    let tokens = tokens(&source);
    let mut rest = &tokens[..];
    read_items(&mut rest, &folder, path, modules);
    assert!(rest.is_empty(), "{} was not read to its end", file.display());
}

/// Reads up to the end of the file, or the brace that closes the module.
fn read_items(rest: &mut &[&str], folder: &Path, path: ModulePath, modules: &mut BTreeMap<ModulePath, Module>) {
    let (mut module, mut item, mut depth) = (Module::default(), *rest, 0);
    let child = |name: &str| [&path[..], &[name.to_owned()]].concat();
    while !rest.is_empty() && depth >= 0 {
        match *rest {
            ["mod", name, "{", inside @ ..] => {
                *rest = inside;
                read_items(rest, &folder.join(name), child(name), modules);
                item = *rest;
                continue;
            }
            ["mod", name, ";", ..] => {
                let attributes = &item[..item.len() - rest.len()];
                let named = attributes.iter().find_map(|token| token.strip_prefix('"')?.strip_suffix(".rs\""));
                let plain = folder.join(named.unwrap_or(name)).with_extension("rs");
                if !attributes.contains(&"test") {
                    read(&if plain.exists() { plain } else { folder.join(name).join("mod.rs") }, child(name), modules);
                }
            }
            ["use", tree @ ..] if tree.first() != Some(&"<") => {
                *rest = tree;
                let imports = paths(rest, path.clone());
                module.uses.extend(imports.iter().map(|(_, path)| path.clone()));
                module.imports.extend(imports);
                continue;
            }
            ["crate" | "super", "::", ..] => {
                module.uses.extend(paths(rest, path.clone()).into_iter().map(|(_, path)| path));
                continue;
            }
            ["{", ..] => depth += 1,
            ["}", after @ ..] => (item, depth) = (after, depth - 1),
            [";", after @ ..] => item = after,
            _ => {}
        }
        *rest = &rest[1..];
    }
    modules.insert(path, module);
}

/// The module that defines what `path` names.
fn definer(modules: &BTreeMap<ModulePath, Module>, path: &[String]) -> ModulePath {
    let depth = (0..=path.len()).rfind(|&depth| modules.contains_key(&path[..depth])).unwrap_or(0);
    match path.get(depth).and_then(|name| modules[&path[..depth]].imports.get(name)) {
        Some(source) if !source.starts_with(&path[..=depth]) => {
            definer(modules, &[source, &path[depth + 1..]].concat())
        }
        _ => path[..depth].to_vec(),
    }
}

/// Each import of the crate at `root` that is part of a cycle.
fn cycles(root: &Path) -> BTreeSet<String> {
    let mut modules = BTreeMap::new();
    read(root, Vec::new(), &mut modules);
    let mut imports = BTreeSet::new();
    for (from, module) in &modules {
        for used in &module.uses {
            let to = definer(&modules, used);
            if let Some(depth) = from.iter().zip(&to).position(|(one, other)| one != other) {
                let example = format!("{} uses {}", from.join("::"), used.join("::"));
                imports.insert((from[..=depth].join("::"), to[..=depth].join("::"), example));
            }
        }
    }
    let leads_to = |start: &String, end: &String| {
        let (mut seen, mut queue) = (BTreeSet::new(), vec![start]);
        while let Some(next) = queue.pop() {
            queue.extend(imports.iter().filter(|(from, to, _)| from == next && seen.insert(to)).map(|(_, to, _)| to));
        }
        seen.contains(end)
    };
    let in_cycles = imports.iter().filter(|(from, to, _)| leads_to(to, from));
    in_cycles.map(|(from, to, example)| format!("{from} -> {to}: {example}")).collect()
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut report = String::new();
    for folder in files::list(&shell::root().join("crates")).unwrap() {
        let mut roots = vec![folder.join("src/lib.rs"), folder.join("src/main.rs")];
        roots.retain(|root| root.exists());
        assert!(!roots.is_empty(), "{} has no lib.rs or main.rs", folder.display());
        for root in roots {
            report.extend(cycles(&root).iter().map(|import| format!("\n{}: {import}", root.display())));
        }
    }
    assert!(report.is_empty(), "these imports are part of a cycle:{report}");
}

#[test]
fn cycles_are_found_at_any_depth_and_behind_re_exports() {
    let folder = files::Scratch::new("dist-cycles").unwrap();
    let write = |file: &str, source: &str| files::write(&folder.0.join(file), source).unwrap();
    let found = || Vec::from_iter(cycles(&folder.0.join("main.rs")));
    write("main.rs", "mod a; mod b; mod c; #[cfg(test)] mod absent; pub use a::A;");
    write("a.rs", "use crate::{b::{B as Other}, c}; pub struct A;");
    write("b/mod.rs", "mod one; mod two; pub struct B;");
    write("b/one.rs", "use super::{B, two::Two}; pub struct One;");
    write("b/two.rs", "pub struct Two(crate::c::C);");
    write("c.rs", "// crate::A\npub struct C; const TEXT: &str = \"\\\" crate::A\";\nmod tests { use crate::A; }");
    assert_eq!(found(), [""; 0]);

    write("b/two.rs", "pub struct Two(super::one::One);");
    assert_eq!(found(), ["b::one -> b::two: b::one uses b::two::Two", "b::two -> b::one: b::two uses b::one::One"]);

    write("a.rs", "use crate::b::B; pub struct A;");
    write("b/two.rs", "pub struct Two(crate::c::C);");
    write("c.rs", "pub struct C(crate::A);");
    assert_eq!(found(), ["a -> b: a uses b::B", "b -> c: b::two uses c::C", "c -> a: c uses A"]);
}
