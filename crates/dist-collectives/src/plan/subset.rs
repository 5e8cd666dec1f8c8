//! The ranks that take part in one level of a plan, numbered from its root.

use super::{Plan, wrap};
use crate::layout::Layout;

#[derive(Clone, Copy)]
enum Members<'a> {
    All,
    Host(&'a [usize]),
    /// One rank of each host: the root on its own, the first elsewhere.
    Leaders {
        layout: &'a Layout,
        root: usize,
    },
}

/// Some ranks, this one among them, with indices that start at 0 on the subset's root.
#[derive(Clone, Copy)]
pub(super) struct Subset<'a> {
    members: Members<'a>,
    first: usize,
    pub(super) count: usize,
    /// This rank's index.
    pub(super) index: usize,
}

impl<'a> Subset<'a> {
    fn new(members: Members<'a>, count: usize, first: usize, mine: usize) -> Self {
        Self { members, first, count, index: wrap(mine + count - first, count) }
    }

    pub(super) fn rank(&self, index: usize) -> usize {
        let position = wrap(self.first + index, self.count);
        match self.members {
            Members::All => position,
            Members::Host(ranks) => ranks[position],
            Members::Leaders { root, .. } if index == 0 => root,
            Members::Leaders { layout, .. } => layout.members(position)[0],
        }
    }
}

impl<'a> Plan<'a> {
    pub(super) fn everyone(&self, root: usize) -> Subset<'a> {
        Subset::new(Members::All, self.ranks, root, self.rank)
    }

    /// The ranks of this host, under its leader; and the leaders of all hosts, if this rank is one.
    pub(super) fn host_and_leaders(&self, root: usize) -> (Subset<'a>, Option<Subset<'a>>) {
        let layout = self.layout;
        let ((host, local_rank), (root_host, root_local_rank)) =
            (layout.local_rank(self.rank), layout.local_rank(root));
        let ranks = layout.members(host);
        let local = Subset::new(
            Members::Host(ranks),
            ranks.len(),
            if host == root_host { root_local_rank } else { 0 },
            local_rank,
        );
        let leaders = Subset::new(Members::Leaders { layout, root }, layout.hosts(), root_host, host);
        (local, (local.index == 0).then_some(leaders))
    }
}
