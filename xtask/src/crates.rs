//! The published crates, as their manifests describe them.

use crate::{Result, files, shell};

pub(crate) struct Crate {
    pub(crate) name: String,
    manifest: String,
}

pub(crate) fn all() -> Result<Vec<Crate>> {
    let read = |folder: std::path::PathBuf| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Crate { name, manifest: files::read(&folder.join("Cargo.toml"))? })
    };
    files::list(&shell::root().join("crates"))?.into_iter().map(read).collect()
}

impl Crate {
    pub(crate) fn features(&self) -> Vec<&str> {
        self.keys(|table| table == "[features]")
    }

    /// Whether it is no promise to users.
    pub(crate) fn is_internal(&self) -> bool {
        self.manifest.contains("description = \"Internal")
    }

    pub(crate) fn is_library(&self) -> bool {
        shell::root().join("crates").join(&self.name).join("src/lib.rs").exists()
    }

    /// The keys of the tables that `is_wanted` picks by their headers.
    fn keys(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<&str> {
        let mut table = "";
        let key = |line| {
            table = if str::starts_with(line, '[') { line } else { table };
            let key = line.split(['.', ' ']).next()?;
            (is_wanted(table) && key.starts_with(char::is_alphabetic)).then_some(key)
        };
        self.manifest.lines().filter_map(key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `cargo xtask package` demands them too, but CI does not run that.
    #[test]
    fn each_crate_has_a_readme_and_the_licenses() {
        for Crate { name, .. } in all().unwrap() {
            let folder = shell::root().join("crates").join(name);
            files::read(&folder.join("README.md")).unwrap();
            for license in ["LICENSE-MIT", "LICENSE-APACHE"] {
                assert_eq!(files::read(&folder.join(license)), files::read(&shell::root().join(license)));
            }
        }
    }

    /// The compiler lets a crate import only what its manifest lists.
    #[test]
    fn crates_depend_on_each_other_as_the_architecture_says() {
        let page = files::read(&shell::root().join("docs/architecture.md")).unwrap();
        let rows = page.lines().filter(|line| line.starts_with("| `dist-"));
        let table: Vec<Vec<&str>> =
            rows.map(|row| row.split('`').filter(|word| word.starts_with("dist-")).collect()).collect();
        let crates = all().unwrap();
        assert_eq!(table.len(), crates.len());

        for (at, row) in table.iter().enumerate() {
            let krate = crates.iter().find(|krate| krate.name == row[0]).unwrap();
            let ours = |is_wanted: fn(&str) -> bool| {
                let mut names = krate.keys(is_wanted);
                names.retain(|name| name.starts_with("dist-"));
                names.sort();
                names
            };
            let mut stated = row[1..].to_vec();
            stated.sort();
            assert_eq!(ours(|table| table.ends_with("dependencies]") && !table.contains("dev-")), stated, "{}", row[0]);
            for used in ours(|table| table.ends_with("dependencies]")) {
                assert!(table[at + 1..].iter().any(|below| below[0] == used), "{} imports {used} from above", row[0]);
            }
        }
    }
}
