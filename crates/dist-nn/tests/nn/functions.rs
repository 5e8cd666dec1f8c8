use candle_core::{DType, Result, Tensor, Var};
use dist_nn::autograd::{Output, function};

use crate::common::*;

/// The product of all inputs, their sum, and which of the first one's elements are positive.
fn three_results(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let plain: Vec<_> = inputs.iter().map(Tensor::detach).collect();
    let product_without = |left_out: usize, all: &[Tensor]| {
        all.iter()
            .enumerate()
            .filter(|(at, _)| *at != left_out)
            .try_fold(all[0].ones_like()?, |product, (_, it)| product * it)
    };
    let sum = plain.iter().try_fold(plain[0].zeros_like()?, |sum, it| sum + it)?;
    let outputs = vec![
        Output::Owned(product_without(usize::MAX, &plain)?),
        Output::Shared(sum),
        Output::Owned(plain[0].gt(0.0)?),
    ];
    function(&inputs.iter().collect::<Vec<_>>(), outputs, move |gradients| {
        let or_zeros = |at: usize| gradients[at].as_ref().map_or(plain[0].zeros_like(), |it| Ok(it.gradient.clone()));
        (0..plain.len()).map(|at| Ok(Some(((product_without(at, &plain)? * or_zeros(0)?)? + or_zeros(1)?)?))).collect()
    })
}

#[test]
fn a_function_may_have_any_number_of_inputs_and_results_of_which_some_are_unused() {
    for count in [1, 2, 5] {
        let shapes = vec![&[2, 3][..]; count];
        let product = |t: &[Tensor]| t[1..].iter().try_fold(t[0].clone(), |product, it| product * it);
        let both = |t: &[Tensor]| three_results(t).and_then(|it| &it[0] - it[1].sin()?);
        check(&shapes, &|t| Ok(three_results(t)?.remove(0)), &product);
        check(&shapes, &both, &|t| product(t)? - Tensor::stack(t, 0)?.sum(0)?.sin()?);
    }
}

#[test]
fn without_gradients_nothing_is_recorded() -> Result<()> {
    let weight = Var::from_tensor(&numbers(1, &[3]).to_dtype(DType::F32)?)?;
    let norm = || dist_nn::ops::rms_norm(&weight, &weight, 1e-5);
    assert!(!dist_nn::no_grad(norm)?.track_op() && norm()?.track_op());
    Ok(())
}
