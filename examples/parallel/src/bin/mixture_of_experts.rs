//! A mixture of experts, of which each tensor rank holds some. Tokens travel to their expert and back, and their
//! gradients the other way.
//!
//! `distrun -n 6 mixture_of_experts 3` trains two copies, each on three ranks.

use candle_core::{DType, Device, Module, Result, Tensor};
use dist::ddp::candle::{AdamW, Ddp, seeded};
use dist::ddp::{Options, Sampler};
use dist::nn::{Init, Linear, Optimizer, ParamsAdamW, VarBuilder};
use dist::parallel::TensorGroup;
use dist::{Communicator, share};

const WIDTH: usize = 4;
const EXPERTS: usize = 5;

struct Mixture {
    group: TensorGroup,
    router: Linear,
    /// This rank's experts, each a matrix.
    experts: Tensor,
}

impl Mixture {
    fn new(group: TensorGroup, vb: VarBuilder) -> Result<Self> {
        let init = Init::Randn { mean: 0.0, stdev: 0.5 };
        let experts = group.parts(vb.clone(), 0).get_with_hints((EXPERTS, WIDTH, WIDTH), "experts", init)?;
        Ok(Self { router: dist::nn::linear(WIDTH, EXPERTS, vb.pp("router"))?, experts, group })
    }

    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let (group, scores) = (&self.group, dist::nn::ops::softmax_last_dim(&self.router.forward(tokens)?)?);
        let chosen = scores.argmax_keepdim(1)?;

        // Each rank sends its share of the tokens, sorted by expert.
        let own: Vec<u32> = group.split(&chosen, 0)?.flatten_all()?.to_vec1()?;
        let order = Tensor::new(&own[..], &Device::Cpu)?.arg_sort_last_dim(true)?;
        let count =
            |rank| own.iter().filter(|it| share(EXPERTS, rank, group.size()).contains(&(**it as usize))).count();
        let counts: Vec<_> = (0..group.size()).map(count).collect();
        let send = |whole: &Tensor| group.all_to_all(&group.split(whole, 0)?.index_select(&order, 0)?, &counts);
        let ((arrived, senders), (experts, _)) = (send(tokens)?, send(&chosen)?);

        let experts = (experts.flatten_all()?.to_dtype(DType::I64)? - group.share(EXPERTS).start as f64)?;
        let results = self.experts.index_select(&experts, 0)?.broadcast_mul(&arrived.unsqueeze(1)?)?.sum(2)?;
        let results = group.all_to_all(&results, &senders)?.0.index_select(&order.arg_sort_last_dim(true)?, 0)?;
        group.gather(&results, 0)?.broadcast_mul(&scores.gather(&chosen, 1)?)
    }
}

/// Each step's loss.
fn train(comm: &Communicator, tensor: usize) -> dist::ddp::Result<Vec<f64>> {
    let (source, options) = (seeded(0, DType::F32), Options::default().tensor(tensor));
    let (mut ddp, model) = Ddp::build(comm, source, options, |vb, units| Mixture::new(TensorGroup::of(units), vb))?;
    let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 0.03, ..Default::default() })?;
    let (mut sampler, mut losses) = (Sampler::new(1000, 64, 0)?, Vec::new());
    for _ in 0..40 {
        let examples = sampler.next_batch(comm);
        let values = examples.iter().flat_map(|example| (1..=WIDTH).map(move |at| ((example * at * at) as f32).sin()));
        let tokens = Tensor::from_iter(values, &Device::Cpu)?.reshape(((), WIDTH))?;
        let loss = dist::nn::loss::mse(&model.forward(&tokens)?, &tokens.abs()?)?;
        losses.push(ddp.step(&mut optimizer, &loss, examples.len())?.loss);
    }
    Ok(losses)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let losses = train(&dist::init()?, std::env::args().nth(1).map_or(Ok(1), |text| text.parse())?)?;
    println!("the loss has gone from {:.4} to {:.4}", losses[0], losses[losses.len() - 1]);
    Ok(())
}

#[test]
fn six_ranks_learn_as_one_does() {
    let run =
        |ranks, tensor| dist::testing::Simulation::new(ranks).run(|it| train(&Communicator::new(it), tensor).unwrap());
    let (one, six) = (run(1, 1).remove(0), run(6, 3).remove(5));
    assert!(one[39] < 0.6 * one[0] && one.iter().zip(&six).all(|(a, b)| (a - b).abs() < 1e-4), "{one:?} {six:?}");
}
