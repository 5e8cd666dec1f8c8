//! What a model consists of, and the check that all ranks have the same one.

use std::ops::Range;

use dist_collectives::{Communicator, ElementType};

use crate::agree::{first_difference, suspect};
use crate::error::list;
use crate::layout::{Position, Region, Split};
use crate::{Buffer, DdpError, Options, Result};

/// A named tensor of a model.
#[derive(Clone, Debug)]
pub struct Parameter<B> {
    pub(crate) spec: Spec,
    /// `None` where no rank keeps the whole tensor.
    pub(crate) values: Option<B>,
}

impl<B: Buffer> Parameter<B> {
    /// A parameter that is trained in place, in `values`.
    pub fn new(name: impl Into<String>, shape: &[usize], values: B) -> Self {
        Self { spec: Spec::new(name.into(), shape, values.element_type()), values: Some(values) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Trained,
    Frozen,
    Buffer,
}

/// All that the ranks must agree on about a parameter.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) name: String,
    /// Its other names, where the model ties weights.
    pub(crate) aliases: Vec<String>,
    /// That of this rank's part, and that of the whole tensor.
    pub(crate) shape: Vec<usize>,
    pub(crate) whole_shape: Vec<usize>,
    /// `None` if each tensor rank has all of it, and the same gradient.
    pub(crate) split: Option<Split>,
    /// The pipeline ranks that have it, in order.
    pub(crate) holders: Vec<usize>,
    /// This rank's.
    pub(crate) position: Position,
    pub(crate) element_type: ElementType,
    pub(crate) role: Role,
    /// The units that use it, in order.
    pub(crate) units: Vec<usize>,
    /// Whether it is not sharded, so that each rank keeps its part whole.
    pub(crate) resident: bool,
}

impl Spec {
    pub(crate) fn new(name: String, shape: &[usize], element_type: ElementType) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            shape: shape.to_vec(),
            whole_shape: shape.to_vec(),
            split: None,
            holders: vec![0],
            position: Position::default(),
            element_type,
            role: Role::Trained,
            units: Vec::new(),
            resident: true,
        }
    }

    /// Whether this rank has a part of it.
    pub(crate) fn is_here(&self) -> bool {
        self.holders.contains(&self.position.pipeline_rank())
    }

    /// Where this rank's part lies in the whole.
    pub(crate) fn region(&self) -> Region {
        let of = |split: &Split| split.region(&self.whole_shape, self.position.tensor_rank());
        self.split.as_ref().map_or_else(|| Region::all(&self.shape), of)
    }

    /// Where that starts in the flattened whole.
    pub(crate) fn start_in_whole(&self) -> usize {
        self.region().runs(&self.whole_shape, 0..self.len()).next().map_or(0, |(start, _)| start)
    }

    /// The elements of this rank's part that no lower tensor rank has.
    pub(crate) fn first_among_tensor_ranks(&self) -> Range<usize> {
        let (rank, len) = (self.position.tensor_rank(), self.len());
        match &self.split {
            _ if rank == 0 => 0..len,
            None => len..len,
            Some(Split { ranges, .. }) => (ranges[rank - 1].end - ranges[rank].start) * (len / ranges[rank].len())..len,
        }
    }

    /// The elements of this rank's part that no lower rank of its copy has. Norms and checkpoints count only those.
    pub(crate) fn owned(&self) -> Range<usize> {
        if self.holders[0] == self.position.pipeline_rank() { self.first_among_tensor_ranks() } else { 0..0 }
    }

    /// The length of the largest tensor rank's part.
    pub(crate) fn largest_len(&self) -> usize {
        let Some(Split { dim, ranges }) = &self.split else { return self.len() };
        self.len() / self.shape[*dim] * ranges.iter().map(Range::len).max().unwrap_or(0)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> + Clone {
        [&self.name].into_iter().chain(&self.aliases).map(String::as_str)
    }

    pub(crate) fn role_under(&self, options: &Options) -> Role {
        if !self.element_type.is_float() || self.names().any(|name| options.is_buffer(name)) {
            Role::Buffer
        } else if self.role == Role::Frozen || options.is_frozen(self.names()) {
            Role::Frozen
        } else {
            Role::Trained
        }
    }

    pub(crate) fn describe(&self) -> String {
        // Ranks compare it, and compilers need not agree on what `Debug` writes.
        let numbers = |all: &[usize]| Vec::from_iter(all.iter().map(usize::to_string)).join(", ");
        let mut text = format!("{} [{}]", self.element_type, numbers(&self.whole_shape));
        if let Some(Split { dim, ranges }) = &self.split {
            let ranges = Vec::from_iter(ranges.iter().map(|range| format!("{}..{}", range.start, range.end)));
            text += &format!(" split in dimension {dim} as {}", ranges.join(", "));
        }
        if self.position.layout.pipeline > 1 {
            text += &format!(" on pipeline ranks [{}]", numbers(&self.holders));
        }
        if !self.aliases.is_empty() {
            text += &format!(" tied to {}", list(&self.aliases));
        }
        if !self.units.is_empty() {
            text += &format!(" in units [{}]{}", numbers(&self.units), if self.resident { "" } else { " only" });
        }
        match self.role {
            Role::Trained => text,
            Role::Frozen => text + ", frozen",
            Role::Buffer => text + ", a buffer",
        }
    }
}

/// The parameters of each unit, up to the last that has any.
pub(crate) fn members_of_units(specs: &[Spec]) -> Vec<Vec<usize>> {
    let mut members = vec![Vec::new(); specs.iter().flat_map(|spec| &spec.units).max().map_or(0, |last| last + 1)];
    specs.iter().enumerate().for_each(|(index, spec)| spec.units.iter().for_each(|&unit| members[unit].push(index)));
    members
}

/// Fails on every rank unless all have the same parameters. Collective.
pub(super) fn check_same_everywhere(comm: &Communicator, specs: &[Spec]) -> Result<()> {
    let own = specs.iter().map(|spec| (spec.name.clone(), spec.describe())).collect();
    first_difference(comm, &own, 1)?.map_or(Ok(()), |(rank, [parameter, found, expected])| {
        Err(suspect(comm, DdpError::ModelMismatch { rank, parameter, found, expected }))
    })
}
