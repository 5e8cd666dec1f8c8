//! Taking a model's weights out, however it is sharded or split.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use candle_core::Tensor;
use dist_collectives::ReduceOp;
use dist_engine::CallSite;
use dist_nn::Lora;

use super::ddp::Ddp;
use super::device::buffer_of;
use super::graph::Graph;
use crate::agree::from_rank_zero;
use crate::announce::Call;
use crate::checkpoint::{TensorEntry, write_weights};
use crate::model::{Role, Spec};
use crate::{Buffer, DdpError, Memory, Result};

impl Ddp {
    /// A copy of the whole model on every rank, however it is sharded. Collective.
    #[track_caller]
    pub fn weights(&mut self) -> Result<HashMap<String, Tensor>> {
        let _call = CallSite::enter("Ddp::weights");
        self.weights_where(|_| true)
    }

    /// The same of only the parameters that are trained, such as adapters. Collective.
    #[track_caller]
    pub fn trained_weights(&mut self) -> Result<HashMap<String, Tensor>> {
        let _call = CallSite::enter("Ddp::trained_weights");
        self.weights_where(|spec| spec.role == Role::Trained)
    }

    fn weights_where(&mut self, test: impl Fn(&Spec) -> bool) -> Result<HashMap<String, Tensor>> {
        self.replica().begin_call(Call::Weights)?;
        let (specs, mut reader, mut weights) = (&self.graph.specs, Reader::new(&self.graph), HashMap::new());
        let mut indices: Vec<_> = (0..specs.len()).filter(|&index| test(&specs[index])).collect();
        indices.sort_by_key(|&index| specs[index].units.first());
        for index in indices {
            let tensor = reader.get(index)?;
            let tensor = if specs[index].resident { tensor.copy()? } else { tensor };
            weights.extend(specs[index].names().map(|name| (name.to_owned(), tensor.clone())));
        }
        self.replica().synchronize()?;
        Ok(weights)
    }

    /// Has rank 0 write the model to one safetensors file, with [`Lora`] adapters merged into their layers. Collective.
    ///
    /// It holds one unit at a time. `file` is replaced only when the new one is complete.
    #[track_caller]
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        let _call = CallSite::enter("Ddp::export");
        self.replica().begin_call(Call::Export)?;
        let comm = self.replica().groups.host().clone();
        let takes_part = comm.rank() == 0 || self.graph.position.layout.is_split();
        let written =
            if takes_part { export(&self.graph, (comm.rank() == 0).then_some(file.as_ref())) } else { Ok(()) };
        if written.as_ref().is_err_and(|error| error.transport_error().is_some()) {
            return written;
        }
        self.replica().begin_call(Call::Export)?;
        from_rank_zero(&comm, || written)
    }
}

/// Without a `file`, it only brings its parts.
fn export(graph: &Graph, file: Option<&Path>) -> Result<()> {
    let named = graph.specs.iter().enumerate().flat_map(|(index, spec)| spec.names().map(move |name| (name, index)));
    let index_of: HashMap<_, _> = named.collect();
    let adapters: HashMap<_, _> = index_of.keys().filter_map(|name| Lora::tensors_beside(name)).collect();
    let adapter_of = |name: &str| adapters.get(name).filter(|_| index_of.contains_key(name));
    let is_merged = |name: &str| Lora::tensors_beside(name).is_some_and(|(weight, _)| adapter_of(&weight).is_some());
    let mut tensors = Vec::new();
    for (&name, &index) in index_of.iter().filter(|(name, _)| !is_merged(name)) {
        let spec = &graph.specs[index];
        tensors.push((name, TensorEntry::new(spec.element_type, spec.whole_shape.clone(), Vec::new())?, spec));
    }
    tensors.sort_by_key(|(name, _, spec)| (Reverse(spec.element_type.size()), spec.units.first(), *name));

    let mut reader = Reader::new(graph);
    let mut get = |name: &str| match index_of.get(name) {
        Some(&index) => reader.get(index),
        None => Err(DdpError::invalid(format!("an adapter cannot be merged without `{name}`"))),
    };
    let mut merged = tensors.iter().map(|(name, ..)| match (get(name)?, adapter_of(name)) {
        (weight, Some([a, b, scale])) => Ok(Lora::merged(&weight, [&get(a)?, &get(b)?, &get(scale)?])?),
        (weight, None) => Ok::<_, DdpError>(weight),
    });
    let written = file.map_or(Ok(()), |file| {
        write_weights(file, tensors.iter().map(|(name, entry, _)| (*name, entry)), |writer| {
            merged.try_for_each(|weight| buffer_of(&weight?)?.read(|bytes| writer.write(bytes))?)
        })
    });
    // The other ranks go through all tensors, also if the disk is full.
    if graph.position.layout.is_split() && matches!(written, Ok(()) | Err(DdpError::Io { .. })) {
        merged.try_for_each(|weight| weight.map(drop))?;
    }
    written
}

/// Gives whole parameters, and keeps the last unit that it has gathered for one.
struct Reader<'a> {
    graph: &'a Graph,
    gathered: HashMap<usize, Tensor>,
}

impl<'a> Reader<'a> {
    fn new(graph: &'a Graph) -> Self {
        Self { graph, gathered: HashMap::new() }
    }

    /// Where the model is split, all ranks must ask for the same parameters in the same order.
    fn get(&mut self, index: usize) -> Result<Tensor> {
        let (graph, spec) = (self.graph, &self.graph.specs[index]);
        if !graph.position.layout.is_split() {
            return self.part(index);
        }
        let (whole, size) =
            (<Tensor as Memory>::zeros(spec.element_type, &spec.whole_shape)?, spec.element_type.size());
        let part = spec.is_here().then(|| buffer_of(&self.part(index)?)).transpose()?;
        let (groups, region) = (graph.replica.lock().groups.clone(), spec.region());
        whole.write(|whole| {
            let mut place = |part: &[u8]| {
                for (at, run) in region.runs(&spec.whole_shape, spec.owned()) {
                    whole[at * size..][..run.len() * size].copy_from_slice(&part[run.start * size..run.end * size]);
                }
            };
            part.iter().try_for_each(|part| part.read(&mut place))?;
            Ok::<_, DdpError>(groups.other_parts().try_for_each(|comm| comm.allreduce(whole, ReduceOp::BitOr))?)
        })??;
        Ok(whole.detach().to_device(groups.world.device())?)
    }

    fn part(&mut self, index: usize) -> Result<Tensor> {
        if let Some(known) = self.graph.wholes[index].as_ref().or(self.gathered.get(&index)) {
            return Ok(known.detach());
        }
        self.gathered.clear();
        let unit = self.graph.replica.lock().reducer.gather(self.graph.specs[index].units[0], None)?;
        self.gathered.extend(unit.iter().map(|(index, buffer)| (*index, buffer.parts().0.detach())));
        Ok(self.gathered[&index].clone())
    }
}
