//! Building a model of units, without ever holding all of a sharded one.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Shape, Tensor, TensorId};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use dist_collectives::Communicator;
use dist_engine::CallSite;
use parking_lot::Mutex;

use super::axes::{TensorAxis, read_part, take_placement};
use super::ddp::{Ddp, untie};
use super::device::{DeviceComm, buffer_of, dtype, element_type, fresh_variable};
use super::graph::Graph;
use super::unit::{Definition, Inner, Shared, Unit, at_prefix};
use super::variables::Replaced;
use crate::agree::if_all_succeed;
use crate::layout::Position;
use crate::model::{Role, Spec};
use crate::replica::{builders, position};
use crate::{DdpError, Options, Replica, Result, Strategy};

impl Ddp {
    /// Builds a model whose parts may be [`Unit`]s, and distributes it. Collective.
    ///
    /// `model` gets its tensors from the `VarBuilder` that it is given. Their first values come from rank 0's
    /// `source`: pretrained weights from a file, or [`seeded`](super::seeded) ones. What is in no unit, or also used
    /// outside one, stays whole on every rank. The model is on the device of `source`.
    ///
    /// If `source` is a `VarMap`'s, the weights that stay whole are that map's own variables. The others are NaN
    /// there after the first step, so that nobody takes them for the trained ones.
    #[track_caller]
    pub fn build<M>(
        comm: &Communicator,
        source: VarBuilder,
        options: Options,
        model: impl FnOnce(VarBuilder, &Units) -> candle_core::Result<M>,
    ) -> Result<(Self, M)> {
        let _call = CallSite::enter("Ddp::build");
        let builders = &builders(comm, &options)?;
        let position = position(comm, &options)?;
        let among = DeviceComm::open(builders, source.device(), &options)?;
        let may_grow = options.fault_tolerant && !comm.backend().group().config().stays_alone();
        let overlaps = options.overlap && (comm.world_size() > 1 || may_grow);
        let inline = options.strategy == Strategy::NoShard && !overlaps && !options.recomputes();
        let (entries, seen, replaced, has_variables) = Default::default();
        let registry = Registry { source, options: options.clone(), position, entries, seen, replaced, has_variables };
        let units = Units {
            registry: &registry,
            inline,
            stage: Cell::new(0),
            stages: RefCell::default(),
            shared: Arc::default(),
        };
        let model = model(registry.var_builder(None, registry.source.dtype()), &units).map_err(DdpError::from);
        let stages = units.stages.take();
        let model = if_all_succeed(builders, model.and_then(|model| check_stages(&stages, position).map(|()| model)))?;

        let entries = std::mem::take(&mut *registry.entries.lock());
        let tensors = entries.values().map(|Entry { spec, whole, .. }| (spec.clone(), whole.clone()));
        let (parameters, wholes) = if_all_succeed(builders, untie(tensors))?;

        let named = |entry: &Entry| Some((entry.whole.as_ref()?.id(), entry.spec.name.clone()));
        registry.seen.lock().extend(entries.values().filter_map(named));
        let load = |spec: &Spec| {
            let (values, given) = read(&registry.source, spec, entries[&spec.name].init)?;
            registry.replace(spec, &given)?;
            buffer_of(&values.contiguous()?)
        };
        let graph = Graph::new(Replica::build(comm, &among, parameters, (options, position), &load)?, wholes, stages);
        // A `VarMap` keeps what it has of the other stages, which would pass for trained too.
        let is_varmap = registry.has_variables.load(Ordering::Relaxed);
        for spec in
            graph.specs.iter().filter(|it| is_varmap && !it.is_here() && registry.source.contains_tensor(&it.name))
        {
            load(spec)?;
        }
        let replaced = std::mem::take(&mut *registry.replaced.lock());
        let inits = entries.iter().map(|(name, entry)| (name.clone(), entry.init)).collect();
        let graph = units.shared.graph.get_or_init(|| Arc::new(Graph { inits, ..graph }));
        Ok((Self::from_graph(graph.clone(), replaced.into())?, model))
    }

    /// Keeps the model's `source`, to read frozen weights from again.
    ///
    /// A [`Trainer`](super::Trainer) needs it where those are sharded and its checkpoints
    /// [leave them out](crate::Checkpoints::without_frozen): a lost rank takes its share of them along.
    pub fn keep_source(&mut self, source: VarBuilder<'static>) {
        let inits = self.graph.inits.clone();
        let init = move |spec: &Spec| inits.get(&spec.name).copied().unwrap_or_default();
        let load = move |spec: &Spec| buffer_of(&read(&source, spec, init(spec))?.0.contiguous()?);
        self.replica().frozen_source = Some(Box::new(load));
    }
}

/// This rank's part of a parameter, and what the source has given for it.
fn read(source: &VarBuilder, spec: &Spec, init: Init) -> Result<(Tensor, Tensor)> {
    let dtype = dtype(spec.element_type)?;
    let part = spec.split.as_ref().map(|split| (split.dim, split.ranges[spec.position.tensor_rank()].clone()));
    let (values, given) = read_part(source, (&spec.name, &spec.whole_shape), (init, dtype), part)?;
    Ok((values.to_dtype(dtype)?.to_device(source.device())?, given))
}

fn check_stages(stages: &[usize], position: Position) -> Result<()> {
    let (count, ranks) = (stages.iter().max().map_or(1, |last| last.saturating_add(1)), position.layout.pipeline);
    if count < ranks {
        return Err(DdpError::invalid(format!(
            "a pipeline of {ranks} ranks needs as many stages, and the model has {count}: name more with Units::stage, or \
             take a pipeline of {count}"
        )));
    }
    match (0..count).find(|stage| count > 1 && !stages.contains(stage)) {
        Some(empty) => {
            Err(DdpError::invalid(format!("stage {empty} has no unit: number the stages from 0, without gaps")))
        }
        None => Ok(()),
    }
}

/// Makes the units of a model, inside [`Ddp::build`].
pub struct Units<'a> {
    registry: &'a Registry<'a>,
    inline: bool,
    stage: Cell<usize>,
    /// That of each unit so far.
    stages: RefCell<Vec<usize>>,
    shared: Arc<Shared>,
}

impl Units<'_> {
    /// Puts the units that are wrapped from now on into `stage`, for a [pipeline](Options::pipeline). The first is 0.
    ///
    /// The pipeline's ranks take the stages in turn, and each loads only the weights of its own.
    pub fn stage(&self, stage: usize) -> &Self {
        self.stage.set(stage);
        self
    }

    #[doc(hidden)]
    pub fn tensor_axis(&self) -> TensorAxis {
        TensorAxis::of_model(self.registry.position, self.shared.clone())
    }

    /// Makes a unit of what `constructor` builds from `vb`. Wrap units in the order in which they run.
    ///
    /// The constructor runs again for checks and recomputation, and under `FullShard` for every pass, so it should only
    /// get its tensors and keep them. Two units that get a tensor of the same name share it.
    pub fn wrap<M>(
        &self,
        vb: VarBuilder,
        constructor: impl Fn(VarBuilder) -> candle_core::Result<M> + Send + Sync + 'static,
    ) -> candle_core::Result<Unit<M>> {
        let (index, stage, prefix, dtype) = (self.stages.borrow().len(), self.stage.get(), vb.prefix(), vb.dtype());
        self.stages.borrow_mut().push(stage);
        let Registry { options, source, position, .. } = self.registry;
        let holder = stage % position.layout.pipeline;
        let module = constructor(at_prefix(self.registry.var_builder(Some((index, holder)), dtype), &prefix))?;
        let (device, shared) = (source.device().clone(), self.shared.clone());
        let is_kept = holder == position.pipeline_rank() && !options.strategy.shards_weights();
        let (constructor, module) = (Box::new(constructor), is_kept.then_some(module));
        Ok(Unit(Arc::new(Inner {
            definition: Definition { index, prefix, dtype, device, constructor, module, shared },
            stage,
            recomputes: options.recomputes(),
            is_inline: self.inline,
            is_unchecked: options.check_gradients.into(),
        })))
    }
}

/// The tensors that the model has asked for.
struct Registry<'a> {
    source: VarBuilder<'a>,
    options: Options,
    position: Position,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// The source's variables that have been read, by name, and those of them that the model does not keep.
    seen: Mutex<HashMap<TensorId, String>>,
    replaced: Mutex<Vec<Replaced>>,
    has_variables: AtomicBool,
}

struct Entry {
    spec: Spec,
    init: Init,
    whole: Option<Tensor>,
}

impl Registry<'_> {
    /// `unit` comes with the pipeline rank that holds it.
    fn var_builder(&self, unit: Option<(usize, usize)>, dtype: DType) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(Recorder { registry: self, unit }), dtype, self.source.device().clone())
    }

    /// Notes that the model does not keep what the source has given, if that is a variable.
    fn replace(&self, spec: &Spec, given: &Tensor) -> Result<()> {
        if !given.is_variable() {
            return Ok(());
        }
        self.has_variables.store(true, Ordering::Relaxed);
        // By the time that two such weights are seen to be one, it is too late to tie them.
        if let Some(twin) = self.seen.lock().insert(given.id(), spec.name.clone()) {
            return Err(DdpError::invalid(format!(
                "`{twin}` and `{}` are one variable, which sharding would untie: have both layers ask for one name",
                spec.name
            )));
        }
        let replaced = (spec.role_under(&self.options) == Role::Trained).then(|| Replaced::new(given, &spec.name));
        replaced.transpose().map(|replaced| self.replaced.lock().extend(replaced))
    }

    fn load(&self, spec: &Spec, init: Init) -> Result<Tensor> {
        let (values, given) = read(&self.source, spec, init)?;
        if values.is_variable() {
            self.has_variables.store(true, Ordering::Relaxed);
            return Ok(values);
        }
        self.replace(spec, &given)?;
        Ok(fresh_variable(&values)?)
    }

    fn get(&self, wanted: Spec, init: Init, unit: Option<(usize, usize)>) -> Result<Tensor> {
        let (mut entries, position) = (self.entries.lock(), self.position);
        let new = || Entry {
            spec: Spec { holders: Vec::new(), resident: false, position, ..wanted.clone() },
            init,
            whole: None,
        };
        let Entry { spec, init, whole } = entries.entry(wanted.name.clone()).or_insert_with(new);
        if (&spec.shape, &spec.split, spec.element_type) != (&wanted.shape, &wanted.split, wanted.element_type) {
            return Err(DdpError::invalid(format!(
                "the model asks for `{}` in two shapes, splits or types",
                spec.name
            )));
        }
        spec.units.extend(unit.map(|(unit, _)| unit).filter(|unit| spec.units.last() != Some(unit)));
        let holders = unit.map_or(0..position.layout.pipeline, |(_, holder)| holder..holder + 1);
        spec.holders.extend(holders.clone());
        spec.holders.sort_unstable();
        spec.holders.dedup();

        let role = spec.role_under(&self.options);
        let is_sharded = unit.is_some() && self.options.strategy.shards_weights() && role != Role::Buffer;
        spec.resident |= !is_sharded;
        if is_sharded || !holders.contains(&position.pipeline_rank()) {
            // This module is only built to learn its tensors' names, so they need no memory.
            return Ok(
                Tensor::zeros((), dtype(spec.element_type)?, self.source.device())?.broadcast_as(&spec.shape[..])?
            );
        }
        let whole = match whole {
            Some(whole) => whole,
            None => whole.insert(self.load(spec, *init)?),
        };
        Ok(if role == Role::Frozen { whole.detach() } else { whole.clone() })
    }
}

struct Recorder<'a> {
    registry: &'a Registry<'a>,
    unit: Option<(usize, usize)>,
}

impl SimpleBackend for Recorder<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        let (spec, (whole_shape, split)) =
            (Spec::new(name.into(), shape.dims(), element_type(dtype)?), take_placement().unzip());
        let whole_shape = whole_shape.unwrap_or_else(|| shape.into_dims());
        Ok(self.registry.get(Spec { whole_shape, split, ..spec }, init, self.unit)?)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let shape = self.registry.source.get_unchecked_dtype(name, dtype)?.shape().clone();
        self.get(shape, name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.registry.source.contains_tensor(name)
    }
}

impl std::fmt::Debug for Units<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Units").field("count", &self.stages.borrow().len()).finish_non_exhaustive()
    }
}
