//! Messages between stages. A send returns at once, and a receive begins a pass ahead, so both overlap the computing.

use std::collections::{HashMap, VecDeque};

use candle_core::{Device, Tensor};
use dist_collectives::{Communicator, Request};
use dist_ddp::candle::Ddp;
use dist_ddp::{DdpError, Result};

use super::plan::Pass;
use super::wire::{Label, decode, encode};

/// That of the message with an evaluation's result.
const RESULT: u32 = u32::MAX;

pub(super) struct Links {
    /// `None` if this rank has all stages.
    comm: Option<Communicator>,
    device: Device,
    /// By the pass that has sent them.
    kept: HashMap<Pass, Vec<(Tensor, bool)>>,
    receives: HashMap<Pass, Request<Vec<u64>>>,
    sends: VecDeque<Request<Vec<u64>>>,
}

fn tag(sender: Pass) -> u32 {
    2 * sender.stage as u32 + u32::from(sender.is_backward)
}

fn wait<B: Send>(ddp: &mut Ddp, mut request: Request<B>) -> Result<B> {
    ddp.serve_until(|| request.test())?;
    Ok(request.wait()?.0)
}

impl Links {
    pub(super) fn new(comm: Option<Communicator>, device: Device) -> Self {
        Self { comm, device, kept: HashMap::new(), receives: HashMap::new(), sends: VecDeque::new() }
    }

    /// Sends what `sender` has computed to the rank of the stage `to`.
    pub(super) fn send(&mut self, sender: Pass, to: usize, label: Label, tensors: Vec<(Tensor, bool)>) -> Result<()> {
        let Some(comm) = &self.comm else {
            self.kept.insert(sender, tensors);
            return Ok(());
        };
        self.sends.push_back(comm.isend(encode(label, &tensors)?, to % comm.world_size(), tag(sender)));
        while let Some(done) = self.sends.pop_front_if(Request::test) {
            done.wait()?;
        }
        Ok(())
    }

    /// Begins to receive what `sender` will send.
    pub(super) fn expect(&mut self, sender: Pass) {
        let Some(comm) = &self.comm else { return };
        self.receives
            .entry(sender)
            .or_insert_with(|| comm.irecv_uneven(Vec::new(), sender.stage % comm.world_size(), tag(sender)));
    }

    pub(super) fn receive(&mut self, ddp: &mut Ddp, sender: Pass, label: Label) -> Result<Vec<(Tensor, bool)>> {
        let Some((comm, request)) = self.comm.as_ref().zip(self.receives.remove(&sender)) else {
            return Ok(self.kept.remove(&sender).expect("the plan has been checked"));
        };
        let (rank, other_rank) = (comm.membership().ranks[sender.stage % comm.world_size()], comm.job_rank());
        let garbled = || DdpError::InvalidUse { reason: format!("rank {rank} has sent what no stage sends") };
        let (theirs, tensors) = decode(&wait(ddp, request)?, &self.device).ok_or_else(garbled)?;
        if theirs != label {
            let [found, expected] =
                [theirs, label].map(|[at, weight, count]| format!("number {at} of {count}, of weight {weight}"));
            let what = "the micro-batches, which all stages must be given".to_owned();
            return Err(DdpError::Disagreement { what, rank, found, other_rank, expected });
        }
        Ok(tensors)
    }

    /// Waits until all that was sent has left.
    pub(super) fn flush(&mut self, ddp: &mut Ddp) -> Result<()> {
        self.sends.drain(..).try_for_each(|request| wait(ddp, request).map(drop))
    }

    /// Gives all ranks the `value` of the one that has `stage`.
    pub(super) fn share(&mut self, ddp: &mut Ddp, stage: usize, value: f64) -> Result<f64> {
        let Some(comm) = self.comm.clone() else { return Ok(value) };
        let root = stage % comm.world_size();
        if comm.rank() != root {
            return Ok(wait(ddp, comm.irecv([0.0], root, RESULT))?[0]);
        }
        let mut others = (0..comm.world_size()).filter(|rank| *rank != root);
        others.try_for_each(|to| wait(ddp, comm.isend([value], to, RESULT)).map(drop)).map(|()| value)
    }
}
