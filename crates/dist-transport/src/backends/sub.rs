//! A backend for some of another's ranks.

use std::sync::Arc;

use dist_core::error::Result;
use dist_engine::{Group, Origin};

use crate::backend::Backend;

/// Some ranks of a parent backend, numbered again from 0, on channels of their own.
///
/// It shares the parent's connections, so making one is cheap and needs no communication. A failure of a rank outside
/// it does not touch it. Sub-groups of one parent with the same members pair up in the order they are made.
///
/// ```
/// use dist_transport::{Backend, SubBackend, testing::Simulation};
///
/// Simulation::new(4).run(|world| {
///     let parity = world.rank() % 2;
///     let half = SubBackend::new(world, vec![parity, parity + 2]).unwrap();
///     assert_eq!(half.to_global(1), parity + 2);
///     half.barrier().unwrap();
/// });
/// ```
#[derive(Debug)]
pub struct SubBackend {
    group: Group,
    parent: Arc<dyn Backend>,
    members: Vec<usize>,
}

impl SubBackend {
    /// Makes the group of `members`, which are ranks of `parent`, sorted and with repeats dropped. Only members call
    /// this. An empty list, a rank that the parent lacks, or a caller who is not in the list is an error.
    pub fn new(parent: Arc<dyn Backend>, mut members: Vec<usize>) -> Result<Self> {
        members.sort_unstable();
        members.dedup();
        Self::in_order(parent, members, None)
    }

    /// Like `new`, but numbers the members in the given order. No rank may be there twice.
    #[doc(hidden)]
    pub fn in_order(parent: Arc<dyn Backend>, members: Vec<usize>, origin: Option<Origin>) -> Result<Self> {
        Ok(Self { group: parent.group().sub_group(&members, origin)?, parent, members })
    }

    /// Each member's rank in the parent.
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// A member's rank in the parent.
    ///
    /// # Panics
    ///
    /// If `local` is not below this group's size.
    pub fn to_global(&self, local: usize) -> usize {
        self.members[local]
    }

    /// The number here of a rank of the parent, if it is a member.
    pub fn to_local(&self, global: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == global)
    }

    /// The backend that this one was made from.
    pub fn parent(&self) -> &Arc<dyn Backend> {
        &self.parent
    }
}

impl Backend for SubBackend {
    fn group(&self) -> &Group {
        &self.group
    }
}
