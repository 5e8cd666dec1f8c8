//! How an operation holds a large weight until its backward pass.
//!
//! candle's graph keeps each operand alive, and adds each gradient to a new tensor of zeros. A weight that training
//! *manages* is no operand: its values are asked for when they are needed, and its gradient is handed over as it is.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread::LocalKey;

use candle_core::{DType, Result, Shape, Tensor, TensorId};

use crate::autograd::needs_gradient;
use crate::storage::tensor;

/// Whoever keeps some weights for the operations that use them. Each has a number of the manager's choice.
pub trait Manager: Send + Sync {
    /// A variable that stands in the graph for all of them.
    fn anchor(&self) -> &Tensor;
    /// A weight's values, outside any graph.
    fn values(&self, weight: usize) -> Result<Tensor>;
    /// Takes an `f32` term of a weight's gradient, which nothing else holds.
    fn add_gradient(&self, weight: usize, gradient: Tensor) -> Result<()>;
}

type Managed = (Arc<dyn Manager>, HashMap<TensorId, usize>);

thread_local! {
    static MANAGED: RefCell<Option<Managed>> = const { RefCell::new(None) };
    static FROZEN: RefCell<Option<Arc<HashSet<TensorId>>>> = const { RefCell::new(None) };
}

/// Runs a forward pass in which `manager` keeps the `weights`.
pub fn with_manager<R>(manager: Arc<dyn Manager>, weights: HashMap<TensorId, usize>, work: impl FnOnce() -> R) -> R {
    with(&MANAGED, (manager, weights), work)
}

/// Runs a backward pass that computes no gradients for the `frozen` variables.
pub fn with_frozen<R>(frozen: Arc<HashSet<TensorId>>, work: impl FnOnce() -> R) -> R {
    with(&FROZEN, frozen, work)
}

fn with<T, R>(key: &'static LocalKey<RefCell<Option<T>>>, value: T, work: impl FnOnce() -> R) -> R {
    struct Restore<T: 'static>(&'static LocalKey<RefCell<Option<T>>>, Option<T>);
    impl<T> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1.take());
        }
    }
    let _restore = Restore(key, key.replace(Some(value)));
    work()
}

fn manager_of(weight: &Tensor) -> Option<(Arc<dyn Manager>, usize)> {
    MANAGED.with_borrow(|managed| managed.as_ref().and_then(|(of, all)| Some((of.clone(), *all.get(&weight.id())?))))
}

pub(crate) struct Weight {
    values: Values,
    id: TensorId,
    shape: Shape,
    dtype: DType,
    is_tracked: bool,
}

enum Values {
    Kept(Tensor),
    Managed(Arc<dyn Manager>, usize),
}

impl Weight {
    pub(crate) fn new(weight: &Tensor) -> Self {
        Self {
            values: manager_of(weight)
                .map_or_else(|| Values::Kept(weight.detach()), |(of, it)| Values::Managed(of, it)),
            id: weight.id(),
            shape: weight.shape().clone(),
            dtype: weight.dtype(),
            is_tracked: needs_gradient(weight),
        }
    }

    /// What takes the place of `weight` among the inputs of a [`function`](crate::autograd::function).
    pub(crate) fn operand(weight: &Tensor) -> Tensor {
        manager_of(weight).filter(|_| needs_gradient(weight)).map_or(weight.clone(), |(of, _)| of.anchor().clone())
    }

    pub(crate) fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.is_tracked && !FROZEN.with_borrow(|frozen| frozen.as_ref().is_some_and(|it| it.contains(&self.id)))
    }

    /// In a form that [`Locked`](crate::storage::Locked) takes.
    pub(crate) fn values(&self) -> Result<Tensor> {
        let values = match &self.values {
            Values::Kept(values) => values.clone(),
            Values::Managed(manager, weight) => manager.values(*weight)?,
        };
        if values.rank() == 2 { Ok(values) } else { values.contiguous() }
    }

    /// Hands its gradient on, and gives that of its [`operand`](Self::operand). An empty one is zero.
    pub(crate) fn gradient(&self, mut values: Vec<f32>) -> Result<Option<Tensor>> {
        if !self.is_trained() {
            return Ok(None);
        }
        values.resize(self.shape.elem_count(), 0.0);
        match &self.values {
            Values::Kept(_) => tensor(values, &self.shape, self.dtype).map(Some),
            Values::Managed(of, it) => of.add_gradient(*it, tensor(values, &self.shape, DType::F32)?).map(|()| None),
        }
    }
}
