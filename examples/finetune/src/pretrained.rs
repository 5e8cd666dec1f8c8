//! A GPT-2's files, from a folder or from the Hugging Face hub.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::{Activation, VarBuilder};
use dist_train::Config;

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

pub(crate) struct Pretrained {
    folder: PathBuf,
}

impl Pretrained {
    /// Downloads the model into `~/.cache/dist-models`, unless it is there or `name` is a folder.
    pub(crate) fn find(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { folder: name.into() });
        }
        let cache = env::home_dir().context("there is no home folder to download into")?.join(".cache/dist-models");
        let folder = cache.join(name.replace('/', "--"));
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
            download(&format!("{hub}/{name}/resolve/main/{file}"), &folder.join(file))?;
        }
        Ok(Self { folder })
    }

    pub(crate) fn config(&self) -> Result<Config> {
        #[derive(serde::Deserialize)]
        struct Json {
            vocab_size: usize,
            n_positions: usize,
            n_embd: usize,
            n_head: usize,
            n_layer: usize,
            activation_function: Activation,
        }
        let path = self.folder.join("config.json");
        let parse = || Ok::<Json, Error>(serde_json::from_slice(&fs::read(&path)?)?);
        let json = parse().with_context(|| format!("{} does not describe a GPT-2", path.display()))?;
        Ok(Config {
            vocabulary: json.vocab_size,
            context: json.n_positions,
            width: json.n_embd,
            heads: json.n_head,
            blocks: json.n_layer,
            activation: json.activation_function,
        })
    }

    pub(crate) fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let path = self.folder.join("tokenizer.json");
        let tokenizer = tokenizers::Tokenizer::from_file(&path).map_err(Error::from_boxed);
        let tokenizer = tokenizer.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// Maps the file, so that only the tensor being loaded takes memory.
    #[allow(unsafe_code)]
    pub(crate) fn weights(&self) -> Result<VarBuilder<'static>> {
        let path = self.folder.join("model.safetensors");
        // SAFETY: downloads and exports replace this file by renaming, so a mapped one never changes.
        let vb = unsafe { VarBuilder::from_mmaped_safetensors(&[path], DType::F32, &Device::Cpu)? };
        Ok(if vb.contains_tensor("transformer.wte.weight") { vb.pp("transformer") } else { vb })
    }
}

fn download(url: &str, file: &Path) -> Result<()> {
    eprintln!("Downloading {url}");
    let partial = file.with_added_extension(std::process::id().to_string());
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--location", "--silent", "--show-error", "--remove-on-error", "--output"]).arg(&partial);
    ensure!(curl.arg(url).status().context("cannot start curl")?.success(), "cannot download {url}");
    Ok(fs::rename(partial, file)?)
}
