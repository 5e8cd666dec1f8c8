//! What all ranks together have brought to a step.

use dist_collectives::{Communicator, ReduceOp};

use crate::agree::{check_equal, if_all_succeed};
use crate::context::{BatchLog, BatchReport, Context};
use crate::layout::Layout;
use crate::model::{Role, Spec};
use crate::reduce::Contribution;
use crate::{DdpError, Result};

/// What the ranks check together once the optimizer has run. One rank's wish is enough.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checks {
    /// That it has succeeded on all of them.
    pub(crate) success: bool,
    /// That it has changed the model, alike on all of them.
    pub(crate) effect: bool,
}

pub(crate) struct Tally {
    /// The losses, each times its weight.
    pub(crate) loss: f64,
    /// That of the ranks which have one.
    pub(crate) learning_rate: Option<f64>,
    /// 1 for each parameter that has had a gradient on any rank.
    pub(crate) used: Vec<u8>,
    /// A collective in the backward pass may have passed a discarded rank's NaN on to the others.
    pub(crate) any_discarded: bool,
    pub(crate) checks: Checks,
}

impl Tally {
    /// Fails on every rank if any has a fault, or if their learning rates or samplers differ. Collective.
    pub(crate) fn new(
        (comm, layout): (&Communicator, Layout),
        context: &Context,
        own: Contribution,
        learning_rate: Option<f64>,
        checks: Checks,
    ) -> Result<Self> {
        let (regrouped, [a, b, c]) = {
            let batches = &mut context.lock().batches;
            (batches.check_regroup(), batches.report())
        };
        let report = [
            a,
            b,
            c,
            own.loss.to_bits(),
            own.weight,
            learning_rate.is_some().into(),
            learning_rate.map_or(0, f64::to_bits),
        ];
        let mut reports = vec![[0; 7]; comm.world_size()];
        comm.all_gather(&report, reports.as_flattened_mut())?;

        let (fault, mut used) = (regrouped.and(own.fault.map_or(Ok(()), Err)), own.used);
        used.extend([fault.is_err(), own.discarded, checks.success || own.has_strangers, checks.effect].map(u8::from));
        comm.allreduce(&mut used, ReduceOp::Max)?;
        let [effect, success, any_discarded, any_fault] = [(); 4].map(|()| used.pop() == Some(1));
        if any_fault {
            if_all_succeed(comm, fault)?;
        }

        check_copies(layout, &reports)?;
        let batches: Vec<BatchReport> = reports.iter().map(|&[a, b, c, ..]| [a, b, c]).collect();
        BatchLog::compare(comm, &batches, || context.lock().batches.take_news())?;
        let rates = reports.iter().enumerate().filter(|(_, [.., has_rate, _])| *has_rate == 1);
        let mut rates = rates.map(|(rank, [.., rate])| (rank, f64::from_bits(*rate)));
        if let Some((rank, rate)) = rates.clone().find(|(_, rate)| !rate.is_finite()) {
            return Err(DdpError::invalid(format!("the learning rate of rank {rank} is {rate}")));
        }
        check_equal("the learning rate", rates.clone())?;
        Ok(Self {
            loss: reports.iter().step_by(layout.tensor).map(|[_, _, _, loss, ..]| f64::from_bits(*loss)).sum(),
            learning_rate: rates.next().map(|(_, rate)| rate),
            used,
            any_discarded,
            checks: Checks { success: success || effect, effect },
        })
    }

    pub(crate) fn check_all_used(&self, specs: &[Spec]) -> Result<()> {
        let trained = || specs.iter().zip(&self.used).filter(|(spec, _)| spec.role == Role::Trained);
        let parameters: Vec<_> = trained().filter(|(_, used)| **used == 0).map(|(spec, _)| spec.name.clone()).collect();
        if parameters.is_empty() {
            Ok(())
        } else {
            Err(DdpError::NoGradient { parameters, trainable: trained().count() })
        }
    }
}

/// Fails unless the ranks of each copy of the model have had the same examples, as far as their reports tell.
fn check_copies(layout: Layout, reports: &[[u64; 7]]) -> Result<()> {
    for (rank, &[_, _, _, loss, weight, ..]) in reports.iter().enumerate().filter(|_| layout.is_split()) {
        let (first, neighbour) = (rank - rank % layout.parts(), rank - rank % layout.tensor);
        let what = "the weight of their examples, which all ranks of a copy of the model must share";
        check_equal(what, [(first, reports[first][4]), (rank, weight)])?;
        let [loss, expected] = [loss, reports[neighbour][3]].map(f64::from_bits);
        if (loss - expected).abs() > 1e-3 * expected.abs() + 1e-6 * weight as f64 {
            let what = "the loss, which tensor ranks compute from the same examples and from whole tensors";
            check_equal(what, [(neighbour, expected / weight as f64), (rank, loss / weight as f64)])?;
        }
    }
    Ok(())
}
