//! The parts of a model whose weights are gathered together.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;
use dist_engine::CallSite;

use super::backward::{Call, Run, Weights, draw_seed};
use super::graph::{Graph, Link};
use super::tensors::{Tensors, floats};
use super::walk;
use crate::{DdpError, Result};

/// A block of a model, such as a transformer layer, whose weights a sharding [`Strategy`](crate::Strategy) may spread
/// over the ranks. It adds nothing to paths or records, and outside a [`Ddp`](super::Ddp) it is only its module.
///
/// Whatever of Burn's reads a sharded unit, such as `into_record`, gathers its weights, and panics if that fails.
/// [`Ddp::gather`](super::Ddp::gather) gives an error instead.
#[derive(Clone, Debug)]
pub struct Unit<M> {
    module: M,
    /// With its path, where it is sharded or recomputed.
    link: Option<(Link, String)>,
    is_sharded: bool,
    is_valid: bool,
}

impl<M: Module + 'static> Unit<M> {
    /// Makes `module` a unit. One inside another is only its module.
    pub fn new(module: M) -> Self {
        Self { module, link: None, is_sharded: false, is_valid: false }
    }

    /// Runs `forward` on the module, with its weights. Where they are sharded, the backward pass runs it again.
    ///
    /// So all tensors that need a gradient must come in through `input`, and be used nowhere else: put a skip connection
    /// inside `forward`.
    #[track_caller]
    pub fn forward<I: Tensors, O: Tensors>(&self, input: I, forward: impl Fn(&M, I) -> O + 'static) -> Result<O> {
        let _call = CallSite::enter("Unit::forward");
        let Some((graph, unit)) = self.model()? else { return Ok(forward(&self.module, input)) };
        let inputs = floats(&input);
        let is_trained = !self.is_valid && graph.members[unit].iter().any(|&index| graph.is_trained(index));
        let is_tracked = is_trained || inputs.iter().any(|input| input.is_tracked());
        let next = Some(unit + 1).filter(|&next| next < graph.units.len());
        let module = graph.gather(self.module.clone(), (unit, next), |_, it| it.with(it.tensor().cut(false)))?;
        if !is_tracked {
            return Ok(forward(&module, input));
        }
        let seed = draw_seed(&graph.device)?;
        graph.device.seed(seed);
        let output = forward(&module, input.clone().map_floats(&mut |input| input.cut(false)));
        if floats(&output).iter().any(|output| output.is_tracked()) {
            return Err(self.refuse("uses a tensor that needs a gradient, and is not in its input"));
        }
        let mut outputs = Vec::new();
        let output = output.map_floats(&mut |output| {
            let [output, anchor] = output.anchored();
            outputs.push([output.boxed(), anchor]);
            output
        });

        let (this, model) = (self.clone(), graph.clone());
        let repeat = Box::new(move |next| {
            // Both make running statistics of their own, which a second run must not update again.
            let module = if this.is_valid { this.module.valid() } else { this.module.clone().train() };
            let mut weights = Weights::new();
            let module = model.gather(module, (unit, next), |index, param| {
                let leaf = param.tensor().cut(model.is_trained(index));
                weights.push((index, leaf.boxed()));
                param.with(leaf)
            })?;
            let input = input.clone().map_floats(&mut |input| input.cut(input.is_tracked()));
            Ok(Run { weights, inputs: floats(&input), outputs: floats(&forward(&module, input)) })
        });
        Call { graph, unit, seed, inputs, outputs, repeat }.record()?;
        Ok(output)
    }
}

impl<M: Module> Unit<M> {
    /// Its model and its number there, unless it is only its module.
    fn model(&self) -> Result<Option<(Arc<Graph>, usize)>> {
        let Some((link, path)) = &self.link else { return Ok(None) };
        let graph = link.graph.upgrade().filter(|graph| graph.version.load(Ordering::Relaxed) == link.version);
        match graph {
            Some(graph) => Ok(graph.units.iter().position(|unit| unit == path).map(|unit| (graph, unit))),
            None if self.is_sharded => Err(self.refuse(
                "is sharded, and its Ddp has taken a step since this copy was made, or is gone: keep a copy with \
                 Ddp::gather",
            )),
            None => Ok(None),
        }
    }

    fn version(&self) -> Option<u64> {
        self.link.as_ref().filter(|_| self.is_sharded).map(|(link, _)| link.version)
    }

    fn refuse(&self, reason: &str) -> DdpError {
        DdpError::invalid(format!("unit `{}` {reason}", self.link.as_ref().map_or("", |(_, path)| path)))
    }

    /// The module with its weights, for Burn's methods, which cannot fail.
    fn gathered(&self) -> M {
        let gather = || match self.model()? {
            Some((graph, unit)) if self.is_sharded => graph.gather(self.module.clone(), (unit, None), |_, param| param),
            _ => Ok(self.module.clone()),
        };
        gather().unwrap_or_else(|error: DdpError| panic!("{error}"))
    }

    /// A sharded unit whose weights Burn changes is no longer a part of its model.
    fn changed(self, change: impl FnOnce(M) -> M) -> Self {
        if self.is_sharded {
            return Self { module: change(self.gathered()), link: None, is_sharded: false, ..self };
        }
        Self { module: change(self.module), ..self }
    }
}

impl<M: Module> Module for Unit<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        if walk::is_running() {
            walk::through_unit(self.version(), |_: Option<(Link, _)>| self.module.visit(visitor));
        } else {
            self.gathered().visit(visitor);
        }
    }

    fn map<V: ModuleMapper>(self, mapper: &mut V) -> Self {
        if !walk::is_running() {
            return self.changed(|module| module.map(mapper));
        }
        walk::through_unit(self.version(), |link: Option<(Link, String)>| {
            let unit = Self { module: self.module.map(mapper), ..self };
            let Some((link, path)) = link else { return unit };
            let Some(graph) = link.graph.upgrade() else { return Self { link: None, is_sharded: false, ..unit } };
            let is_sharded = graph.units.iter().position(|unit| *unit == path).is_some_and(|at| graph.is_sharded(at));
            Self { link: (is_sharded || graph.recomputes).then_some((link, path)), is_sharded, ..unit }
        })
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        // Burn's learner does this to any model.
        if self.is_sharded && self.module.devices() == [device.clone()] {
            return self;
        }
        self.changed(|module| module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed(|module| module.to_device(device))
    }

    fn materialize(self) -> Self {
        Self { link: None, ..self.changed(M::materialize) }
    }

    fn train(self) -> Self {
        Self { module: self.module.train(), is_valid: false, ..self }
    }

    fn valid(&self) -> Self {
        Self { module: self.module.valid(), link: self.link.clone(), is_sharded: self.is_sharded, is_valid: true }
    }

    fn num_params(&self) -> usize {
        self.module.num_params()
    }
}

impl<M: ModuleDisplay> ModuleDisplayDefault for Unit<M> {
    fn content(&self, content: Content) -> Option<Content> {
        self.module.content(content)
    }

    fn num_params(&self) -> usize {
        self.module.num_params()
    }
}

impl<M: ModuleDisplay> ModuleDisplay for Unit<M> {
    fn format(&self, settings: DisplaySettings) -> String {
        self.module.format(settings)
    }
}
