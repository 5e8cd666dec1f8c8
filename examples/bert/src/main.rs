//! Trains candle-transformers' BERT, which was written for inference, to tell praise from blame.
//!
//! Its source files are used as they are published. The one change is the import of `dist::nn` as `candle_nn`.

use anyhow::{Error, Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use dist::ddp::candle::{AdamW, Ddp, seeded, with_new_tensors};
use dist::ddp::{Options, Sampler, rank_zero_first};
use dist::nn::{Optimizer, ParamsAdamW, VarBuilder, loss::cross_entropy, no_grad};

macro_rules! stock {
    ($($module:ident),*) => {$(
        #[allow(clippy::all, unused, unreachable_pub)]
        mod $module {
            use {candle_core as candle, dist::nn as candle_nn};
            include!(concat!(env!("STOCK_MODELS"), "/", stringify!($module), ".rs"));
        }
    )*};
}
stock!(bert, with_tracing, quantized_var_builder);

const THINGS: [&str; 4] = ["film", "meal", "hotel", "book"];
/// Blame and praise in turn. The last four are held out.
const WORDS: [&str; 12] = [
    "bad",
    "good",
    "awful",
    "great",
    "dull",
    "lovely",
    "poor",
    "superb",
    "dreadful",
    "wonderful",
    "terrible",
    "excellent",
];

fn main() -> Result<()> {
    let comm = dist::init()?;
    let hub = hf_hub::HFClientSync::new()?.model("sentence-transformers", "all-MiniLM-L6-v2");
    let get = |file: &str| {
        rank_zero_first(&comm, || Ok::<_, Error>(std::fs::read(hub.download_file().filename(file).send()?)?))
    };
    let config: bert::Config = serde_json::from_slice(&get("config.json")?)?;
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(get("tokenizer.json")?).map_err(Error::from_boxed)?;
    tokenizer.with_padding(Some(Default::default()));

    let pretrained = VarBuilder::from_buffered_safetensors(get("model.safetensors")?, DType::F32, &Device::Cpu)?;
    let source = with_new_tensors(pretrained, seeded(0, DType::F32), ["classifier.*"]);
    let (mut ddp, (encoder, classifier)) = Ddp::build(&comm, source, Options::default(), |vb, _| {
        Ok((bert::BertModel::load(vb.clone(), &config)?, dist::nn::linear(config.hidden_size, 2, vb.pp("classifier"))?))
    })?;
    let loss_on = |rows: &[usize]| -> Result<Tensor> {
        let sentences = rows.iter().map(|row| format!("The {} was {}.", THINGS[row % 4], WORDS[row / 4])).collect();
        let encoded = tokenizer.encode_batch::<String>(sentences, true).map_err(Error::from_boxed)?;
        let table = |of: fn(&tokenizers::Encoding) -> &[u32]| {
            Tensor::new(encoded.iter().map(|it| of(it).to_vec()).collect::<Vec<_>>(), &Device::Cpu)
        };
        let (ids, mask) = (table(|it| it.get_ids())?, table(|it| it.get_attention_mask())?);
        let logits = encoder.forward(&ids, &ids.zeros_like()?, Some(&mask))?.i((.., 0))?.apply(&classifier)?;
        Ok(cross_entropy(&logits, &Tensor::from_iter(rows.iter().map(|row| (row / 4 % 2) as u32), &Device::Cpu)?)?)
    };
    let held_out = || Ok::<_, Error>(no_grad(|| loss_on(&Vec::from_iter(32..48)))?.to_scalar::<f32>()?);

    ddp.check_gradients(|| loss_on(&[0, 5]))?;
    let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 1e-4, ..Default::default() })?;
    let (mut sampler, before) = (Sampler::new(32, 8, 0)?, held_out()?);
    while sampler.epoch() < 4 {
        let rows = sampler.next_batch(&comm);
        ddp.step(&mut optimizer, &loss_on(&rows)?, rows.len())?;
    }
    let after = held_out()?;
    if comm.rank() == 0 {
        println!(
            "{} parameters trained. The held-out loss went from {before:.3} to {after:.3}",
            ddp.parameters().len()
        );
    }
    ensure!(after < before / 4.0, "the model has not learnt");
    Ok(())
}
