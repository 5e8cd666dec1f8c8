//! Items as blocks of text: a declaration, then its members and implementations, indented.

use serde_json::Value;

use crate::{Crate, joined, list, text, variant, when};

/// Auto traits other than `Send` and `Sync`, and a marker that the compiler derives.
const UNLISTED_TRAITS: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

impl<'a> Crate<'a> {
    /// The path and the block of all that a module exports, its own modules' items too.
    pub(crate) fn module(self, module: &'a Value, prefix: &str) -> Vec<(String, String)> {
        let mut blocks = Vec::new();
        for mut item in self.items(&module["inner"]["module"]["items"]) {
            let mut path = format!("{prefix}{}", text(&item["name"]));
            if let ("use", import) = variant(&item["inner"]) {
                let glob = when(&import["is_glob"], "::*");
                (path, item) = (format!("{prefix}{}{glob}", text(&import["name"])), self.item(&import["id"]));
                if item.is_null() || item["crate_id"] != 0 || !glob.is_empty() {
                    blocks.push((path.clone(), format!("use {path} = {}", text(&import["source"]))));
                    continue;
                }
            }
            match variant(&item["inner"]) {
                ("module", _) => blocks.extend(self.module(item, &format!("{path}::"))),
                _ => blocks.push((path.clone(), self.block(item, &path))),
            }
        }
        blocks
    }

    fn block(self, item: &'a Value, path: &str) -> String {
        let (_, inner) = variant(&item["inner"]);
        let mut lines: Vec<_> = self.members(&inner["variants"]).chain(self.members(&inner["items"])).collect();
        lines.sort();

        let (mut methods, mut traits, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for block in self.items(&inner["impls"]).chain(self.items(&inner["implementations"])) {
            let block = &block["inner"]["impl"];
            let (target, generics) = (self.ty(&block["for"]), &block["generics"]);
            let (parameters, conditions) = (self.parameters(generics), self.conditions(generics));
            if block["trait"].is_null() {
                let is_for_all = conditions.is_empty()
                    && target.replace("<'_>", "") == format!("{}{parameters}", text(&item["name"]));
                let header =
                    if is_for_all { String::new() } else { format!("  // in impl{parameters} {target}{conditions}") };
                methods.extend(self.members(&block["items"]).map(|method| method + &header));
                continue;
            }
            let name = self.path(&block["trait"]);
            if !block["blanket_impl"].is_null() || block["is_negative"] == true || UNLISTED_TRAITS.contains(&&*name) {
                continue;
            }
            let types = self.items(&block["items"]).filter(|item| variant(&item["inner"]).0 == "assoc_type");
            let types = joined(" { ", types.map(|item| self.declaration(item, text(&item["name"]))), "; ", " }");
            // The conditions of an auto trait are those of private fields.
            let is_plain = block["is_synthetic"] == true || (parameters.is_empty() && types.is_empty());
            if is_plain && block["for"]["resolved_path"]["id"] == item["id"] {
                traits.push(name);
            } else {
                others.push(format!("impl{parameters} {name} for {target}{conditions}{types}"));
            }
        }
        for sorted in [&mut methods, &mut traits, &mut others] {
            sorted.sort();
        }
        let lines = lines.into_iter().chain(methods).chain([joined("impl ", traits.into_iter(), ", ", "")]);
        self.declaration(item, path) + &joined("\n    ", lines.chain(others), "\n    ", "")
    }

    fn members(self, ids: &'a Value) -> impl Iterator<Item = String> {
        self.items(ids).map(move |item| self.declaration(item, text(&item["name"])))
    }

    fn declaration(self, item: &'a Value, name: &str) -> String {
        let (kind, inner) = variant(&item["inner"]);
        let named = format!("{name}{}", self.parameters(&inner["generics"]));
        let (bounds, conditions) = (self.bounds(": ", &inner["bounds"]), self.conditions(&inner["generics"]));
        let line = match kind {
            "struct" => format!("struct {named}{conditions}{}", self.fields(&inner["kind"])),
            "enum" => format!("enum {named}{conditions}"),
            "variant" => format!("{name}{}", self.fields(&inner["kind"])),
            "trait" => format!("{}trait {named}{bounds}{conditions}", when(&inner["is_unsafe"], "unsafe ")),
            "type_alias" | "assoc_type" if inner["type"].is_null() => format!("type {named}{bounds}{conditions}"),
            "type_alias" | "assoc_type" => format!("type {named}{bounds} = {}", self.ty(&inner["type"])),
            "constant" | "assoc_const" => format!("const {name}: {}", self.ty(&inner["type"])),
            "function" => {
                let words = [("is_const", "const "), ("is_async", "async "), ("is_unsafe", "unsafe ")];
                let words = words.map(|(flag, word)| when(&inner["header"][flag], word)).concat();
                let required = if inner["has_body"] == true { "" } else { "  // required" };
                format!("{words}fn {named}{}{conditions}{required}", self.signature(&inner["sig"]))
            }
            other => unreachable!("there is no way yet to list the {other} `{name}`"),
        };
        if list(&item["attrs"]).any(|attribute| attribute == "non_exhaustive") {
            return line + "  // non-exhaustive";
        }
        line
    }

    /// `..` and `_` stand for private fields.
    fn fields(self, kind: &'a Value) -> String {
        let ty =
            |field: &Value| if field.is_null() { "_".to_owned() } else { self.ty(&field["inner"]["struct_field"]) };
        match variant(kind) {
            ("tuple", ids) => joined("(", list(ids).map(|id| ty(self.item(id))), ", ", ")"),
            (_, named) => {
                let public =
                    self.items(&named["fields"]).map(|field| format!("{}: {}", text(&field["name"]), ty(field)));
                joined(" { ", public.chain([when(&named["has_stripped_fields"], "..").to_owned()]), ", ", " }")
            }
        }
    }
}
