//! The names that a rank's tensors have in a checkpoint, and which elements of each it writes and reads.

use std::collections::{BTreeMap, HashSet};

use dist_collectives::{Communicator, share};

use super::Piece;
use super::manifest::{Digests, TensorEntry, WEIGHTS};
use super::read::Checkpoint;
use crate::agree::check_equal;
use crate::layout::overlap;
use crate::model::{Groups, Model, Spec};
use crate::optim::OptimizerState;
use crate::{Buffer, DdpError, Result};

type Entries = BTreeMap<String, TensorEntry>;

/// All that a rank saves or loads.
pub(crate) struct Tensors<'a, B: Buffer> {
    model: &'a Model<B>,
    groups: &'a Groups<B::Comm>,
    held: Vec<Held<'a, B>>,
}

/// This rank's copy of a tensor of the checkpoint, or of a share of it.
struct Held<'a, B> {
    name: String,
    spec: &'a Spec,
    values: B,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Whole,
    Share,
    /// A hook's. It starts from zero if the checkpoint lacks it, since a run may turn to a hook when it resumes.
    Optional,
    /// Whole, and different on each rank. Rank 0's has the plain name.
    PerRank,
}

impl<'a, B: Buffer> Tensors<'a, B> {
    /// Where ranks train alone, each has an optimizer state of its own.
    pub(crate) fn new(
        model: &'a Model<B>,
        groups: &'a Groups<B::Comm>,
        (optimizer, trains_alone): (&[OptimizerState<B>], bool),
        hook: Vec<(&'static str, usize, B)>,
    ) -> Self {
        let mut held = Vec::new();
        let mut hold = |prefix: &str, index: usize, values: &B, kind| {
            let spec = &model.specs[index];
            held.push(Held { name: format!("{prefix}{}", spec.name), spec, values: values.clone(), kind });
        };
        for index in 0..model.specs.len() {
            model.wholes[index].iter().for_each(|whole| hold(WEIGHTS, index, whole, Kind::Whole));
            model.shares[index].iter().for_each(|share| hold(WEIGHTS, index, share, Kind::Share));
        }
        let kind = if trains_alone { Kind::PerRank } else { Kind::Share };
        for OptimizerState { index, buffers, .. } in optimizer {
            buffers.iter().for_each(|(name, buffer)| hold(&format!("optimizer/{name}/"), *index, buffer, kind));
        }
        hook.iter().for_each(|(name, index, values)| hold(&format!("{name}/"), *index, values, Kind::Optional));
        Self { model, groups, held }
    }

    /// Leaves out the weights that have a digest.
    pub(crate) fn without(mut self, frozen: &Digests) -> Self {
        self.held.retain(|held| !(held.name.starts_with(WEIGHTS) && frozen.contains_key(&held.spec.name)));
        self
    }

    /// The whole checkpoint's tensors, and the pieces that this rank writes. Collective.
    pub(crate) fn to_write(&self) -> Result<(Entries, Vec<Piece<B>>)> {
        let (comm, mut entries, mut pieces) = (self.groups.host(), Vec::new(), Vec::new());
        let mut names = HashSet::with_capacity(self.held.len());
        // A parameter that is held both whole and as a share is saved once.
        for held in self.held.iter().filter(|held| names.insert(&held.name)) {
            entries.push((held.name.clone(), held.entry()?));
            let mut piece = self.piece(held, held.name.clone());
            if held.kind == Kind::PerRank {
                piece.name = of_rank(comm.rank(), &held.name);
            } else {
                // Ranks that have the same elements each write a part of them.
                let holders = self.groups.holders(held.kind == Kind::Share);
                let all = piece.start..piece.start + piece.values.len();
                let owned = if self.model.position.layout.is_split() { overlap(&all, &held.spec.owned()) } else { all };
                let part = share(owned.len(), holders.rank(), holders.world_size());
                let skipped = owned.start - piece.start + part.start;
                (piece.start, piece.values) =
                    (piece.start + skipped, piece.values.slice(skipped..skipped + part.len()));
            }
            pieces.push(piece);
        }
        let mut entries = BTreeMap::from_iter(entries);
        if let Some(pipeline) = &self.groups.pipeline {
            // Their JSON leaves fields out, which the ranks' own encoding cannot.
            let own = serde_json::to_string(&entries).expect("names and numbers are JSON");
            for theirs in pipeline.all_gather_values(&own)? {
                entries.extend(
                    serde_json::from_str::<Entries>(&theirs).map_err(|error| DdpError::invalid(error.to_string()))?,
                );
            }
        }
        check_same_tensors(comm, &entries)?;
        for held in self.held.iter().filter(|held| held.kind == Kind::PerRank && comm.rank() == 0) {
            let entry = held.entry()?;
            entries.extend((1..comm.world_size()).map(|rank| (of_rank(rank, &held.name), entry.clone())));
        }
        Ok((entries, pieces))
    }

    /// The pieces to fill from `checkpoint`, and the buffers that it has nothing for. Fails unless it fits.
    pub(crate) fn to_read(&self, checkpoint: &Checkpoint) -> Result<(Vec<Piece<B>>, Vec<B>)> {
        let (found, mut pieces, mut lacking) = (&checkpoint.contents().tensors, Vec::new(), Vec::new());
        let refuse = |reason: String| Err(checkpoint.refuse(reason));
        for held in &self.held {
            let own = (held.kind == Kind::PerRank).then(|| of_rank(self.groups.host().rank(), &held.name));
            let name = own.filter(|own| found.contains_key(own)).unwrap_or_else(|| held.name.clone());
            let needed = held.entry()?;
            match found.get(&name) {
                Some(it) if (it.dtype, &it.shape) == (needed.dtype, &needed.shape) => {
                    pieces.push(self.piece(held, name))
                }
                _ if held.kind == Kind::Optional => lacking.push(held.values.clone()),
                Some(it) => return refuse(format!("its `{name}` is {it}, but this run needs {needed}")),
                None => return refuse(format!("it has no `{name}`")),
            }
        }
        let held: HashSet<_> = self.held.iter().map(|held| held.name.as_str()).collect();
        for name in found.keys().filter(|name| !held.contains(name.as_str())) {
            let is_elsewhere =
                |name: &&str| self.model.index_of(name).is_some_and(|index| !self.model.specs[index].is_here());
            if let Some(extra) = name.strip_prefix(WEIGHTS).filter(|name| !is_elsewhere(name)) {
                return refuse(format!("it has a parameter `{extra}`, which this model lacks"));
            }
            let parameter =
                name.strip_prefix("optimizer/").and_then(|rest| self.model.index_of(rest.split_once('/')?.1));
            if parameter.is_some_and(|index| self.model.trained(index).is_some()) {
                return refuse(format!("it has `{name}`, which this optimizer would drop"));
            }
        }
        Ok((pieces, lacking))
    }

    fn piece(&self, held: &Held<B>, name: String) -> Piece<B> {
        let start = if held.kind == Kind::Share { self.model.shard.share(held.spec.len()).start } else { 0 };
        Piece { name, region: held.spec.split.as_ref().map(|_| held.spec.region()), start, values: held.values.clone() }
    }
}

impl<B: Buffer> Held<'_, B> {
    fn entry(&self) -> Result<TensorEntry> {
        let aliases = if self.name.starts_with(WEIGHTS) { self.spec.aliases.clone() } else { Vec::new() };
        let is_factor = self.kind == Kind::Optional && self.values.len() != self.spec.len();
        let shape = if is_factor { vec![self.values.len()] } else { self.spec.whole_shape.clone() };
        TensorEntry::new(self.values.element_type(), shape, aliases)
    }
}

fn of_rank(rank: usize, name: &str) -> String {
    if rank == 0 { name.to_owned() } else { format!("rank-{rank}/{name}") }
}

/// Ranks whose optimizers differ would leave holes in some tensors.
fn check_same_tensors(comm: &Communicator, tensors: &Entries) -> Result<()> {
    let names: Vec<_> = tensors.keys().map(String::as_str).collect();
    let summary = format!("{} tensors with the checksum {}", names.len(), crc32fast::hash(names.join("\n").as_bytes()));
    let what = "what to save, which a rank in `join` knows only of our AdamW and Sgd";
    check_equal(what, comm.all_gather_values(&summary)?.into_iter().enumerate())
}
