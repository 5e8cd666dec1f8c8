//! A model's folder, as transformers writes it.

#[cfg(feature = "hub")]
mod hub;
mod weights;

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const GENERATION: &str = "generation_config.json";

/// The files that a model may have besides its configuration and its weights.
pub(crate) const OTHERS: [&str; 9] = [
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

pub(crate) type Object = Map<String, Value>;

#[derive(Clone)]
pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    /// The folder `model`, or else that of the hub's model of this name, once its configuration has passed `check`.
    pub(crate) fn find(model: &Path, check: impl Fn(&Self) -> Result<()>) -> Result<Self> {
        let shown = model.display();
        if model.is_dir() {
            let folder = Self(model.to_owned());
            return check(&folder).map(|()| folder);
        }
        if model.exists() {
            bail!("--model {shown} is a file: name the folder that has {CONFIG} and {WEIGHTS}");
        }
        let name = model.to_str().map(|name| name.trim().trim_start_matches("https://huggingface.co/"));
        let is_word = |word: &str| word.starts_with(char::is_alphanumeric) && !word.contains(['/', ' ']);
        match name.and_then(|name| name.trim_end_matches('/').split_once('/')) {
            #[cfg(feature = "hub")]
            Some((owner, name)) if is_word(owner) && is_word(name) => {
                hub::download(owner, name, check).with_context(|| {
                    format!("there is no folder {shown}, and the hub's model of that name cannot be used")
                })
            }
            #[cfg(not(feature = "hub"))]
            Some((owner, name)) if is_word(owner) && is_word(name) => {
                bail!("there is no folder {shown}, and this program was built without the feature `hub`")
            }
            _ => bail!("there is no folder {shown}, and a name on the hub has the form OWNER/MODEL"),
        }
    }

    /// `None` if there is no such file.
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        let (path, mut text) = (self.0.join(name), String::new());
        match std::fs::File::open(&path).and_then(|file| decoded(file).read_to_string(&mut text)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|_| Some(text)).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// `None` if there is no such file.
    pub(crate) fn json(&self, name: &str) -> Result<Option<Object>> {
        let object = self.text(name)?.map(|text| serde_json::from_str(&text));
        object.transpose().with_context(|| format!("{} is no JSON object", self.0.join(name).display()))
    }

    /// The names of the files that have the weights, if they are in several.
    fn shards(&self) -> Result<Vec<String>> {
        let Some(index) = self.json(INDEX)? else {
            bail!("{} has neither {WEIGHTS} nor {INDEX}: save it with transformers' save_pretrained", self.0.display())
        };
        let files =
            index.get("weight_map").and_then(Value::as_object).context("it has no `weight_map`").context(INDEX)?;
        let name = |file: &Value| file.as_str().filter(|it| !it.contains('/')).map(str::to_owned);
        let names =
            files.values().map(|file| name(file).with_context(|| format!("{INDEX}: {file} is no file of its folder")));
        Ok(names.collect::<Result<std::collections::BTreeSet<_>>>()?.into_iter().collect())
    }
}

/// The text of a file as UTF-8, without a byte order mark.
pub(crate) fn decoded(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}
