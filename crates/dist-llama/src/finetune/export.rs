//! The trained model as a folder that transformers loads.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dist::ddp::candle::Ddp;
use dist::ddp::{DdpError, rank_zero_first};
use dist::nn::Lora;

use crate::args::{Common, Precision};
use crate::files::{CONFIG, Folder, OTHERS, WEIGHTS};

/// The folder of the adapters by themselves. Beside the weights, transformers would add them a second time.
pub(super) const ADAPTER: &str = "adapter";
const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// Fails now if the export would after the training, or would replace the model that it starts from.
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
    Ok(())
}

/// Collective.
pub(super) fn write(
    ddp: &mut Ddp,
    target: &Path,
    model: &Folder,
    (args, lora): (&Common, &Option<Lora>),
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
    on_rank_zero(&|| Ok(fs::create_dir_all(target)?))?;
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
        ADAPTER_FILES.iter().try_for_each(|name| replace(&target.join(ADAPTER).join(name), None))?;
        let base = args.model.canonicalize().unwrap_or_else(|_| args.model.clone());
        let about = (&*base.to_string_lossy(), Some("CAUSAL_LM"));
        Ok(adapters.iter().try_for_each(|(lora, tensors)| lora.save(tensors, target.join(ADAPTER), about))?)
    })
}

/// Removes what an earlier export has left, which may be a link to another model's file.
fn replace(file: &Path, contents: Option<Vec<u8>>) -> Result<()> {
    let removed =
        fs::remove_file(file).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) });
    removed
        .and_then(|()| contents.map_or(Ok(()), |bytes| fs::write(file, bytes)))
        .with_context(|| file.display().to_string())
}
