//! Types, bounds and signatures as Rust writes them.

use serde_json::Value;

use crate::{Crate, joined, list, text, variant, when};

impl Crate<'_> {
    pub(crate) fn ty(self, ty: &Value) -> String {
        let (kind, inner) = variant(ty);
        match kind {
            "generic" | "primitive" => text(inner).to_owned(),
            "resolved_path" => self.path(inner),
            "slice" => format!("[{}]", self.ty(inner)),
            "array" => format!("[{}; {}]", self.ty(&inner["type"]), text(&inner["len"])),
            "tuple" => format!("({})", self.types(inner)),
            "impl_trait" => self.bounds("impl ", inner),
            "function_pointer" => format!("fn{}", self.signature(&inner["sig"])),
            "dyn_trait" => {
                let traits = list(&inner["traits"]).map(|bound| self.path(&bound["trait"]));
                joined("dyn ", traits.chain([text(&inner["lifetime"]).to_owned()]), " + ", "")
            }
            "borrowed_ref" => {
                let lifetime = inner["lifetime"].as_str().map(|name| format!("{name} ")).unwrap_or_default();
                format!("&{lifetime}{}{}", when(&inner["is_mutable"], "mut "), self.ty(&inner["type"]))
            }
            "raw_pointer" => {
                format!("*{} {}", if inner["is_mutable"] == true { "mut" } else { "const" }, self.ty(&inner["type"]))
            }
            "qualified_path" => {
                format!("{}::{}{}", self.ty(&inner["self_type"]), text(&inner["name"]), self.arguments(&inner["args"]))
            }
            other => unreachable!("there is no way yet to list a type of the kind `{other}`"),
        }
    }

    fn types(self, types: &Value) -> String {
        joined("", list(types).map(|ty| self.ty(ty)), ", ", "")
    }

    /// A name, however the source imported it. Those of other projects than Rust itself have their crate's.
    pub(crate) fn path(self, path: &Value) -> String {
        let known = &self.0["paths"][path["id"].to_string()];
        let name = match list(&known["path"]).map(text).collect::<Vec<_>>()[..] {
            ["std" | "core" | "alloc", module @ ("io" | "fmt"), .., name @ ("Error" | "Result")] => {
                format!("{module}::{name}")
            }
            ["std" | "core" | "alloc", .., name] => name.to_owned(),
            ["serde_core", .., name] => format!("serde::{name}"),
            [krate, .., name] if known["crate_id"] != 0 && !krate.starts_with("dist_") => format!("{krate}::{name}"),
            [.., name] => name.to_owned(),
            _ => text(&path["path"]).rsplit("::").next().unwrap_or_default().to_owned(),
        };
        name + &self.arguments(&path["args"])
    }

    fn arguments(self, arguments: &Value) -> String {
        let (kind, inner) = variant(arguments);
        if kind == "parenthesized" {
            return format!("({}){}", self.types(&inner["inputs"]), self.optional(" -> ", &inner["output"]));
        }
        let term = |term| match variant(term) {
            ("type", ty) => self.ty(ty),
            ("lifetime", name) => text(name).to_owned(),
            (_, constant) => text(&constant["expr"]).to_owned(),
        };
        let constraints = list(&inner["constraints"]).map(|constraint| match variant(&constraint["binding"]) {
            ("equality", value) => format!("{} = {}", text(&constraint["name"]), term(value)),
            (_, bounds) => format!("{}{}", text(&constraint["name"]), self.bounds(": ", bounds)),
        });
        joined("<", list(&inner["args"]).map(term).chain(constraints), ", ", ">")
    }

    pub(crate) fn bounds(self, open: &str, bounds: &Value) -> String {
        let bound = |bound| match variant(bound) {
            ("trait_bound", bound) if bound["modifier"] == "maybe" => format!("?{}", self.path(&bound["trait"])),
            ("trait_bound", bound) => self.path(&bound["trait"]),
            ("use", captured) => {
                format!("use<{}>", joined("", list(captured).map(|one| text(variant(one).1).to_owned()), ", ", ""))
            }
            (_, lifetime) => text(lifetime).to_owned(),
        };
        joined(open, list(bounds).map(bound), " + ", "")
    }

    pub(crate) fn parameters(self, generics: &Value) -> String {
        let parameter = |parameter: &Value| match (text(&parameter["name"]), variant(&parameter["kind"])) {
            // It stands for an `impl Trait` among the arguments.
            (_, ("type", ty)) if ty["is_synthetic"] == true => String::new(),
            (name, ("type", ty)) => {
                format!("{name}{}{}", self.bounds(": ", &ty["bounds"]), self.optional(" = ", &ty["default"]))
            }
            (name, ("const", constant)) => format!("const {name}: {}", self.ty(&constant["type"])),
            (lifetime, _) => lifetime.to_owned(),
        };
        joined("<", list(&generics["params"]).map(parameter), ", ", ">")
    }

    pub(crate) fn conditions(self, generics: &Value) -> String {
        let condition = |condition| match variant(condition) {
            ("bound_predicate", bound) => self.ty(&bound["type"]) + &self.bounds(": ", &bound["bounds"]),
            (_, other) => other.to_string(),
        };
        joined(" where ", list(&generics["where_predicates"]).map(condition), ", ", "")
    }

    pub(crate) fn signature(self, signature: &Value) -> String {
        let input = |input: &Value| match (text(&input[0]), self.ty(&input[1])) {
            ("self", ty) if ty.ends_with("Self") => ty.replace("Self", "self"),
            (name, ty) => format!("{name}: {ty}"),
        };
        let inputs = joined("", list(&signature["inputs"]).map(input), ", ", "");
        format!("({inputs}){}", self.optional(" -> ", &signature["output"]))
    }

    fn optional(self, sign: &str, ty: &Value) -> String {
        if ty.is_null() { String::new() } else { format!("{sign}{}", self.ty(ty)) }
    }
}
