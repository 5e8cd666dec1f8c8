//! One rank's training loop.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::DType;
use dist::ddp::candle::{AdamW, Ddp, Trainer, seeded};
use dist::ddp::{Checkpoints, DdpError, Next, Options, Sampler, Schedule, StopSignal};
use dist::nn::{Lora, Optimizer, ParamsAdamW};
use dist::parallel::Pipeline;
use dist::{Communicator, ReduceOp};

use super::export;
use super::network::{MicroBatch, Network, micro_batches};
use super::progress::Progress;
use super::state::{CannotResume, State};
use crate::args::{Finetune, PipelineSchedule, ScheduleName};
use crate::data::Examples;
use crate::files::{Folder, WEIGHTS};
use crate::model::{Config, LINEAR_LAYERS};

const EPOCHS: usize = 3;
/// With so many micro-batches for each of its ranks, a pipeline is idle for less than a fifth of its time.
const MICRO_BATCHES_A_RANK: usize = 4;

pub(super) struct Job<'a> {
    args: &'a Finetune,
    pub(super) folder: Folder,
    examples: Examples,
    /// How many of the last examples are not trained on.
    pub(super) held_out: usize,
    /// How many the examples get unless `--steps` says otherwise.
    default_steps: u64,
    lora: Option<Lora>,
}

impl<'a> Job<'a> {
    pub(super) fn new(args: &'a Finetune, folder: Folder, examples: Examples) -> Result<Self> {
        let len = examples.len;
        let held_out = args.held_out.unwrap_or(if args.in_order || len < 100 { 0 } else { (len / 20).min(64) });
        ensure!(held_out < len, "--held-out {held_out} leaves none of the {len} examples to train on");
        let is_one_checkpoint = args.checkpoint.as_ref().is_some_and(|it| it.join("manifest.json").exists());
        ensure!(!is_one_checkpoint, "--checkpoint takes the folder that holds the checkpoints, not one of them");
        let default_steps = (EPOCHS * (len - held_out)).div_ceil(args.batch.get()) as u64;
        let lora = args.lora.map(|rank| Lora::new(rank.get(), LINEAR_LAYERS)).transpose()?;
        Ok(Self { args, folder, examples, held_out, default_steps, lora })
    }

    pub(super) fn run(&self, comm: &Communicator) -> Result<ExitCode> {
        let Err(error) = self.train(comm) else { return Ok(ExitCode::SUCCESS) };
        // Of an error that all ranks have, one tells.
        let is_everywhere = error.is::<CannotResume>()
            || matches!(
                error.downcast_ref(),
                Some(
                    DdpError::BadCheckpoint { .. } | DdpError::NonFiniteGradient { .. } | DdpError::Disagreement { .. }
                )
            );
        let is_echo = matches!(error.downcast_ref(), Some(DdpError::OtherRank { .. }));
        if is_echo || (is_everywhere && comm.rank() > 0 && comm.membership().generation == 0) {
            return Ok(ExitCode::FAILURE);
        }
        let text = crate::describe(&error).replace("Checkpoints::restart_epoch", "--restart-epoch");
        Err(anyhow::anyhow!(if comm.world_size() > 1 { format!("rank {}: {text}", comm.job_rank()) } else { text }))
    }

    fn last_step(&self, state: &State) -> u64 {
        self.args.steps.unwrap_or(state.first_step + self.default_steps)
    }

    /// The state of a run that has no checkpoint yet.
    fn first_state(&self) -> Result<State> {
        let (args, len) = (self.args, self.examples.len - self.held_out);
        let sampler = match args.in_order {
            true => Sampler::in_order(len, args.batch.get())?,
            false => Sampler::new(len, args.batch.get(), args.common.seed)?,
        };
        let model = self.folder.fingerprint()?;
        Ok(State { sampler, model, data: self.examples.checksum, first_step: 0 })
    }

    /// Gives the last step of a run that goes on from `saved`, after `done` steps.
    fn check_resume(&self, mut saved: State, own: &State, done: u64) -> Result<u64, CannotResume> {
        let has_other_data = saved.data != own.data;
        if saved.model != own.model {
            return Err(CannotResume::Model);
        } else if has_other_data && !self.args.restart_epoch {
            return Err(CannotResume::Data);
        }
        saved.follow(own, done);
        let last = self.last_step(&saved);
        if done + u64::from(has_other_data) > last { Err(CannotResume::Steps { done, last }) } else { Ok(last) }
    }

    fn set_up(&self, comm: &Communicator, state: State) -> Result<(Trainer<AdamW, State>, Network)> {
        let (args, seed) = (self.args, self.args.common.seed);
        if comm.membership().generation == 0 {
            // After a loss, making the model regroups.
            let all = match comm.all_gather_values(&self.examples.checksum) {
                Err(error) if error.is_survivable() => Vec::new(),
                all => all?,
            };
            let other = all.iter().position(|checksum| *checksum != all[0]);
            ensure!(other.is_none(), "rank {} has read other examples than rank 0", other.unwrap_or(0));
        }
        // The tests hold this model's gradients to those of transformers, so no run needs to check them.
        let mut options = Options::default().fault_tolerant(true).check_gradients(false).skip_non_finite(true);
        options = options.strategy(args.layout.strategy.into()).recompute(args.recompute);
        options = options.tensor(args.layout.tensor.get()).pipeline(args.layout.pipeline.get());
        if args.max_grad_norm > 0.0 {
            options = options.max_grad_norm(args.max_grad_norm);
        }
        let config = Config::read(&self.folder)?;
        let mut source = self.folder.weights()?.source(args.common.dtype.into()).set_device(args.device.open(comm)?);
        if let Some(lora) = &self.lora {
            (source, options) = (lora.adapt(source, seeded(seed, DType::F32)), options.train_only(Lora::PARAMETERS));
        }
        let (mut ddp, network) = Ddp::build(comm, source.clone(), options, |vb, units| {
            Network::new(&config, args.layout.pipeline.get() * args.chunks(), vb, units)
        })?;
        ddp.keep_source(source);

        let settings = ParamsAdamW { weight_decay: args.weight_decay, ..ParamsAdamW::default() };
        let optimizer = AdamW::new(ddp.parameters(), settings)?
            .without_decay(&ddp.parameters_where(|_, shape| shape.len() == 1))?;
        let mut trainer = Trainer::new(ddp, optimizer, state)?;
        if let Some(folder) = &args.checkpoint {
            let checkpoints = Checkpoints::new(comm, folder).keep_last(2).without_frozen(true);
            trainer = trainer.with_checkpoints(checkpoints.restart_epoch(args.restart_epoch), args.save_every)?;
        }
        Ok((trainer, network))
    }

    fn train(&self, comm: &Communicator) -> Result<()> {
        let (args, own) = (self.args, self.first_state()?);
        let (mut trainer, network) = self.set_up(comm, own.clone())?;
        let last_step = self.check_resume(trainer.state().clone(), &own, trainer.ddp().steps())?;
        let (signal, mut exported) = (StopSignal::install()?.with_ctrl_c()?, Ok(None));
        let mut progress = Progress::start(trainer.ddp(), last_step)?;
        // After a failure, the trainer runs this closure again on the ranks that are left.
        while let Some(step) = trainer.step(|ddp, optimizer, state| {
            state.follow(&own, ddp.steps());
            // A rank that has joined learns it only here.
            progress.last_step = self.last_step(state);
            let (is_done, is_stopped) = (ddp.steps() >= progress.last_step, signal.should_stop(ddp.comm())?);
            if self.held_out > 0 && !is_stopped && (is_done || ddp.steps().is_multiple_of(args.save_every)) {
                let loss = self.evaluate(ddp, &network)?;
                progress.held_out(ddp, loss);
            }
            if is_done || is_stopped {
                // Without a checkpoint, the export is all that can be kept of a run that is stopped.
                if let Some(target) = args.export.as_ref().filter(|_| is_done || args.checkpoint.is_none()) {
                    let is_taken =
                        ddp.comm().allreduce_scalar(u8::from(target.join(WEIGHTS).exists()), ReduceOp::Max)?;
                    // A run that was broken off does not replace one that has ended.
                    let target = match !is_done && is_taken == 1 {
                        true => target.join(format!("step-{}", ddp.steps())),
                        false => target.clone(),
                    };
                    // Its failure must not cost the last checkpoint.
                    let settings = (&args.common, &self.lora);
                    exported = match export::write(ddp, &target, &self.folder, settings, self.examples.turn_end) {
                        Err(error) if error.transport_error().is_some() => return Err(error.into()),
                        other => other.map(|()| Some(target)),
                    };
                }
                return progress.measure_memory(ddp).map(|()| Next::Stop).map_err(Into::into);
            }
            optimizer.set_learning_rate(self.schedule(state).rate(ddp.steps() - state.first_step));
            let batches = self.read(state.sampler.next_batch(ddp.comm()))?;
            let tokens: usize = batches.iter().map(|(batch, _)| batch.inputs.len()).sum();
            progress
                .begin_step(ddp.comm().allreduce_scalar(tokens as u64, ReduceOp::Sum)? / args.layout.parts() as u64);
            self.accumulate(ddp, &network, &batches)?;
            Ok(Next::Step)
        })? {
            progress.end_step(trainer.ddp(), &step);
        }
        progress.finish(&trainer, args, exported?)
    }

    /// It begins again with new examples.
    fn schedule(&self, state: &State) -> Schedule {
        let peak = self.args.lr.unwrap_or(if self.lora.is_some() { 5e-4 } else { 5e-5 });
        let schedule = match self.args.schedule {
            ScheduleName::Constant => Schedule::constant(peak),
            ScheduleName::Cosine => Schedule::cosine(peak, self.last_step(state) - state.first_step),
        };
        schedule.warmup(self.args.warmup)
    }

    fn read(&self, indices: impl IntoIterator<Item = usize>) -> std::io::Result<Vec<(MicroBatch, usize)>> {
        let examples = indices.into_iter().map(|index| self.examples.get(index)).collect::<Result<Vec<_>, _>>()?;
        let wanted = match self.args.layout.pipeline.get() {
            1 => 1,
            ranks => MICRO_BATCHES_A_RANK * ranks,
        };
        let tokens: usize = examples.iter().map(Vec::len).sum();
        Ok(micro_batches(&examples, self.args.micro_batch_tokens.min(tokens / wanted)))
    }

    fn accumulate(&self, ddp: &mut Ddp, network: &Network, batches: &[(MicroBatch, usize)]) -> Result<(), DdpError> {
        if self.args.layout.pipeline.get() > 1 {
            let is_gpipe = matches!(self.args.pipeline_schedule, PipelineSchedule::Gpipe);
            let pipeline = if is_gpipe { Pipeline::GPipe } else { Pipeline::OneForwardOneBackward };
            return pipeline
                .accumulate(ddp, batches, |stage, batch, arrived| Ok(vec![network.forward(stage, batch, arrived)?]));
        }
        // Without a pipeline, gradients can leave during the last pass.
        (1..).zip(batches).try_for_each(|(number, (batch, weight))| {
            let accumulate = if number == batches.len() { Ddp::accumulate_last } else { Ddp::accumulate };
            accumulate(ddp, &network.forward(0, batch, Vec::new())?, *weight)
        })
    }

    /// The loss on the examples that are held out. Collective.
    fn evaluate(&self, ddp: &mut Ddp, network: &Network) -> Result<f64, Box<dyn std::error::Error + Send + Sync>> {
        let (first, mut sum, mut total) = (self.examples.len - self.held_out, 0.0, 0);
        for own in Sampler::evaluation(ddp.comm(), self.held_out, self.args.batch.get())? {
            let forward = |stage, batch: &MicroBatch, arrived| Ok(vec![network.forward(stage, batch, arrived)?]);
            let (loss, weight) = Pipeline::default().evaluate(ddp, &self.read(own.map(|at| first + at))?, forward)?;
            (sum, total) = (if weight > 0 { sum + loss * weight as f64 } else { sum }, total + weight);
        }
        Ok(ddp.weighted_mean(sum / total as f64, total)?)
    }
}
