//! Communicators for parts of a group.

use std::sync::Arc;

use dist_transport::SubBackend;

use super::{Communicator, Settings};
use crate::digest::digest;
use crate::memory::Buffers;
use crate::plan::{Shares, Task};
use crate::signature::{Form, Request};
use crate::{CollectiveError, ElementType, Operation, Result};

impl Communicator {
    /// Gives each rank a communicator of the ranks that passed the same `color`, numbered by `key`, and then by rank.
    /// It keeps this handle's settings.
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let mut all = vec![0; 2 * self.world_size()];
        let request = Request { form: Form::Split, ..Request::new(Operation::AllGather, ElementType::U64, all.len()) };
        let task = Task::AllGather { shares: Shares::Even(2), in_place: false };
        let unforced = self.with(Settings { algorithm: None, ..self.settings });
        unforced.perform(&request, &task, Buffers::new(&[color as u64, key as u64], &mut all))?;
        let mut members: Vec<usize> = (0..self.world_size()).filter(|rank| all[2 * rank] == color as u64).collect();
        members.sort_by_key(|rank| all[2 * rank + 1]);
        self.among(members)
    }

    /// Lays the ranks out on a grid with these named axes, whose sizes multiply to the number of ranks. Neighbours on
    /// the last axis are neighbouring ranks, so put last the axis that communicates most. Every rank must call it
    /// alike.
    #[track_caller]
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        let ranks = self.world_size();
        if axes.iter().try_fold(1usize, |product, &(_, size)| product.checked_mul(size)) != Some(ranks) {
            return Err(self.refuse_argument("mesh", format!("the sizes of {axes:?} do not multiply to {ranks} ranks")));
        }
        if let Some(second) = (0..axes.len()).find(|&axis| axes[..axis].iter().any(|(name, _)| *name == axes[axis].0)) {
            return Err(self.refuse_argument("mesh", format!("two axes are named {:?}", axes[second].0)));
        }
        let words = axes.iter().flat_map(|&(name, size)| name.bytes().map(usize::from).chain([name.len(), size]));
        self.barrier_with(Form::Mesh, digest(words))?;
        let mut stride = ranks;
        let axes = axes.iter().map(|&(name, size)| {
            stride /= size;
            let first = self.rank() - self.rank() / stride % size * stride;
            Ok((name.to_owned(), self.among((0..size).map(|step| first + step * stride).collect())?))
        });
        Ok(Mesh { axes: axes.collect::<Result<_>>()? })
    }

    /// The communicator of `members`, in that order, which only they make, without communicating. It keeps this handle's settings, and
    /// pairs up as a [`SubBackend`] does, whatever else the ranks have made from this communicator.
    #[doc(hidden)]
    pub fn sub_group(&self, members: Vec<usize>) -> Result<Self> {
        let backend = SubBackend::in_order(Arc::clone(self.backend()), members, None)?;
        Ok(Self { settings: self.settings, ..Self::new(Arc::new(backend)) })
    }

    fn among(&self, members: Vec<usize>) -> Result<Self> {
        let backend = SubBackend::in_order(Arc::clone(self.backend()), members, Some(self.next_origin()))?;
        Ok(Self { settings: self.settings, ..Self::new(Arc::new(backend)) })
    }
}

/// Ranks on a grid, made by [`Communicator::mesh`].
#[derive(Debug, Clone)]
pub struct Mesh {
    axes: Vec<(String, Communicator)>,
}

impl Mesh {
    /// The ranks that differ from this one only along the axis `name`. Its `rank` is this rank's coordinate there, and
    /// its `world_size` the axis's size.
    pub fn axis(&self, name: &str) -> Result<&Communicator> {
        self.axes().find(|&(axis, _)| axis == name).map(|(_, communicator)| communicator).ok_or_else(|| {
            let axes = self.axes().map(|(axis, _)| axis.to_owned()).collect();
            CollectiveError::UnknownAxis { name: name.to_owned(), axes }
        })
    }

    /// Each axis with its name, in the order given.
    pub fn axes(&self) -> impl Iterator<Item = (&str, &Communicator)> {
        self.axes.iter().map(|(name, communicator)| (name.as_str(), communicator))
    }
}
