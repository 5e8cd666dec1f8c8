//! What a trainer adds for candle: units, shares that change their length, the learning rate and batch norm.

use candle_core::{DType, Module, Tensor};
use candle_nn::Optimizer;
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, SyncBatchNorm, Trainer, seeded};
use dist_ddp::{Checkpoints, Next, Options, Strategy};
use dist_transport::testing::Simulation;

use crate::common::*;

const ROWS: usize = 14;

/// Trains on six batches. Until a joiner has come, the ranks take empty steps after the third.
fn train(comm: &Communicator, options: Options, folder: &std::path::Path, story: Story) -> Result<Option<Ending>> {
    let source = seeded(comm.job_rank() as u64, DType::F32);
    let (ddp, (net, norm)) = Ddp::build(comm, source, options.fault_tolerant(true), |vb, units| {
        let (net, comm) = (Net::new(vb.clone(), Some(units))?, comm.clone());
        Ok((net, units.wrap(vb.pp("norm"), move |vb| SyncBatchNorm::new(&comm, 5, Default::default(), vb))?))
    })?;
    let optimizer = AdamW::new(ddp.parameters(), ADAM)?.without_decay(&ddp.parameters_where(|_, s| s.len() == 1))?;
    let mut trainer = Trainer::new(ddp, optimizer, 0)?.with_checkpoints(Checkpoints::new(comm, folder), 2)?;
    let mut weights = None;
    while let Some(step) = trainer.step(|ddp, optimizer, batches: &mut u64| {
        if story == Story::Join && *batches == 3 && ddp.comm().world_size() < 5 {
            return Ok(Next::Step);
        }
        if *batches == 6 {
            ddp.check_replicas()?;
            weights = Some(ddp.weights()?);
            return Ok(Next::Stop);
        }
        *batches += 1;
        // This schedule has a memory, which a joiner and a checkpoint must have too.
        optimizer.set_learning_rate(0.8 * optimizer.learning_rate());
        let rows = ddp.comm().share(ROWS);
        let input = random(*batches, "input", &[ROWS, 5])?.narrow(0, rows.start, rows.len())?;
        let extra = |x: &Tensor| (norm.forward_t(x, true)? - x.sqr()?)?.sqr()?.mean_all();
        let loss = (net.loss(*batches, rows.clone())? + extra.forward(&input)?)?;
        if story == Story::Vanish && *batches == 4 && comm.job_rank() == 0 {
            return Err("gone between the forward and the backward pass".into());
        }
        ddp.accumulate_last(&loss, rows.len())?;
        Ok(Next::Step)
    })? {
        assert!(step.weight == ROWS as u64 || step.skipped);
        if story == Story::Leave && *trainer.state() == 2 && comm.job_rank() == 1 {
            trainer.leave();
        }
    }
    Ok(weights.map(|weights| (weights, trainer.ranks_lost().to_vec(), trainer.steps_lost())))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Story {
    Unbroken,
    Vanish,
    Leave,
    Join,
}

/// The weights, the ranks lost and the steps lost.
type Ending = (Weights, Vec<usize>, u64);

fn endings(ranks: usize, strategy: Strategy, story: Story) -> Vec<Ending> {
    let (folder, simulation) = (tempfile::tempdir().unwrap(), Simulation::new(ranks));
    let simulation = if story == Story::Join { simulation.join(2, 300..301) } else { simulation };
    let outcomes = simulation.run(|backend| train(&Communicator::new(backend), under(strategy), folder.path(), story));
    let outcomes = outcomes.into_iter().skip(usize::from(story == Story::Vanish));
    outcomes.filter_map(|outcome| outcome.unwrap_or_else(|error| panic!("{strategy:?} {story:?}: {error}"))).collect()
}

#[test]
fn a_model_of_units_ends_as_if_no_rank_had_vanished_left_or_joined() {
    let (expected, ..) = endings(1, Strategy::NoShard, Story::Unbroken).remove(0);
    for strategy in strategies(4) {
        let has_copies = matches!(strategy, Strategy::NoShard | Strategy::HybridShard { .. });
        let cases =
            [(Story::Vanish, 3, &[0][..], u64::from(!has_copies)), (Story::Leave, 3, &[], 0), (Story::Join, 5, &[], 0)];
        for (story, ranks, ranks_lost, steps_lost) in cases {
            let endings = endings(4, strategy, story);
            assert_eq!(endings.len(), ranks, "{strategy:?} {story:?}");
            for (weights, found_ranks, found_steps) in endings {
                assert_close(&weights, &expected, 2e-5, (strategy, story));
                assert_eq!((&found_ranks[..], found_steps), (ranks_lost, steps_lost), "{strategy:?} {story:?}");
            }
        }
    }
}

#[test]
fn a_step_that_is_done_again_starts_from_the_same_learning_rate_also_for_candles_sgd() {
    let outcomes = Simulation::new(4).run(|backend| -> Result<_> {
        let comm = Communicator::new(backend);
        let varmap = varmap_of(&[("w".into(), Tensor::zeros(5, DType::F32, &candle_core::Device::Cpu)?)].into())?;
        let options = Options::default().strategy(Strategy::HybridShard { group_size: 2 }).fault_tolerant(true);
        let (ddp, w) = (Ddp::with_options(&comm, &varmap, options)?, varmap.all_vars().remove(0));
        let optimizer = candle_nn::SGD::new(ddp.parameters(), 16.0)?;
        let mut trainer = Trainer::new(ddp, optimizer, ())?;
        while let Some(_step) = trainer.step(|ddp, optimizer, ()| {
            optimizer.set_learning_rate(optimizer.learning_rate() / 2.0);
            match (ddp.steps(), comm.job_rank()) {
                (1, 3) => return Err("gone".into()),
                (3, _) => return Ok(Next::Stop),
                _ => ddp.accumulate_last(&w.sum_all()?, 1)?,
            }
            assert_says(ddp.accumulate(&w.sum_all()?, 1), "its last micro-batch");
            Ok(Next::Step)
        })? {}
        Ok(numbers(&w))
    });
    outcomes.into_iter().take(3).for_each(|weights| assert_eq!(weights.unwrap(), [-14.0; 5]));
}
