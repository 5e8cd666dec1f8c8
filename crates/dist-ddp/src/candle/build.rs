//! Building a model of units, without ever holding all of a sharded one.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor, TensorId};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use dist_collectives::Communicator;
use dist_engine::CallSite;
use parking_lot::Mutex;

use super::ddp::{Ddp, untie};
use super::device::{DeviceComm, buffer_of, dtype, element_type, fresh_variable};
use super::graph::Graph;
use super::unit::{Definition, Inner, Shared, Unit, at_prefix};
use super::variables::Replaced;
use crate::agree::if_all_succeed;
use crate::model::{Role, Spec};
use crate::replica::builders;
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
        let among = DeviceComm::open(builders, source.device(), &options)?;
        let overlaps = options.overlap && comm.world_size() > 1;
        let inline = options.strategy == Strategy::NoShard && !overlaps && !options.recomputes();
        let registry = Registry { source, options: options.clone(), entries: Mutex::default() };
        let units = Units { registry: &registry, inline, count: Cell::new(0), shared: Arc::default() };
        let model = model(registry.var_builder(None, registry.source.dtype()), &units);
        let model = if_all_succeed(builders, model.map_err(DdpError::from))?;

        let entries = std::mem::take(&mut *registry.entries.lock());
        let tensors = entries.values().map(|Entry { spec, whole, .. }| (spec.clone(), whole.clone()));
        let (parameters, wholes) = if_all_succeed(builders, untie(tensors))?;

        let named = |entry: &Entry| Some((entry.whole.as_ref()?.id(), entry.spec.name.clone()));
        let (seen, replaced) = (Mutex::new(entries.values().filter_map(named).collect()), Mutex::new(Vec::new()));
        let load = |spec: &Spec| {
            let values = read(&registry.source, spec, entries[&spec.name].init)?;
            if values.is_variable() {
                check_untied(&mut seen.lock(), &values, &spec.name)?;
                replaced.lock().extend((spec.role == Role::Trained).then(|| Replaced::new(&values, &spec.name)));
            }
            buffer_of(&values.contiguous()?)
        };
        let graph = Graph::new(Replica::build(comm, &among, parameters, options, &load)?, wholes, units.count.get());
        let inits = entries.iter().map(|(name, entry)| (name.clone(), entry.init)).collect();
        let graph = units.shared.graph.get_or_init(|| Arc::new(Graph { inits, ..graph }));
        Ok((Self::from_graph(graph.clone(), replaced.into_inner().into_iter().collect::<Result<_>>()?)?, model))
    }

    /// Keeps the model's `source`, to read frozen weights from again.
    ///
    /// A [`Trainer`](super::Trainer) needs it where those are sharded and its checkpoints
    /// [leave them out](crate::Checkpoints::without_frozen): a lost rank takes its share of them along.
    pub fn keep_source(&mut self, source: VarBuilder<'static>) {
        let inits = self.graph.inits.clone();
        let init = move |spec: &Spec| inits.get(&spec.name).copied().unwrap_or_default();
        let load = move |spec: &Spec| buffer_of(&read(&source, spec, init(spec))?.contiguous()?);
        self.replica().frozen_source = Some(Box::new(load));
    }
}

fn read(source: &VarBuilder, spec: &Spec, init: Init) -> Result<Tensor> {
    let dtype = dtype(spec.element_type)?;
    let values = source.get_with_hints_dtype(&spec.shape[..], &spec.name, init, dtype)?;
    Ok(values.to_dtype(dtype)?.to_device(source.device())?)
}

/// Only rank 0 gets to see that two sharded weights are one variable of the source, and by then it is too late.
fn check_untied(seen: &mut HashMap<TensorId, String>, values: &Tensor, name: &str) -> Result<()> {
    seen.insert(values.id(), name.to_owned()).map_or(Ok(()), |twin| {
        Err(DdpError::invalid(format!(
            "`{twin}` and `{name}` are one variable, which sharding would untie: have both layers ask for one name"
        )))
    })
}

/// Makes the units of a model, inside [`Ddp::build`].
pub struct Units<'a> {
    registry: &'a Registry<'a>,
    inline: bool,
    count: Cell<usize>,
    shared: Arc<Shared>,
}

impl Units<'_> {
    /// Makes a unit of what `constructor` builds from `vb`. Wrap units in the order in which they run.
    ///
    /// The constructor runs again for checks and recomputation, and under `FullShard` for every pass, so it should only
    /// get its tensors and keep them. Two units that get a tensor of the same name share it.
    pub fn wrap<M>(
        &self,
        vb: VarBuilder,
        constructor: impl Fn(VarBuilder) -> candle_core::Result<M> + Send + Sync + 'static,
    ) -> candle_core::Result<Unit<M>> {
        let (index, prefix, dtype) = (self.count.replace(self.count.get() + 1), vb.prefix(), vb.dtype());
        let module = constructor(at_prefix(self.registry.var_builder(Some(index), dtype), &prefix))?;
        let Registry { options, source, .. } = self.registry;
        let (device, shared) = (source.device().clone(), self.shared.clone());
        let (constructor, module) = (Box::new(constructor), (!options.strategy.shards_weights()).then_some(module));
        Ok(Unit(Arc::new(Inner {
            definition: Definition { index, prefix, dtype, device, constructor, module, shared },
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
    entries: Mutex<BTreeMap<String, Entry>>,
}

struct Entry {
    spec: Spec,
    init: Init,
    whole: Option<Tensor>,
}

impl Registry<'_> {
    fn var_builder(&self, unit: Option<usize>, dtype: DType) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(Recorder { registry: self, unit }), dtype, self.source.device().clone())
    }

    fn load(&self, spec: &Spec, init: Init) -> Result<Tensor> {
        let values = read(&self.source, spec, init)?;
        Ok(if values.is_variable() { values } else { fresh_variable(&values)? })
    }

    fn get(&self, wanted: Spec, init: Init, unit: Option<usize>) -> Result<Tensor> {
        let mut entries = self.entries.lock();
        let new = || Entry { spec: wanted.clone(), init, whole: None };
        let Entry { spec, init, whole } = entries.entry(wanted.name.clone()).or_insert_with(new);
        if (&spec.shape, spec.element_type) != (&wanted.shape, wanted.element_type) {
            return Err(DdpError::invalid(format!("the model asks for `{}` in two shapes or types", spec.name)));
        }
        spec.units.extend(unit.filter(|unit| spec.units.last() != Some(unit)));

        let role = spec.role_under(&self.options);
        if unit.is_some() && self.options.strategy.shards_weights() && role != Role::Buffer {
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
    unit: Option<usize>,
}

impl SimpleBackend for Recorder<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        Ok(self.registry.get(Spec::new(name.into(), shape.dims(), element_type(dtype)?), init, self.unit)?)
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
        f.debug_struct("Units").field("count", &self.count.get()).finish_non_exhaustive()
    }
}
