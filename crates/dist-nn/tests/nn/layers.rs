use std::collections::HashMap;

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use dist_nn::loss::{IGNORED, linear_cross_entropy};
use dist_nn::{Linear, Lora, SwiGlu, VarBuilder, VarMap, ops, rotary_emb};

use crate::common::*;

fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    candle_nn::Linear::new(weight.clone(), bias.cloned()).forward(&x.contiguous()?)
}

#[test]
fn norms() {
    for shape in [&[5][..], &[2, 3, 37], &[900, 64]] {
        let width = &shape[shape.len() - 1..];
        check(&[shape, width], &|t| ops::rms_norm(&t[0], &t[1], 0.25), &|t| {
            candle_nn::ops::rms_norm_slow(&t[0], &t[1], 0.25)
        });
        let slow = |t: &[Tensor]| candle_nn::ops::layer_norm_slow(&t[0], &t[1], &t[2], 0.25);
        check(
            &[shape, width, width],
            &|t| dist_nn::LayerNorm::new(t[1].clone(), t[2].clone(), 0.25).forward(&t[0]),
            &slow,
        );
    }
    let without_bias = |t: &[Tensor]| candle_nn::LayerNorm::new_no_bias(t[1].clone(), 0.5).forward(&t[0].t()?);
    check(&[&[7, 3], &[7]], &|t| dist_nn::LayerNorm::new_no_bias(t[1].clone(), 0.5).forward(&t[0].t()?), &without_bias);
}

#[test]
fn softmax_and_swiglu() {
    for shape in [&[2][..], &[3, 2, 38], &[40, 1000]] {
        check(&[shape], &|t| ops::softmax_last_dim(&(&t[0] * 4.0)?), &|t| {
            candle_nn::ops::softmax(&(&t[0] * 4.0)?, D::Minus1)
        });
        check(&[shape], &|t| ops::swiglu(&(&t[0] * 4.0)?), &|t| candle_nn::ops::swiglu(&(&t[0] * 4.0)?));
    }
}

#[test]
fn rotary_embeddings() {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let pairs: [(Rope, Rope); 3] = [
        (rotary_emb::rope, candle_nn::rotary_emb::rope),
        (rotary_emb::rope_i, candle_nn::rotary_emb::rope_i),
        (rotary_emb::rope_thd, candle_nn::rotary_emb::rope_thd),
    ];
    for ((ours, theirs), table) in pairs.into_iter().flat_map(|pair| [(pair, &[9, 19][..]), (pair, &[2, 5, 19])]) {
        let (cos, sin) = (numbers(20, table), numbers(21, table));
        check(&[&[2, 5, 5, 38]], &|t| ours(&t[0], &cos.to_dtype(t[0].dtype())?, &sin.to_dtype(t[0].dtype())?), &|t| {
            theirs(&t[0], &cos, &sin)
        });
    }
    let (cos, sin) = (numbers(20, &[4, 3]), numbers(21, &[4, 3]));
    let flat = |t: &[Tensor]| rotary_emb::rope_thd(&t[0], &cos.to_dtype(DType::F32)?, &sin.to_dtype(DType::F32)?);
    check(&[&[2, 4, 18]], &flat, &|t| {
        candle_nn::rotary_emb::rope_thd(&t[0].reshape((2, 4, 3, 6))?, &cos, &sin)?.flatten_from(2)
    });
}

/// The sizes reach each edge of a tile, a panel and a block, and the path for single rows.
#[test]
fn linear_layers() {
    for (rows, inputs, outputs) in
        [(1, 1, 1), (2, 33, 5), (7, 9, 17), (13, 40, 49), (50, 401, 70), (100, 20, 450), (400, 8, 130)]
    {
        let ours = |t: &[Tensor]| Linear::new(t[1].clone(), Some(t[2].clone())).forward(&t[0]);
        check(&[&[rows, inputs], &[outputs, inputs], &[outputs]], &ours, &|t| affine(&t[0], &t[1], Some(&t[2])));
    }
    let turned = |t: &[Tensor]| Linear::new(t[1].t()?, None).forward(&t[0].transpose(0, 1)?);
    check(&[&[3, 4, 21], &[21, 70]], &turned, &|t| affine(&t[0].transpose(0, 1)?, &t[1].t()?, None));
}

#[test]
fn a_batch_of_no_rows_gives_gradients_of_zero() -> Result<()> {
    let weight = Var::from_tensor(&numbers(1, &[3, 4]).to_dtype(DType::F32)?)?;
    let output =
        Linear::new(weight.as_tensor().clone(), None).forward(&Tensor::zeros((0, 4), DType::F32, &Device::Cpu)?)?;
    assert_eq!((output.dims(), values(output.backward()?.get(&weight).unwrap())), (&[0, 3][..], vec![0.0; 12]));
    Ok(())
}

/// The layer `name` with an adapter of rank 3 whose scale is a half, from its three tensors.
fn adapted(name: &str, [weight, a, b]: &[Tensor; 3]) -> Result<Linear> {
    let all = [("weight", weight), ("lora_A.weight", a), ("lora_B.weight", b)]
        .map(|(it, tensor)| (format!("{name}.{it}"), tensor.clone()));
    let vb = VarBuilder::from_tensors(all.into(), weight.dtype(), &Device::Cpu);
    dist_nn::linear_no_bias(
        weight.dim(1)?,
        weight.dim(0)?,
        Lora::new(3, [name])?.with_alpha(1.5).adapt(vb.clone(), vb).pp(name),
    )
}

fn three(tensors: &[Tensor]) -> &[Tensor; 3] {
    tensors[..3].try_into().unwrap()
}

fn merged(t: &[Tensor]) -> Result<Tensor> {
    &t[0] + (t[2].matmul(&t[1])? * 0.5)?
}

#[test]
fn adapters_and_the_feed_forward_block() {
    let shapes: [&[usize]; 10] =
        [&[2, 7, 10], &[21, 10], &[3, 10], &[21, 3], &[21, 10], &[3, 10], &[21, 3], &[9, 21], &[3, 21], &[9, 3]];
    check(&shapes[..4], &|t| adapted("q", three(&t[1..]))?.forward(&t[0]), &|t| affine(&t[0], &merged(&t[1..])?, None));
    let block = |t: &[Tensor]| {
        SwiGlu::new(adapted("a", three(&t[1..]))?, adapted("b", three(&t[4..]))?, adapted("c", three(&t[7..]))?)
            .forward(&t[0])
    };
    check(&shapes, &block, &|t| {
        let (gate, up) = (affine(&t[0], &merged(&t[1..])?, None)?, affine(&t[0], &merged(&t[4..])?, None)?);
        affine(&(gate.silu()? * up)?, &merged(&t[7..])?, None)
    });
}

#[test]
fn an_adapter_starts_as_nothing_merges_into_its_weight_and_has_pefts_names() -> Result<()> {
    let weights: HashMap<_, _> = ["h.q_proj.weight", "h.aq_proj.weight"]
        .map(|it| (it.to_owned(), numbers(1, &[6, 4]).to_dtype(DType::F32).unwrap()))
        .into();
    let (lora, mut fresh, x) = (Lora::new(2, ["q_proj"])?, VarMap::new(), numbers(2, &[5, 4]).to_dtype(DType::F32)?);
    let pretrained = VarBuilder::from_tensors(weights.clone(), DType::F32, &Device::Cpu);
    let vb = lora.adapt(pretrained, VarBuilder::from_varmap(&fresh, DType::F32, &Device::Cpu));
    let (layer, _) =
        (dist_nn::linear_no_bias(4, 6, vb.pp("h.q_proj"))?, dist_nn::linear_no_bias(4, 6, vb.pp("h.aq_proj"))?);
    assert_close(&layer.forward(&x)?, &affine(&x, layer.weight(), None)?, 1e-6, "at the start");
    assert!(layer.forward(&x)?.backward()?.get(layer.weight()).is_none(), "a frozen weight has a gradient");

    fresh.set_one("h.q_proj.lora_B.weight", numbers(3, &[6, 2]).to_dtype(DType::F32)?)?;
    let mut all = weights.clone();
    all.extend(fresh.data().lock().unwrap().iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())));
    let folder = tempfile::tempdir()?;
    let save = |tensors: &HashMap<_, _>| lora.save(tensors, folder.path(), ("base", None));
    assert!(save(&all).is_err_and(|error| error.to_string().contains("`h.aq_proj.weight` is no part of an adapter")));
    save(&all.clone().into_iter().filter(|(name, _)| name.contains("lora")).collect())?;
    let saved = candle_core::safetensors::load(folder.path().join("adapter_model.safetensors"), &Device::Cpu)?;
    let mut names: Vec<_> = saved.into_keys().collect();
    names.sort();
    assert_eq!(names, ["base_model.model.h.q_proj.lora_A.weight", "base_model.model.h.q_proj.lora_B.weight"]);
    let merged = lora.merge(all)?;
    assert_eq!(merged.len(), 2);
    assert_close(&affine(&x, &merged["h.q_proj.weight"], None)?, &layer.forward(&x)?, 1e-5, "merged");
    assert_ne!(values(&merged["h.q_proj.weight"]), values(&weights["h.q_proj.weight"]));
    Ok(())
}

#[test]
fn the_cross_entropy_of_a_linear_layer() -> Result<()> {
    // The second has more logits than are held at a time.
    for (tokens, classes) in [(12, 37), (90, 300_000)] {
        let targets: Vec<_> =
            (0..tokens).map(|at| if at % 5 == 1 { IGNORED } else { (at * 7919 % classes) as u32 }).collect();
        let kept = Tensor::from_iter((0..tokens as u32).filter(|at| at % 5 != 1), &Device::Cpu)?;
        let all = Tensor::from_vec(targets, (2, tokens / 2), &Device::Cpu)?;
        let ours =
            |t: &[Tensor]| linear_cross_entropy(&t[0], &Linear::new(t[1].clone(), Some(t[2].clone())), &all)? * 3.0;
        let theirs = |t: &[Tensor]| {
            let logits = affine(&t[0].flatten_to(1)?.index_select(&kept, 0)?, &t[1], Some(&t[2]))?;
            candle_nn::loss::cross_entropy(&logits, &all.flatten_all()?.index_select(&kept, 0)?)? * 3.0
        };
        let shapes = [&[2, tokens / 2, 3][..], &[classes, 3], &[classes]];
        if classes < 100 {
            check(&shapes, &ours, &theirs);
            continue;
        }
        let vars = shapes
            .map(|shape| Var::from_tensor(&numbers(1, shape).to_dtype(DType::F32).unwrap()).unwrap().into_inner());
        let (ours, theirs) = (ours(&vars)?, theirs(&vars)?);
        assert_close(&ours, &theirs, 1e-3, "the loss");
        let (ours, theirs) = (ours.backward()?, theirs.backward()?);
        vars.iter().for_each(|var| assert_close(ours.get(var).unwrap(), theirs.get(var).unwrap(), 5e-3, var.dims()));
    }
    let (head, x) = (Linear::new(numbers(1, &[4, 3]), None), numbers(2, &[2, 3]));
    assert!(values(&linear_cross_entropy(&x, &head, &Tensor::new(&[IGNORED; 2], &Device::Cpu)?)?)[0].is_nan());
    let error = linear_cross_entropy(&x, &head, &Tensor::new(&[0u32, 4], &Device::Cpu)?).unwrap_err();
    assert!(error.to_string().contains("token 1 has the target 4, but there are only 4 classes"), "{error}");
    Ok(())
}

#[test]
fn dropout_follows_its_seed_and_drops_as_many_as_it_should() -> Result<()> {
    let seeded = |seed, x: &Tensor| {
        dist_nn::set_seed(seed);
        ops::dropout(x, 0.25)
    };
    check(&[&[30, 40]], &|t| seeded(1, &t[0]), &|t| seeded(1, &t[0]));
    let ones = Tensor::ones(100_000, DType::F32, &Device::Cpu)?;
    let (first, next, other) =
        (values(&seeded(1, &ones)?), values(&ops::dropout(&ones, 0.25)?), values(&seeded(2, &ones)?));
    assert!(first.iter().all(|x| *x == 0.0 || (x - 4.0 / 3.0).abs() < 1e-6));
    for (mask, expected) in [(&first, 0.25), (&next, 0.0625), (&other, 0.0625)] {
        let in_both = first.iter().zip(mask).filter(|pair| pair == &(&0.0, &0.0)).count();
        assert!((in_both as f64 / 1e5 - expected).abs() < 0.005, "{in_both}");
    }
    Ok(())
}

#[test]
fn an_embedding_adds_up_the_gradients_of_a_token_that_repeats() -> Result<()> {
    let tokens = Tensor::new(&[[4u32, 0, 4], [2, 4, 1]], &Device::Cpu)?;
    let reference = |t: &[Tensor]| candle_nn::Embedding::new(t[0].clone(), 3).forward(&tokens);
    check(&[&[6, 3]], &|t| dist_nn::Embedding::new(t[0].clone(), 3).forward(&tokens), &reference);
    Ok(())
}
