//! The trained model as a folder that transformers loads.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dist::ddp::candle::Ddp;
use dist::ddp::{DdpError, rank_zero_first};
use dist::nn::Lora;
use serde_json::{Value, json};

use crate::args::{Common, Precision};
use crate::files::{CONFIG, Folder, GENERATION, INDEX, OTHERS, Object, WEIGHTS};

/// The folder of the adapters by themselves. Beside the weights, transformers would add them a second time.
pub(super) const ADAPTER: &str = "adapter";
const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
/// Says where an export comes from, and so that a later one may replace it.
const ORIGIN: &str = "finetune.json";

/// Fails now if the export would after the training, or would replace any files but an earlier export's.
pub(super) fn check(target: &Path, model: &Folder) -> Result<()> {
    let shown = target.display();
    fs::create_dir_all(target)
        .and_then(|()| tempfile::tempfile_in(target))
        .with_context(|| format!("cannot write to --export {shown}"))?;
    ensure!(
        target.canonicalize()? != model.0.canonicalize()?,
        "--export {shown} is the folder of --model: name another"
    );
    ensure!(
        !target.join(ADAPTER_FILES[0]).exists(),
        "--export {shown} has an adapter, which transformers would load instead: name another"
    );
    let taken = [CONFIG, WEIGHTS, INDEX].into_iter().chain(OTHERS).find(|name| target.join(name).exists());
    match taken.filter(|_| !target.join(ORIGIN).exists()) {
        Some(name) => bail!("--export {shown} has a {name} that no export has written: name another"),
        None => Ok(()),
    }
}

/// Collective. `turn_end` is the token with which the model has learnt to end its answers.
pub(super) fn write(
    ddp: &mut Ddp,
    target: &Path,
    model: &Folder,
    (args, lora): (&Common, &Option<Lora>),
    turn_end: Option<u32>,
) -> Result<(), DdpError> {
    let adapters = lora.as_ref().map(|lora| ddp.trained_weights().map(|tensors| (lora, tensors))).transpose()?;
    let comm = ddp.comm().clone();
    let on_rank_zero = |work: &dyn Fn() -> Result<()>| {
        let failed = |error| DdpError::Io {
            action: format!("export to {}", target.display()),
            source: std::io::Error::other(format!("{error:#}")),
        };
        rank_zero_first(&comm, || if comm.rank() == 0 { work().map_err(failed) } else { Ok(()) })
    };
    let base = args.model.canonicalize().unwrap_or_else(|_| args.model.clone());
    let origin = json!({"model": base.to_string_lossy(), "steps": ddp.steps()});
    on_rank_zero(&|| {
        fs::create_dir_all(target)?;
        replace(&target.join(ORIGIN), Some(serde_json::to_vec_pretty(&origin)?))
    })?;
    ddp.export(target.join(WEIGHTS))?;
    on_rank_zero(&|| {
        let mut config = model.json(CONFIG)?.context("the model's folder is gone")?;
        let dtype = if matches!(args.dtype, Precision::F32) { "float32" } else { "bfloat16" };
        config.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), dtype.into())));
        replace(&target.join(CONFIG), Some(serde_json::to_vec_pretty(&config)?))?;
        for name in OTHERS {
            let source = model.0.join(name);
            replace(&target.join(name), source.exists().then(|| fs::read(source)).transpose()?)?;
        }
        if let Some(token) = turn_end {
            let name = if target.join(GENERATION).exists() { GENERATION } else { CONFIG };
            let mut settings = Folder(target.to_owned()).json(name)?.unwrap_or_default();
            if add_end(&mut settings, token) {
                replace(&target.join(name), Some(serde_json::to_vec_pretty(&settings)?))?;
            }
        }
        ADAPTER_FILES.iter().try_for_each(|name| replace(&target.join(ADAPTER).join(name), None))?;
        let about = (&*base.to_string_lossy(), Some("CAUSAL_LM"));
        Ok(adapters.iter().try_for_each(|(lora, tensors)| lora.save(tensors, target.join(ADAPTER), about))?)
    })
}

/// A base model may have a chat template, but stop only at the end of a text. Tells whether `token` is new.
fn add_end(settings: &mut Object, token: u32) -> bool {
    let mut ends = match settings.get("eos_token_id") {
        Some(Value::Array(ends)) => ends.clone(),
        end => Vec::from_iter(end.filter(|end| !end.is_null()).cloned()),
    };
    let is_new = !ends.contains(&token.into());
    ends.push(token.into());
    settings.extend(is_new.then(|| ("eos_token_id".to_owned(), ends.into())));
    is_new
}

/// Removes what an earlier export has left, which may be a link to another model's file.
fn replace(file: &Path, contents: Option<Vec<u8>>) -> Result<()> {
    let removed =
        fs::remove_file(file).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) });
    removed
        .and_then(|()| contents.map_or(Ok(()), |bytes| fs::write(file, bytes)))
        .with_context(|| file.display().to_string())
}
