//! Handing the weights that a rank keeps whole to the core, and back to the user's module.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use burn::module::Module;
use burn::tensor::Device;

use super::graph::{Graph, Link, with_values};
use super::tensors::AnyTensor;
use super::walk;
use crate::Result;
use crate::model::Role;

/// Runs `work`, in which the core may read the module's weights.
pub(super) fn lend<M: Module, R>(graph: &Graph, module: &M, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let outcome = show(graph, module).and_then(|()| work());
    graph.wholes.iter().flatten().for_each(|storage| storage.clear());
    outcome
}

/// Moves the weights to the core, which may then change them in place. [`give_back`] must follow.
pub(super) fn take<M: Module>(graph: &Graph, module: &mut M) -> Result<()> {
    show(graph, module)?;
    walk::map(module, ("", None), |field, param| {
        Ok(graph.wholes[graph.index_of(field)?].as_ref().map(|_| param.blank()))
    })
}

/// Older copies of the module's sharded units are out of date from now on.
pub(super) fn give_back<M: Module>(graph: &Arc<Graph>, module: &mut M) -> Result<()> {
    graph.version.fetch_add(1, Ordering::Relaxed);
    // Tied fields get one tensor, so that Burn adds up its gradients.
    let mut tensors = HashMap::<usize, Box<dyn AnyTensor>>::new();
    walk::map(module, ("", Some(Box::new(graph.link()))), |field, param| {
        let index = graph.index_of(field)?;
        let Some(storage) = &graph.wholes[index] else { return Ok(None) };
        let tensor = match tensors.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(first) => {
                let like = param.tensor();
                first.insert(like.like(storage.take(&like.device())?))
            }
        };
        Ok(Some(param.with(tensor.boxed())))
    })
}

/// A copy of the module that is no part of the model, and has all weights.
pub(super) fn gather<M: Module>(graph: &Graph, module: &M) -> Result<M> {
    graph.check(module)?;
    // Either gives it running statistics of its own.
    let mut copy =
        if module.devices().iter().any(Device::is_autodiff) { module.clone().train() } else { module.valid() };
    let (mut gathered, nowhere) = (HashMap::new(), Link { graph: Weak::new(), version: 0 });
    walk::map(&mut copy, ("", Some(Box::new(nowhere))), |field, param| {
        let index = graph.index_of(field)?;
        if !graph.specs[index].resident && !gathered.contains_key(&index) {
            gathered.extend(graph.gather_weights(graph.specs[index].units[0], None)?);
        }
        Ok(gathered.get(&index).map(|flat| with_values(param, flat)))
    })?;
    Ok(copy)
}

fn show<M: Module>(graph: &Graph, module: &M) -> Result<()> {
    graph.check(module)?;
    if graph.specs.iter().any(|spec| spec.role == Role::Buffer) {
        // Burn holds back updates of running statistics until something, such as `valid`, asks for them.
        drop(module.valid());
    }
    walk::visit(module, "", |field, param| {
        let index = graph.index_of(field)?;
        // Of tied fields, Burn's optimizer updates only the first.
        let storage = graph.wholes[index].as_ref().filter(|_| graph.specs[index].name == field.path);
        storage.into_iter().for_each(|storage| storage.put(param.tensor().flat()));
        Ok(())
    })
}
