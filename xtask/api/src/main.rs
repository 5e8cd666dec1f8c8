//! Prints a crate's public items, sorted, from the JSON file that rustdoc wrote for it.

mod items;
mod syntax;

use std::error::Error;

use serde_json::Value;

/// The format of Rust 1.95. It is not stable, and a field that another has renamed would be left out in silence.
const FORMAT_VERSION: u64 = 57;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: dist-api-listing FILE")?;
    let json: Value = serde_json::from_slice(&std::fs::read(path)?)?;
    if json["format_version"] != FORMAT_VERSION {
        return Err(format!("rustdoc wrote format {}, not {FORMAT_VERSION}", json["format_version"]).into());
    }
    let krate = Crate(&json);
    let mut blocks = krate.module(krate.item(&json["root"]), "");
    blocks.sort();
    println!("{}", blocks.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("\n"));
    Ok(())
}

#[derive(Clone, Copy)]
struct Crate<'a>(&'a Value);

impl<'a> Crate<'a> {
    /// Null for an item that is hidden, or of another crate.
    fn item(self, id: &Value) -> &'a Value {
        let item = &self.0["index"][id.to_string()];
        if list(&item["attrs"]).any(|attribute| attribute["other"] == "#[doc(hidden)]") { &Value::Null } else { item }
    }

    fn items(self, ids: &'a Value) -> impl Iterator<Item = &'a Value> {
        list(ids).map(move |id| self.item(id)).filter(|item| !item.is_null())
    }
}

/// The name and the content of an enum's variant, as serde writes it.
fn variant(value: &Value) -> (&str, &Value) {
    let first = value.as_object().and_then(|object| object.iter().next());
    first.map_or((text(value), &Value::Null), |(name, content)| (name, content))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The parts that are not empty, between `open` and `close`; nothing if there are none.
fn joined(open: &str, parts: impl Iterator<Item = String>, separator: &str, close: &str) -> String {
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    if parts.is_empty() { String::new() } else { format!("{open}{}{close}", parts.join(separator)) }
}

/// `word` if the flag is set.
fn when<'a>(flag: &Value, word: &'a str) -> &'a str {
    if *flag == true { word } else { "" }
}
