//! A small network, its data, and the single process to compare with.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use candle_core::{DType, Module, Tensor, Var};
use candle_nn::{Init, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Units, seeded};
use dist_ddp::{Options, Strategy};
use dist_transport::testing::Simulation;

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
pub(crate) type Weights = HashMap<String, Tensor>;

pub(crate) const ADAM: ParamsAdamW = ParamsAdamW { lr: 0.01, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.1 };

/// Runs `rank` on simulated ranks, none of which may fail.
pub(crate) fn on_ranks<T: Send>(ranks: usize, rank: impl Fn(&Communicator) -> Result<T> + Sync) -> Vec<T> {
    // Not generic, so that the simulator is compiled once and not for each test.
    fn simulate(ranks: usize, rank: &(dyn Fn(&Communicator) + Sync)) {
        Simulation::new(ranks).run(|backend| rank(&Communicator::new(backend)));
    }
    let outcomes: Vec<_> = (0..ranks).map(|_| Mutex::new(None)).collect();
    simulate(ranks, &|comm| {
        let outcome = rank(comm).unwrap_or_else(|error| panic!("{error}"));
        *outcomes[comm.rank()].lock().unwrap() = Some(outcome);
    });
    outcomes.into_iter().map(|outcome| outcome.into_inner().unwrap().unwrap()).collect()
}

/// Every strategy, the hybrid one with the smallest groups of several ranks.
pub(crate) fn strategies(ranks: usize) -> [Strategy; 4] {
    let group_size = (2..ranks).find(|&size| ranks.is_multiple_of(size)).unwrap_or(ranks);
    [Strategy::NoShard, Strategy::ShardGradOp, Strategy::FullShard, Strategy::HybridShard { group_size }]
}

pub(crate) fn under(strategy: Strategy) -> Options {
    // Small enough to give both lone tensors and buckets of several.
    Options::default().strategy(strategy).bucket_bytes(180)
}

pub(crate) fn random(seed: u64, name: &str, shape: &[usize]) -> Result<Tensor> {
    Ok(seeded(seed, DType::F32).get_with_hints(shape, name, Init::Uniform { lo: -1.0, up: 1.0 })?)
}

pub(crate) struct Layer(pub(crate) Linear);

impl Layer {
    pub(crate) fn new(inputs: usize, outputs: usize, vb: VarBuilder) -> candle_core::Result<Self> {
        candle_nn::linear(inputs, outputs, vb).map(Self)
    }
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.apply(&self.0)?.tanh()
    }
}

/// Three layers that may be units, one of them with a way around it, and a head that is in none.
///
/// Few of its tensors divide evenly, and the head's bias is shorter than some worlds.
pub(crate) struct Net {
    layers: Vec<Box<dyn Module>>,
    head: Linear,
}

impl Net {
    pub(crate) fn new(vb: VarBuilder, units: Option<&Units>) -> candle_core::Result<Self> {
        let layer = |(name, inputs, outputs)| -> candle_core::Result<Box<dyn Module>> {
            Ok(match units {
                Some(units) => Box::new(units.wrap(vb.pp(name), move |vb| Layer::new(inputs, outputs, vb))?),
                None => Box::new(Layer::new(inputs, outputs, vb.pp(name))?),
            })
        };
        let layers =
            [("a", 5, 7), ("b", 7, 7), ("c", 7, 12)].into_iter().map(layer).collect::<candle_core::Result<_>>()?;
        Ok(Self { layers, head: candle_nn::linear(12, 3, vb.pp("head"))? })
    }

    /// The loss on some of the rows of batch number `batch`.
    pub(crate) fn loss(&self, batch: u64, rows: Range<usize>) -> Result<Tensor> {
        self.loss_with(batch, rows, true)
    }

    pub(crate) fn loss_with(&self, batch: u64, rows: Range<usize>, use_b: bool) -> Result<Tensor> {
        let input = random(batch, "input", &[rows.end, 5])?.narrow(0, rows.start, rows.len())?;
        let mut x = self.layers[0].forward(&input)?;
        if use_b {
            x = (self.layers[1].forward(&x)? + x)?;
        }
        let output = self.layers[2].forward(&x)?.apply(&self.head)?;
        Ok(candle_nn::loss::mse(&output, &(input.narrow(1, 0, 3)? * input.narrow(1, 2, 3)?)?)?)
    }
}

/// One rank's training run of a [`Net`]. Only rank 0's source has the weights that [`Alone`] starts from.
pub(crate) struct Run {
    pub(crate) comm: Communicator,
    pub(crate) ddp: Ddp,
    pub(crate) net: Net,
    pub(crate) optimizer: AdamW,
}

impl Run {
    pub(crate) fn new(comm: &Communicator, options: Options) -> Result<Self> {
        let source = seeded(comm.rank() as u64, DType::F32);
        let (ddp, net) = Ddp::build(comm, source, options, |vb, units| Net::new(vb, Some(units)))?;
        Ok(Self { comm: comm.clone(), optimizer: AdamW::new(ddp.parameters(), ADAM)?, ddp, net })
    }

    /// Trains until step `last`, on this rank's share of batches of 14 rows.
    pub(crate) fn train_to(&mut self, last: u64) -> Result {
        while self.ddp.steps() < last {
            let rows = self.comm.share(14);
            self.ddp.step(&mut self.optimizer, &self.net.loss(self.ddp.steps(), rows.clone())?, rows.len())?;
        }
        Ok(())
    }
}

/// A [`Net`] trained by candle alone, with candle's optimizer.
pub(crate) struct Alone {
    pub(crate) varmap: VarMap,
    pub(crate) net: Net,
    pub(crate) optimizer: candle_nn::AdamW,
}

impl Alone {
    pub(crate) fn new() -> Result<Self> {
        let first = on_ranks(1, |comm| Ok(Run::new(comm, Options::default())?.ddp.weights()?)).remove(0);
        let varmap = varmap_of(&first)?;
        let net = Net::new(VarBuilder::from_varmap(&varmap, DType::F32, &candle_core::Device::Cpu), None)?;
        Ok(Self { optimizer: candle_nn::AdamW::new(varmap.all_vars(), ADAM)?, varmap, net })
    }

    /// What [`Run::train_to`] must arrive at.
    pub(crate) fn after(steps: u64) -> Result<Weights> {
        let mut alone = Self::new()?;
        for step in 0..steps {
            alone.optimizer.backward_step(&alone.net.loss(step, 0..14)?)?;
        }
        Ok(weights_of(&alone.varmap))
    }
}

pub(crate) fn varmap_of(weights: &Weights) -> Result<VarMap> {
    let varmap = VarMap::new();
    for (name, tensor) in weights {
        varmap.data().lock().unwrap().insert(name.clone(), Var::from_tensor(&tensor.detach())?);
    }
    Ok(varmap)
}

pub(crate) fn weights_of(varmap: &VarMap) -> Weights {
    varmap.data().lock().unwrap().iter().map(|(name, var)| (name.clone(), var.detach().copy().unwrap())).collect()
}

pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).and_then(|tensor| tensor.flatten_all()?.to_vec1()).unwrap()
}

/// Fails unless both have the same tensors, to within `tolerance`.
#[track_caller]
pub(crate) fn assert_close(found: &Weights, expected: &Weights, tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{case:?}");
    for (name, expected) in expected {
        assert_eq!(
            (found[name].shape(), found[name].dtype()),
            (expected.shape(), expected.dtype()),
            "{name}, {case:?}"
        );
        for (found, expected) in numbers(&found[name]).into_iter().zip(numbers(expected)) {
            assert!((found - expected).abs() <= tolerance, "`{name}` has {found} for {expected}, {case:?}");
        }
    }
}

/// The text of an error that must have happened.
#[track_caller]
pub(crate) fn message<T, E: ToString>(result: std::result::Result<T, E>) -> String {
    result.err().expect("it should have failed").to_string()
}

#[track_caller]
pub(crate) fn assert_says<T, E: ToString>(result: std::result::Result<T, E>, expected: &str) {
    let message = message(result);
    assert!(message.contains(expected), "`{message}` does not say `{expected}`");
}

pub(crate) fn bytes_sent(comm: &Communicator) -> u64 {
    comm.backend().counters().bytes_sent
}

pub(crate) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}
