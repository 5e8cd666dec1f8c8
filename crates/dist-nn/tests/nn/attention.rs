use candle_core::{D, DType, Device, Result, Tensor};
use dist_nn::{Attention, ops};

use crate::common::*;

/// Attention written out one head at a time, where `sees(sequence, query, key)` is the mask.
fn plainly(t: &[Tensor], width: usize, sees: &dyn Fn(usize, usize, usize) -> bool) -> Result<Tensor> {
    let ((batch, queries, all), keys) = (t[0].dims3()?, t[1].dim(1)?);
    let (heads, key_heads) = (all / width, t[1].dim(2)? / width);
    let mask =
        (0..batch * queries * keys).map(|at| f64::from(sees(at / keys / queries, at / keys % queries, at % keys)));
    let (mask, value_width) =
        (Tensor::from_vec(mask.collect(), (batch, queries, keys), &Device::Cpu)?, t[2].dim(2)? / key_heads);
    let head = |head: usize| {
        let (shared, part) =
            (head / (heads / key_heads), |it: &Tensor, at, width| it.narrow(2, at * width, width)?.contiguous());
        let scores = (part(&t[0], head, width)?.matmul(&part(&t[1], shared, width)?.t()?)? / (width as f64).sqrt())?;
        let powers = (scores.exp()? * &mask)?;
        powers.broadcast_div(&(powers.sum_keepdim(D::Minus1)? + 1e-300)?)?.matmul(&part(&t[2], shared, value_width)?)
    };
    Tensor::cat(&(0..heads).map(head).collect::<Result<Vec<_>>>()?, 2)
}

fn check_mask(
    batch: usize,
    (queries, keys): (usize, usize),
    attention: Attention,
    sees: &dyn Fn(usize, usize, usize) -> bool,
) {
    let shapes = [&[batch, queries, 6 * 5][..], &[batch, keys, 2 * 5], &[batch, keys, 2 * 7]];
    check(&shapes, &|t| attention.forward(&t[0], &t[1], &t[2]), &|t| plainly(t, 5, sees));
}

#[test]
fn every_mask_with_grouped_heads_and_several_blocks() -> Result<()> {
    let new = || Attention::new(5);
    check_mask(2, (7, 11), new(), &|_, _, _| true);
    check_mask(1, (130, 130), new().causal(true), &|_, query, key| key <= query);
    check_mask(1, (200, 200), new().sliding_window(17), &|_, query, key| key <= query && key + 17 > query);
    check_mask(2, (1, 9), new().sliding_window(4), &|_, _, key| key >= 5);
    check_mask(1, (5, 3), new().causal(true), &|_, query, key| key + 2 <= query);

    let mask = [[1u8, 1, 1, 0, 0], [0, 0, 1, 1, 1]];
    let padded = new().causal(true).padding(&Tensor::new(&mask, &Device::Cpu)?)?;
    check_mask(2, (5, 5), padded, &|sequence, query, key| key <= query && mask[sequence][key] == 1);

    let start = |token| [0, 3, 4].into_iter().rfind(|start| *start <= token);
    check_mask(1, (110, 110), new().causal(true).packed(&[3, 1, 0, 106]), &|_, query, key| {
        key <= query && start(key) == start(query)
    });
    Ok(())
}

#[test]
fn sdpa_takes_any_mask_and_a_cap() {
    let shapes: [&[usize]; 3] = [&[2, 4, 6, 8], &[2, 4, 9, 8], &[2, 4, 9, 8]];
    for (mask, cap) in [(numbers(9, &[4, 6, 9]), 1.0), (numbers(9, &[2, 1, 6, 1]), 1.0), (numbers(9, &[9]), 0.5)] {
        let ours = |t: &[Tensor]| ops::sdpa(&t[0], &t[1], &t[2], Some(&mask.to_dtype(t[0].dtype())?), false, 0.25, cap);
        let theirs = |t: &[Tensor]| {
            let scores = (t[0].matmul(&t[1].t()?)? * 0.25)?;
            let scores = if cap == 1.0 { scores } else { ((scores * 2.0)?.tanh()? * 0.5)? };
            candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?.matmul(&t[2])
        };
        check(&shapes, &ours, &theirs);
    }
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    let of = |tokens, width| Tensor::zeros((1, tokens, width), DType::F32, &Device::Cpu);
    let cases = [
        (Attention::new(4), 12, 8, "do not fit"),
        (Attention::new(0), 8, 8, "do not fit"),
        (Attention::new(4).packed(&[2, 2]), 8, 8, "of 4 tokens"),
    ];
    for (attention, queries, keys, expected) in cases {
        let error = attention.forward(&of(3, queries)?, &of(3, keys)?, &of(3, keys)?).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    Ok(())
}
