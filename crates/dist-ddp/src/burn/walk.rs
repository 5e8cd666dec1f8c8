//! Going through a module's float parameters.
//!
//! Burn's visitors see only names and parameters, so a walk and the units on its way meet in a thread-local.

use std::any::Any;
use std::cell::RefCell;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor};

use super::tensors::{AnyTensor, downcast, filled};
use crate::Result;

/// Where a parameter is.
pub(super) struct Field {
    pub(super) path: String,
    /// The path of the outermost unit around it.
    pub(super) unit: Option<String>,
    /// If that unit is sharded, the version of the weights that it belongs to.
    pub(super) version: Option<u64>,
}

/// A float parameter with any number of dimensions.
pub(super) trait AnyParam: Any {
    fn boxed(&self) -> Box<dyn AnyParam>;
    fn id(&self) -> ParamId;
    fn is_lazy(&self) -> bool;
    /// Its tensor, which this initialises.
    fn tensor(&self) -> Box<dyn AnyTensor>;
    fn with(&self, tensor: Box<dyn AnyTensor>) -> Box<dyn AnyParam>;
    /// The same with a [blank](AnyTensor::blank) tensor. It initialises nothing.
    fn blank(&self) -> Box<dyn AnyParam>;
    fn set_gradient(&self, flat: Tensor<1>, gradients: &mut GradientsParams);
}

impl<const D: usize> AnyParam for Param<Tensor<D>> {
    fn boxed(&self) -> Box<dyn AnyParam> {
        Box::new(self.clone())
    }

    fn id(&self) -> ParamId {
        self.id
    }

    fn is_lazy(&self) -> bool {
        !self.is_initialized()
    }

    fn tensor(&self) -> Box<dyn AnyTensor> {
        Box::new(self.val())
    }

    fn with(&self, tensor: Box<dyn AnyTensor>) -> Box<dyn AnyParam> {
        Box::new(self.clone().map(|_| downcast(tensor)))
    }

    fn blank(&self) -> Box<dyn AnyParam> {
        if self.is_initialized() {
            return self.with(self.tensor().blank());
        }
        // Loading is the only way to give a lazy parameter a value, and it knows the layout that the layer wants.
        let device = self.lazy_device();
        let nans = filled(f32::NAN, self.lazy_shape().dims(), &device, DType::from(device.settings().float_dtype));
        let nans = match device.gradient_checkpointing_strategy() {
            Some(strategy) => nans.autodiff().with_gradient_checkpointing_strategy(strategy),
            None => nans,
        };
        AnyParam::blank(&self.clone().transform_for_load(nans, self.id))
    }

    fn set_gradient(&self, flat: Tensor<1>, gradients: &mut GradientsParams) {
        gradients.register(self.id, flat.cast(self.val().dtype()).reshape(self.val().dims()));
    }
}

struct Walk {
    path: Vec<String>,
    unit: Option<String>,
    version: Option<u64>,
    /// What the units on the way are to be linked to.
    link: Option<Box<dyn Any>>,
}

thread_local! {
    static WALK: RefCell<Option<Walk>> = const { RefCell::new(None) };
}

/// Puts the walk before it back, also after a panic.
struct Running(Option<Walk>);

impl Running {
    fn new(prefix: &str, link: Option<Box<dyn Any>>) -> Self {
        let path = (!prefix.is_empty()).then(|| prefix.to_owned()).into_iter().collect();
        let unit = (!prefix.is_empty()).then(|| prefix.to_owned());
        Self(WALK.replace(Some(Walk { path, unit, version: None, link })))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        WALK.set(self.0.take());
    }
}

fn with_walk<R>(work: impl FnOnce(&mut Walk) -> R) -> R {
    WALK.with_borrow_mut(|walk| work(walk.as_mut().expect("a walk is running")))
}

/// Whether a unit is being visited or mapped by this crate, and not by Burn or the program.
pub(super) fn is_running() -> bool {
    WALK.with_borrow(Option::is_some)
}

/// Goes on through a unit. If it is an outermost one, and the walk has a link, `rest` gets that and the unit's path.
pub(super) fn through_unit<L: Clone + 'static, R>(
    version: Option<u64>,
    rest: impl FnOnce(Option<(L, String)>) -> R,
) -> R {
    let (is_outermost, link) = with_walk(|walk| {
        let is_outermost = walk.unit.is_none();
        walk.version = walk.version.or(version);
        let path = walk.unit.get_or_insert_with(|| walk.path.join(".")).clone();
        let link = walk.link.as_ref().and_then(|link| link.downcast_ref::<L>()).filter(|_| is_outermost);
        (is_outermost, link.map(|link| (link.clone(), path)))
    });
    let outcome = rest(link);
    if is_outermost {
        with_walk(|walk| (walk.unit, walk.version) = (None, None));
    }
    outcome
}

type Replacement = Option<Box<dyn AnyParam>>;

/// Calls `action` with each field of a module whose own path is `prefix`, until it fails.
pub(super) fn visit<M: Module>(
    module: &M,
    prefix: &str,
    mut action: impl FnMut(&Field, &dyn AnyParam) -> Result<()>,
) -> Result<()> {
    let _running = Running::new(prefix, None);
    let mut walker = Walker { action: &mut |field, param| action(field, param).map(|()| None), outcome: Ok(()) };
    module.visit(&mut walker);
    walker.outcome
}

/// The same, where `action` may replace the parameter, and the units get `link`.
pub(super) fn map<M: Module>(
    module: &mut M,
    (prefix, link): (&str, Option<Box<dyn Any>>),
    mut action: impl FnMut(&Field, &dyn AnyParam) -> Result<Replacement>,
) -> Result<()> {
    let _running = Running::new(prefix, link);
    let mut walker = Walker { action: &mut action, outcome: Ok(()) };
    *module = module.clone().map(&mut walker);
    walker.outcome
}

type Action<'a> = dyn FnMut(&Field, &dyn AnyParam) -> Result<Replacement> + 'a;

struct Walker<'a> {
    action: &'a mut Action<'a>,
    outcome: Result<()>,
}

impl Walker<'_> {
    fn act(&mut self, param: &dyn AnyParam) -> Replacement {
        self.outcome.as_ref().ok()?;
        let field =
            with_walk(|walk| Field { path: walk.path.join("."), unit: walk.unit.clone(), version: walk.version });
        (self.action)(&field, param).map_err(|error| self.outcome = Err(error)).ok()?
    }
}

impl ModuleVisitor for Walker<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        with_walk(|walk| walk.path.push(name.to_owned()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        with_walk(|walk| walk.path.pop());
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.act(param);
    }
}

impl ModuleMapper for Walker<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::enter_module(self, name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::exit_module(self, name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let replacement = self.act(&param).and_then(|new| (new as Box<dyn Any>).downcast().ok());
        replacement.map_or(param, |new| *new)
    }
}
