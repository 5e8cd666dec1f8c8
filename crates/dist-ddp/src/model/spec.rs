//! What a model consists of, and the check that all ranks have the same one.

use dist_collectives::{Communicator, ElementType};

use crate::agree::{first_difference, suspect};
use crate::error::list;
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
    pub(crate) shape: Vec<usize>,
    pub(crate) element_type: ElementType,
    pub(crate) role: Role,
    /// The units that use it, in order.
    pub(crate) units: Vec<usize>,
    /// Whether every rank keeps it whole.
    pub(crate) resident: bool,
}

impl Spec {
    pub(crate) fn new(name: String, shape: &[usize], element_type: ElementType) -> Self {
        let (aliases, units) = (Vec::new(), Vec::new());
        Self { name, aliases, shape: shape.to_vec(), element_type, role: Role::Trained, units, resident: true }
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
        let mut text = format!("{} [{}]", self.element_type, numbers(&self.shape));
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
    first_difference(comm, &own)?.map_or(Ok(()), |(rank, [parameter, found, expected])| {
        Err(suspect(comm, DdpError::ModelMismatch { rank, parameter, found, expected }))
    })
}
