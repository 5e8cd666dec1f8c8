//! The backward pass that is running on this thread, for the custom operations that candle calls within it.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{DType, Tensor};
use dist_collectives::{Communicator, ReduceOp};

use super::nonsmooth::is_nonsmooth;
use crate::buffer::is_finite;
use crate::candle::device::buffer_of;
use crate::candle::graph::Graph;
use crate::reduce::Purpose;
use crate::{DdpError, Result};

/// Each attempt starts from a gradient that is this much smaller. The last one's is still an `f16`.
const SHRINK: f64 = 1.0 / 16.0;
const ATTEMPTS: i32 = 6;
/// Weights of zero can hide a fused norm in the very first.
const SEARCHED_STEPS: usize = 2;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Pass>>> = const { RefCell::new(None) };
}

pub(in crate::candle) struct Pass {
    pub(in crate::candle) graph: Arc<Graph>,
    pub(in crate::candle) looks_for_fused_norms: bool,
    /// The runs from which a tensor has escaped into the loss.
    pub(in crate::candle) escaped: HashSet<u64>,
    /// What the loss's gradient is worth to the core.
    scale: f64,
    is_finite: bool,
    attempts: Cell<i32>,
    /// What this attempt's gradients are worth to the core. With a weight of 0, it is 0 until a collective brings any.
    factor: Cell<f64>,
    may_retry: Cell<bool>,
    is_final: Cell<bool>,
    /// Whether it is one of a gradient check.
    is_check: bool,
    /// The units that it has yet to reach, in order.
    upcoming: RefCell<VecDeque<usize>>,
    deliveries: RefCell<Deliveries>,
    /// The groups whose collectives it has run through, and whose ranks must all run it again if one does.
    groups: RefCell<Vec<Communicator>>,
}

/// Gradients are counted in the order in which they come, which is the same in each attempt.
#[derive(Default)]
struct Deliveries {
    count: usize,
    /// Those that this attempt is for. `None` in the first, which is for all.
    wanted: Option<HashSet<usize>>,
    overflowed: HashSet<usize>,
}

/// The pass is the thread's current one for as long as this lives.
pub(super) struct Running {
    pass: Rc<Pass>,
    outer: Option<Rc<Pass>>,
}

impl Deref for Running {
    type Target = Pass;

    fn deref(&self) -> &Pass {
        &self.pass
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}

impl Pass {
    pub(super) fn begin(graph: &Arc<Graph>, scale: f64, is_finite: bool, escaped: HashSet<u64>) -> Running {
        let (replica, mut searched) = (graph.replica.lock(), graph.searched_steps.lock());
        let is_due = searched.len() < SEARCHED_STEPS && !searched.contains(&replica.steps());
        let looks_for_fused_norms = is_due && replica.options.check_gradients && is_finite && scale > 0.0;
        searched.extend(looks_for_fused_norms.then(|| replica.steps()));
        let pass = Rc::new(Self {
            graph: graph.clone(),
            looks_for_fused_norms,
            escaped,
            scale,
            is_finite,
            attempts: Cell::new(0),
            factor: Cell::new(0.0),
            may_retry: Cell::new(false),
            is_final: Cell::new(false),
            is_check: replica.reducer.purpose != Purpose::Training,
            upcoming: RefCell::default(),
            deliveries: RefCell::default(),
            groups: RefCell::new(replica.groups.tensor.iter().cloned().collect()),
        });
        Running { outer: CURRENT.replace(Some(pass.clone())), pass }
    }

    pub(in crate::candle) fn current() -> Option<Rc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// The gradient to start from, unless the last attempt has given all results. It will reach the units `calls`.
    pub(super) fn next_attempt(&self, calls: &[usize], is_final: bool) -> Result<Option<f64>> {
        let (attempts, mut deliveries) = (self.attempts.get(), self.deliveries.borrow_mut());
        if attempts > 0 {
            let agree = |again, comm: &Communicator| comm.allreduce_scalar(again, ReduceOp::Max);
            if self.groups.borrow().iter().try_fold(u8::from(!deliveries.overflowed.is_empty()), agree)? == 0 {
                return Ok(None);
            }
            *deliveries = Deliveries { wanted: Some(std::mem::take(&mut deliveries.overflowed)), ..Default::default() };
        }
        let seed = SHRINK.powi(attempts);
        self.attempts.set(attempts + 1);
        self.may_retry.set(!is_final && self.is_finite && attempts + 1 < ATTEMPTS);
        self.is_final.set(is_final);
        self.factor.set(self.scale / seed);
        *self.upcoming.borrow_mut() = calls.iter().copied().filter(|&unit| self.graph.is_sharded(unit)).collect();
        Ok(Some(if self.scale > 0.0 { seed } else { 0.0 }))
    }

    /// Looks at a graph that the pass is about to run through. Where a check may follow, it tells whether none can judge it.
    pub(in crate::candle) fn note(&self, nodes: &[&Tensor], is_unchecked: bool) -> Result<bool> {
        self.graph.has_f16.fetch_or(nodes.iter().any(|node| node.dtype() == DType::F16), Ordering::Relaxed);
        let is_nonsmooth = (is_unchecked || self.looks_for_fused_norms || self.is_check) && is_nonsmooth(nodes)?;
        self.graph.is_nonsmooth.fetch_or(is_nonsmooth, Ordering::Relaxed);
        Ok(is_nonsmooth)
    }

    /// Whether the weights will have changed before any other pass.
    pub(in crate::candle) fn is_final(&self) -> bool {
        self.is_final.get()
    }

    /// Notes that the pass has reached `unit`, and tells which one it will have to gather after that.
    pub(in crate::candle) fn advance(&self, unit: usize) -> Option<usize> {
        let mut upcoming = self.upcoming.borrow_mut();
        upcoming.pop_front_if(|next| *next == unit);
        upcoming.front().copied()
    }

    /// Hands gradients to the core, each with its parameter's index. `None` says that one will not come.
    pub(in crate::candle) fn deliver(&self, gradients: impl Iterator<Item = (usize, Option<Tensor>)>) -> Result<()> {
        let may_retry = self.may_retry.get() && self.graph.has_f16.load(Ordering::Relaxed);
        let (mut deliveries, mut ready) = (self.deliveries.borrow_mut(), Vec::new());
        for (index, gradient) in gradients {
            deliveries.count += 1;
            let Some(gradient) = gradient else {
                ready.push((index, None));
                continue;
            };
            // Detached, it no longer keeps alive the tensors that it was computed from.
            let (number, buffer) = (deliveries.count, buffer_of(&gradient.contiguous()?.detach())?);
            let is_wanted = deliveries.wanted.as_ref().is_none_or(|wanted| wanted.contains(&number));
            let overflows = is_wanted && may_retry && !is_finite(&buffer)?;
            deliveries.overflowed.extend(overflows.then_some(number));
            // Zeros keep this rank's transfers like those of the others, which may be waiting for it in a collective.
            ready.push((
                index,
                Some(if is_wanted && !overflows { buffer } else { buffer_of(&gradient.zeros_like()?)? }),
            ));
        }
        self.graph.replica.lock().reducer.deliver(ready.into_iter(), self.factor.get())
    }

    /// Has all ranks refuse the step, once this pass has ended.
    pub(in crate::candle) fn fail_step(&self, error: DdpError) {
        self.graph.replica.lock().reducer.own().fault.get_or_insert(error);
    }

    /// What this rank's gradients are worth, which a collective needs in order to add up those of several.
    pub(in crate::candle) fn factor(&self) -> f64 {
        self.factor.get()
    }

    /// Notes a collective of `comm`, whose gradients are worth `factor`, and gives what this rank's are from now on.
    pub(in crate::candle) fn join_collective(&self, comm: &Communicator, factor: f64) -> f64 {
        let mut groups = self.groups.borrow_mut();
        if !groups.iter().any(|known| known.is_same(comm)) {
            groups.push(comm.clone());
        }
        if self.factor.get() == 0.0 {
            self.factor.set(factor);
        }
        self.factor.get()
    }
}
