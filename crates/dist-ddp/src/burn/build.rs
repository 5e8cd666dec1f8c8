//! Making a model of the core out of a Burn module.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::tensor::Device;
use dist_collectives::Communicator;

use super::graph::Graph;
use super::memory::{buffer_of, element_type};
use super::walk::{self, AnyParam};
use super::weights::give_back;
use crate::agree::if_all_succeed;
use crate::layout::Position;
use crate::model::{Role, Spec};
use crate::replica::builders;
use crate::{Buffer, DdpError, Options, Parameter, Replica, Result};

/// A parameter as the module came with it.
struct Source {
    spec: Spec,
    param: Box<dyn AnyParam>,
    /// Whether some field outside all units holds it.
    is_outside: bool,
}

/// Distributes `module`. A sharded weight that is still lazy is initialised only by rank 0, for as long as it sends it.
/// Where ranks may be lost, that is until all weights have arrived.
pub(super) fn build<M: Module>(comm: &Communicator, module: &mut M, options: Options) -> Result<Arc<Graph>> {
    let among = &builders(comm, &options)?;
    let (sources, units, device) = if_all_succeed(among, describe(module, &options))?;
    let ids = sources.values().map(|source| source.param.id()).collect();
    // In this order, a seed gives the same weights under every strategy.
    sources.values().filter(|source| source.is_outside).for_each(|source| drop(source.param.tensor()));
    let parameter = |Source { spec, param, .. }: &Source| {
        let values = spec.resident.then(|| buffer_of(param.tensor().flat())).transpose()?;
        Ok(Parameter { spec: spec.clone(), values })
    };
    let parameters = if_all_succeed(among, sources.values().map(parameter).collect::<Result<Vec<_>>>())?;

    let sharded = sources.into_values().filter(|source| !source.spec.resident);
    let sharded = RefCell::new(HashMap::<_, _>::from_iter(sharded.map(|source| (source.param.id(), source))));
    let id_of = HashMap::<_, _>::from_iter(sharded.borrow().iter().map(|(id, source)| (source.spec.name.clone(), *id)));
    walk::map(module, ("", None), |_, param| Ok(sharded.borrow().contains_key(&param.id()).then(|| param.blank())))?;
    // A lazy weight can be initialised only once, and a loss has it sent again.
    let may_load_again = options.fault_tolerant;
    let replica = Replica::build(comm, among, parameters, (options, Position::default()), &|spec| {
        let (mut sharded, id) = (sharded.borrow_mut(), id_of[&spec.name]);
        let source = &sharded[&id];
        let values = buffer_of(source.param.tensor().flat())?;
        if values.element_type() != spec.element_type || source.param.tensor().shape() != spec.shape {
            return Err(DdpError::invalid(format!(
                "`{}` changes when it is initialised: call its val() first",
                spec.name
            )));
        }
        if !may_load_again {
            sharded.remove(&id);
        }
        Ok(values)
    });
    if replica.is_err() {
        walk::map(module, ("", None), |_, param| Ok(sharded.borrow().get(&param.id()).map(|it| it.param.boxed())))?;
    }
    let graph = Arc::new(Graph::new(replica?, ids, units, device));
    give_back(&graph, module)?;
    Ok(graph)
}

type Description = (BTreeMap<String, Source>, Vec<String>, Device);

/// The parameters by their first paths, the paths of the units that have any, and the first trained one's device.
fn describe<M: Module>(module: &M, options: &Options) -> Result<Description> {
    let (mut sources, mut first_paths) = (BTreeMap::<String, Source>::new(), HashMap::<ParamId, String>::new());
    let (mut units, mut device, mut paths) = (Vec::<String>::new(), None, HashSet::new());
    walk::visit(module, "", |field, param| {
        if field.version.is_some() {
            return Err(DdpError::invalid("the module is sharded already: give Ddp::new a copy from Ddp::gather"));
        }
        if !paths.insert(field.path.clone()) {
            return Err(DdpError::invalid(format!("two parameters have the path `{}`", field.path)));
        }
        let first = first_paths.entry(param.id()).or_insert_with(|| field.path.clone());
        let like = param.blank().tensor();
        if like.is_tracked() {
            device.get_or_insert_with(|| like.device());
        }
        let spec = Spec::new(first.clone(), &like.shape(), element_type(like.dtype())?);
        let source = sources.entry(first.clone()).or_insert(Source { spec, param: param.boxed(), is_outside: false });
        source.spec.aliases.extend((*first != field.path).then(|| field.path.clone()));
        if !like.is_tracked() {
            source.spec.role = Role::Frozen;
        }
        match &field.unit {
            None => source.is_outside = true,
            Some(unit) => {
                units.extend((units.last() != Some(unit)).then(|| unit.clone()));
                source.spec.units.push(units.len() - 1);
                source.spec.units.dedup();
            }
        }
        Ok(())
    })?;
    let running = running_states(module)?;
    for Source { spec, param, is_outside } in sources.values_mut() {
        if running.contains(&param.id()) {
            spec.role = Role::Buffer;
        }
        *is_outside |= spec.role_under(options) == Role::Buffer;
        spec.resident = *is_outside || !options.strategy.shards_weights();
    }
    let device = device.ok_or_else(|| {
        DdpError::invalid("the module has no trainable parameter: build it on an autodiff device, or call its train()")
    })?;
    Ok((sources, units, device))
}

/// A `RunningState` looks like a frozen parameter, but it stays so whatever a mapper gives it.
fn running_states<M: Module>(module: &M) -> Result<HashSet<ParamId>> {
    let (mut copy, mut found) = (module.clone(), HashSet::new());
    walk::map(&mut copy, ("", None), |_, param| {
        // A copy shares its running states with the module, so their values must stay. They are never lazy.
        let param = if param.is_lazy() { param.blank() } else { param.boxed() };
        Ok(Some(param.with(param.tensor().cut(true))))
    })?;
    walk::visit(&copy, "", |_, param| {
        let tensor = param.tensor();
        found.extend((tensor.device().is_autodiff() && !tensor.is_tracked()).then(|| param.id()));
        Ok(())
    })?;
    Ok(found)
}
