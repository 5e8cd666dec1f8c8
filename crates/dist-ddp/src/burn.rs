//! Training Burn models, with Burn's own optimizers.
//!
//! Burn does not lend its tensors' memory, so gradients are copied to the host and back, from any device.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{DType, Gradients, Tensor, TensorData};
use dist_collectives::{Communicator, ElementType};
use dist_engine::CallSite;

use crate::agree::if_all_succeed;
use crate::model::Role;
use crate::{Buffer, DdpError, HostBuffer, Options, Parameter, Replica, Result, Step, Strategy, Update};

/// Trains a Burn module on all ranks as if it were one. Its methods are those of candle's `Ddp`.
///
/// Float parameters are matched across ranks by their paths, such as `layers.0.weight`. Those that require no
/// gradient are frozen, or buffers. Fields that hold one `Param` are tied.
///
/// Every rank keeps the whole model, so save it with Burn's records, on rank 0.
#[derive(Debug)]
pub struct Ddp {
    replica: Replica<HostBuffer>,
    /// The host's copy of each parameter, which is brought up to date only when the core is about to read it.
    copies: BTreeMap<String, HostBuffer>,
}

impl Ddp {
    /// Checks that all ranks have the same module, and gives it rank 0's values. Collective.
    ///
    /// The sharding strategies, local SGD and DiLoCo are refused.
    #[track_caller]
    pub fn new<M: Module>(comm: &Communicator, module: &mut M, options: Options) -> Result<Self> {
        let _call = CallSite::enter("Ddp::new");
        let describe = || {
            if options.strategy != Strategy::NoShard || options.hook.trains_alone() {
                return Err(DdpError::invalid("Burn models cannot be sharded, nor use local SGD or DiLoCo"));
            }
            let (mut parameters, mut copies) = (BTreeMap::<String, Parameter<_>>::new(), BTreeMap::new());
            visit_fields(module, |first, path, param| {
                if let Some(tied) = parameters.get_mut(first) {
                    tied.spec.aliases.push(path.to_owned());
                } else {
                    let data = param.values()?;
                    let copy = copies.entry(first.to_owned()).insert_entry(to_host(&data)?).get().clone();
                    parameters.insert(first.to_owned(), Parameter::new(first, &data.shape()[..], copy));
                }
                if !param.requires_gradient() {
                    parameters.entry(first.to_owned()).and_modify(|frozen| frozen.spec.role = Role::Frozen);
                }
                Ok(())
            })?;
            Ok((parameters.into_values().collect(), copies))
        };
        let (parameters, copies) = if_all_succeed(comm, describe())?;
        let ddp = Self { replica: Replica::new(comm, parameters, options)?, copies };
        ddp.upload(module, |_| true)?;
        Ok(ddp)
    }

    /// Runs the backward pass of `loss`, averages the gradients over all ranks, and steps `optimizer`. Collective.
    ///
    /// `loss` is the mean over this rank's `weight` examples or tokens, and counts by that weight.
    #[track_caller]
    pub fn step<M: Module>(
        &mut self,
        module: &mut M,
        optimizer: &mut ModuleOptimizer,
        learning_rate: f64,
        loss: Tensor<1>,
        weight: usize,
    ) -> Result<Step> {
        let _call = CallSite::enter("Ddp::step");
        self.accumulate(module, loss, weight)?;
        self.finish_step(module, optimizer, learning_rate)
    }

    /// Adds a micro-batch to the next [`step`](Self::step), without communicating.
    pub fn accumulate<M: Module>(&mut self, module: &M, loss: Tensor<1>, weight: usize) -> Result<()> {
        let value = loss.clone().try_into_scalar::<f64>().map_err(framework)?;
        // The weight comes in once the gradients are `f32`, where it cannot overflow them.
        let (mut gradients, mut found) = (loss.backward(), HashMap::<String, Option<HostBuffer>>::new());
        visit_fields(module, |first, _, param| {
            let sum = found.entry(first.to_owned()).or_default();
            match (param.take_gradient(&mut gradients)?.as_ref().map(to_host).transpose()?, &*sum) {
                (Some(gradient), Some(sum)) => sum.add_scaled(1.0, &gradient)?,
                (Some(gradient), None) => *sum = Some(gradient),
                (None, _) => {}
            }
            Ok(())
        })?;
        if found.len() != self.copies.len() || !self.copies.keys().all(|name| found.contains_key(name)) {
            return Err(another_module());
        }
        let gradients = self.copies.keys().map(|name| found.remove(name).flatten()).collect();
        self.replica.accumulate_scaled(gradients, self.replica.loss_scale(weight), value, weight)
    }

    /// A [`step`](Self::step) with only what has been accumulated, which may be nothing. Collective.
    #[track_caller]
    pub fn finish_step<M: Module>(
        &mut self,
        module: &mut M,
        optimizer: &mut ModuleOptimizer,
        learning_rate: f64,
    ) -> Result<Step> {
        let _call = CallSite::enter("Ddp::finish_step");
        self.download(module, is_buffer)?;
        let optimize = |rate, updates| apply(&self.copies, module, optimizer, rate, updates);
        let step = self.replica.finish_step(learning_rate, optimize);
        self.upload(module, is_buffer).and(step)
    }

    /// Ends a loop in which ranks have different numbers of batches, by taking the others' steps. Collective.
    #[track_caller]
    pub fn join<M: Module>(&mut self, module: &mut M, optimizer: &mut ModuleOptimizer) -> Result<()> {
        let _call = CallSite::enter("Ddp::join");
        self.download(module, is_buffer)?;
        self.replica.join(|rate, updates| apply(&self.copies, module, optimizer, rate, updates))?;
        self.upload(module, is_buffer)
    }

    /// Fails, naming a parameter and a rank, if the ranks' copies of the module are not the same. Collective.
    #[track_caller]
    pub fn check_replicas<M: Module>(&mut self, module: &M) -> Result<()> {
        let _call = CallSite::enter("Ddp::check_replicas");
        self.download(module, |_| true)?;
        self.replica.check_replicas()
    }

    fn copies_of(&self, wanted: fn(Role) -> bool) -> HashMap<&str, &HostBuffer> {
        let specs = self.replica.model.specs.iter().zip(self.copies.values());
        specs.filter(|(spec, _)| wanted(spec.role)).map(|(spec, copy)| (spec.name.as_str(), copy)).collect()
    }

    fn download<M: Module>(&self, module: &M, wanted: fn(Role) -> bool) -> Result<()> {
        let copies = self.copies_of(wanted);
        if copies.is_empty() {
            return Ok(());
        }
        // Burn holds back updates of running statistics until something, such as `valid`, asks for them.
        visit(&module.valid(), |name, param| {
            copies.get(name).map_or(Ok(()), |copy| copy.copy_from(&to_host(&param.values()?)?))
        })
    }

    fn upload<M: Module>(&self, module: &mut M, wanted: fn(Role) -> bool) -> Result<()> {
        let (copies, mut values) = (self.copies_of(wanted), HashMap::new());
        if copies.is_empty() {
            return Ok(());
        }
        visit(module, |name, param| {
            values.extend(copies.get(name).map(|copy| param.replacement(copy)).transpose()?);
            Ok(())
        })?;
        *module = module.clone().map(&mut Replace(values));
        Ok(())
    }
}

fn is_buffer(role: Role) -> bool {
    role == Role::Buffer
}

fn apply<M: Module>(
    copies: &BTreeMap<String, HostBuffer>,
    module: &mut M,
    optimizer: &mut ModuleOptimizer,
    learning_rate: f64,
    updates: Vec<Update<HostBuffer>>,
) -> Result<()> {
    let names: Vec<_> = copies.keys().collect();
    let means: HashMap<_, _> =
        updates.into_iter().map(|update| (names[update.index].as_str(), update.gradient)).collect();
    let mut gradients = GradientsParams::new();
    visit(module, |name, param| means.get(name).map_or(Ok(()), |mean| param.set_gradient(mean, &mut gradients)))?;
    // Burn's optimizer updates only the first of the fields that hold one `Param`.
    *module = optimizer.step(learning_rate, module.clone(), gradients).map(&mut Replace(HashMap::new()));
    Ok(())
}

/// A float parameter with any number of dimensions.
trait AnyParam {
    fn requires_gradient(&self) -> bool;
    fn values(&self) -> Result<TensorData>;
    fn take_gradient(&self, gradients: &mut Gradients) -> Result<Option<TensorData>>;
    fn set_gradient(&self, gradient: &HostBuffer, gradients: &mut GradientsParams) -> Result<()>;
    /// A tensor to take this one's place, for [`Replace`].
    fn replacement(&self, values: &HostBuffer) -> Result<(ParamId, Box<dyn Any>)>;
}

impl<const D: usize> AnyParam for Param<Tensor<D>> {
    fn requires_gradient(&self) -> bool {
        self.val().is_require_grad()
    }

    fn values(&self) -> Result<TensorData> {
        self.val().try_into_data().map_err(framework)
    }

    fn take_gradient(&self, gradients: &mut Gradients) -> Result<Option<TensorData>> {
        let gradient = self.requires_gradient().then(|| self.val().grad_remove(gradients)).flatten();
        gradient.map(|gradient| gradient.try_into_data().map_err(framework)).transpose()
    }

    fn set_gradient(&self, gradient: &HostBuffer, gradients: &mut GradientsParams) -> Result<()> {
        gradients.register(self.id, from_host(gradient, &self.val())?.without_autodiff());
        Ok(())
    }

    fn replacement(&self, values: &HostBuffer) -> Result<(ParamId, Box<dyn Any>)> {
        let tensor = from_host(values, &self.val())?;
        Ok((self.id, Box::new(if self.requires_gradient() { tensor.require_grad() } else { tensor })))
    }
}

/// Calls `action` with each float parameter and its path. One that is tied comes up once, under its first path.
fn visit<M: Module>(module: &M, mut action: impl FnMut(&str, &dyn AnyParam) -> Result<()>) -> Result<()> {
    visit_fields(module, |first, path, param| if first == path { action(path, param) } else { Ok(()) })
}

/// Calls `action` with each field that holds a float parameter: the parameter's first path, and the field's own.
fn visit_fields<M: Module>(module: &M, action: impl FnMut(&str, &str, &dyn AnyParam) -> Result<()>) -> Result<()> {
    let mut visitor = Visitor { path: Vec::new(), first_paths: HashMap::new(), action, outcome: Ok(()) };
    module.visit(&mut visitor);
    visitor.outcome
}

struct Visitor<F> {
    path: Vec<String>,
    first_paths: HashMap<ParamId, String>,
    action: F,
    outcome: Result<()>,
}

impl<F: FnMut(&str, &str, &dyn AnyParam) -> Result<()>> ModuleVisitor for Visitor<F> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.outcome.is_ok() {
            let path = self.path.join(".");
            self.outcome =
                (self.action)(self.first_paths.entry(param.id).or_insert_with(|| path.clone()), &path, param);
        }
    }
}

/// Gives parameters new tensors. All fields with one id get the same: the new one, or else that of the first.
struct Replace(HashMap<ParamId, Box<dyn Any>>);

impl ModuleMapper for Replace {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.0.get(&param.id).and_then(|tensor| tensor.downcast_ref::<Tensor<D>>()) {
            Some(tensor) => param.map(|_| tensor.clone()),
            None => {
                self.0.insert(param.id, Box::new(param.val()));
                param
            }
        }
    }
}

const TYPES: [(DType, ElementType); 4] = [
    (DType::F16, ElementType::F16),
    (DType::BF16, ElementType::BF16),
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
];

fn element_type(dtype: DType) -> Result<ElementType> {
    let pair = TYPES.iter().find(|pair| pair.0 == dtype);
    pair.map(|pair| pair.1).ok_or_else(|| DdpError::invalid(format!("{dtype:?} tensors are not supported")))
}

fn host_zeros(dtype: DType, len: usize) -> Result<HostBuffer> {
    HostBuffer::zeroed(element_type(dtype)?, &[len])
}

fn to_host(data: &TensorData) -> Result<HostBuffer> {
    let buffer = host_zeros(data.dtype(), data.num_elements())?;
    buffer.write(|bytes| bytes.copy_from_slice(data.as_bytes()))?;
    Ok(buffer)
}

/// A tensor with the shape, the type and the device of `like`.
fn from_host<const D: usize>(values: &HostBuffer, like: &Tensor<D>) -> Result<Tensor<D>> {
    let converted = host_zeros(like.dtype(), like.shape().num_elements())?;
    converted.copy_from(values)?;
    let data = TensorData::from_bytes_vec(converted.read(<[u8]>::to_vec)?, like.shape(), like.dtype());
    Ok(Tensor::from_data(data, (&like.device(), like.dtype())))
}

fn another_module() -> DdpError {
    DdpError::invalid("this is not the module that Ddp::new was given")
}

fn framework(error: impl std::error::Error + Send + Sync + 'static) -> DdpError {
    DdpError::Framework(Box::new(error))
}
