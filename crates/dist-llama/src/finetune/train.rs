//! One rank's training loop.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::DType;
use dist::ddp::candle::{AdamW, Ddp, Trainer, seeded};
use dist::ddp::{Checkpoints, DdpError, Next, Options, Sampler, Schedule, StopSignal};
use dist::nn::{Lora, Optimizer, ParamsAdamW, no_grad};
use dist::{Communicator, ReduceOp};

use super::export;
use super::network::{MicroBatch, Network, micro_batches};
use super::progress::Progress;
use crate::args::{Finetune, ScheduleName};
use crate::data::Examples;
use crate::files::{Folder, Weights};
use crate::model::{Config, LINEAR_LAYERS};

const EPOCHS: usize = 3;

pub(super) struct Job<'a> {
    args: &'a Finetune,
    pub(super) folder: Folder,
    examples: Examples,
    /// How many of the last examples are not trained on.
    pub(super) held_out: usize,
    steps: u64,
    lora: Option<Lora>,
}

impl<'a> Job<'a> {
    pub(super) fn new(args: &'a Finetune, folder: Folder, examples: Examples) -> Result<Self> {
        let len = examples.len;
        let held_out = args.held_out.unwrap_or(if args.in_order || len < 100 { 0 } else { (len / 20).min(64) });
        ensure!(held_out < len, "--held-out {held_out} leaves none of the {len} examples to train on");
        let is_one_checkpoint = args.checkpoint.as_ref().is_some_and(|it| it.join("manifest.json").exists());
        ensure!(!is_one_checkpoint, "--checkpoint takes the folder that holds the checkpoints, not one of them");
        let steps = args.steps.unwrap_or((EPOCHS * (len - held_out)).div_ceil(args.batch.get()) as u64);
        let lora = args.lora.map(|rank| Lora::new(rank.get(), LINEAR_LAYERS)).transpose()?;
        Ok(Self { args, folder, examples, held_out, steps, lora })
    }

    pub(super) fn run(&self, comm: &Communicator) -> Result<ExitCode> {
        let Err(error) = self.train(comm) else { return Ok(ExitCode::SUCCESS) };
        // Of an error that all ranks have, one tells.
        let is_everywhere = matches!(
            error.downcast_ref(),
            Some(DdpError::BadCheckpoint { .. } | DdpError::NonFiniteGradient { .. } | DdpError::Disagreement { .. })
        );
        let is_echo = matches!(error.downcast_ref(), Some(DdpError::OtherRank { .. }));
        if is_echo || (is_everywhere && comm.rank() > 0 && comm.membership().generation == 0) {
            return Ok(ExitCode::FAILURE);
        }
        let text = crate::describe(&error).replace("Checkpoints::restart_epoch", "--restart-epoch");
        Err(anyhow::anyhow!(if comm.world_size() > 1 { format!("rank {}: {text}", comm.job_rank()) } else { text }))
    }

    fn set_up(&self, comm: &Communicator) -> Result<(Trainer<AdamW, Sampler>, Network)> {
        let (args, seed) = (self.args, self.args.common.seed);
        if comm.membership().generation == 0 {
            let all = comm.all_gather_values(&self.examples.checksum)?;
            let other = all.iter().position(|checksum| *checksum != all[0]);
            ensure!(other.is_none(), "rank {} has read other examples than rank 0", other.unwrap_or(0));
        }
        // The tests hold this model's gradients to those of transformers, so no run needs to check them.
        let mut options = Options::default().fault_tolerant(true).check_gradients(false).skip_non_finite(true);
        options = options.strategy(args.strategy.into()).recompute(args.recompute);
        if args.max_grad_norm > 0.0 {
            options = options.max_grad_norm(args.max_grad_norm);
        }
        let (config, mut source) =
            (Config::read(&self.folder)?, Weights::open(&self.folder)?.source(args.common.dtype.into()));
        if let Some(lora) = &self.lora {
            (source, options) = (lora.adapt(source, seeded(seed, DType::F32)), options.train_only(Lora::PARAMETERS));
        }
        let (mut ddp, network) =
            Ddp::build(comm, source.clone(), options, |vb, units| Network::new(&config, vb, units))?;
        ddp.keep_source(source);

        let settings = ParamsAdamW { weight_decay: args.weight_decay, ..ParamsAdamW::default() };
        let optimizer = AdamW::new(ddp.parameters(), settings)?
            .without_decay(&ddp.parameters_where(|_, shape| shape.len() == 1))?;
        let (len, batch) = (self.examples.len - self.held_out, args.batch.get());
        let sampler = if args.in_order { Sampler::in_order(len, batch)? } else { Sampler::new(len, batch, seed)? };
        let mut trainer = Trainer::new(ddp, optimizer, sampler)?;
        if let Some(folder) = &args.checkpoint {
            let checkpoints = Checkpoints::new(comm, folder).keep_last(2).without_frozen(true);
            trainer = trainer.with_checkpoints(checkpoints.restart_epoch(args.restart_epoch), args.save_every)?;
        }
        Ok((trainer, network))
    }

    fn train(&self, comm: &Communicator) -> Result<()> {
        let (args, (mut trainer, network)) = (self.args, self.set_up(comm)?);
        let peak = args.lr.unwrap_or(if self.lora.is_some() { 5e-4 } else { 5e-5 });
        let schedule = match args.schedule {
            ScheduleName::Constant => Schedule::constant(peak).warmup(args.warmup),
            ScheduleName::Cosine => Schedule::cosine(peak, self.steps).warmup(args.warmup),
        };
        let (signal, mut exported) = (StopSignal::install()?.with_ctrl_c()?, Ok(false));
        let mut progress = Progress::start(trainer.ddp(), self.steps)?;
        // After a failure, the trainer runs this closure again on the ranks that are left.
        while let Some(step) = trainer.step(|ddp, optimizer, sampler| {
            let (is_done, is_stopped) = (ddp.steps() >= self.steps, signal.should_stop(ddp.comm())?);
            if self.held_out > 0 && !is_stopped && (is_done || ddp.steps().is_multiple_of(args.save_every)) {
                let loss = self.evaluate(ddp, &network)?;
                progress.held_out(ddp, loss);
            }
            if is_done || is_stopped {
                // Without a checkpoint, the export is all that can be kept of a run that is stopped.
                if let Some(target) = args.export.as_ref().filter(|_| is_done || args.checkpoint.is_none()) {
                    // Its failure must not cost the last checkpoint.
                    exported = match export::write(ddp, target, &self.folder, (&args.common, &self.lora)) {
                        Err(error) if error.transport_error().is_some() => return Err(error.into()),
                        other => other.map(|()| true),
                    };
                }
                return progress.measure_memory(ddp).map(|()| Next::Stop).map_err(Into::into);
            }
            optimizer.set_learning_rate(schedule.rate(ddp.steps()));
            let batches = self.read(sampler.next_batch(ddp.comm()))?;
            let tokens: usize = batches.iter().map(|batch| batch.inputs.len()).sum();
            progress.begin_step(ddp.comm().allreduce_scalar(tokens as u64, ReduceOp::Sum)?);
            for (number, batch) in (1..).zip(&batches) {
                let accumulate = if number == batches.len() { Ddp::accumulate_last } else { Ddp::accumulate };
                accumulate(ddp, &network.loss(batch)?, batch.weight)?;
            }
            Ok(Next::Step)
        })? {
            progress.end_step(trainer.ddp(), &step);
        }
        progress.finish(&trainer, args, exported?)
    }

    fn read(&self, indices: impl IntoIterator<Item = usize>) -> std::io::Result<Vec<MicroBatch>> {
        let examples = indices.into_iter().map(|index| self.examples.get(index)).collect::<Result<Vec<_>, _>>()?;
        Ok(micro_batches(&examples, self.args.micro_batch_tokens))
    }

    /// The loss on the examples that are held out. Collective.
    fn evaluate(&self, ddp: &mut Ddp, network: &Network) -> Result<f64, Box<dyn std::error::Error + Send + Sync>> {
        let (first, mut sum, mut weight) = (self.examples.len - self.held_out, 0.0, 0);
        for own in Sampler::evaluation(ddp.comm(), self.held_out, self.args.batch.get())? {
            for batch in self.read(own.map(|at| first + at))? {
                sum += f64::from(no_grad(|| network.loss(&batch))?.to_scalar::<f32>()?) * batch.weight as f64;
                weight += batch.weight;
            }
        }
        Ok(ddp.weighted_mean(sum / weight as f64, weight)?)
    }
}
