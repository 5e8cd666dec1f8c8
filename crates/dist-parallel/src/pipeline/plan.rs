//! The order in which each rank runs its stages' passes, as data.

/// Stage `s` is on rank `s % ranks`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub ranks: usize,
    pub stages: usize,
    pub batches: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pass {
    pub is_backward: bool,
    pub stage: usize,
    pub batch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    ForwardOnly,
    GPipe,
    OneForwardOneBackward,
}

impl Size {
    /// The most stages that one rank has.
    fn chunks(self) -> usize {
        self.stages.div_ceil(self.ranks)
    }
}

impl Pass {
    /// The pass whose message it needs, unless it is at that end of the pipeline.
    pub(super) fn source(self, size: Size) -> Option<Self> {
        let stage = if self.is_backward { Some(self.stage + 1) } else { self.stage.checked_sub(1) };
        stage.filter(|stage| *stage < size.stages).map(|stage| Self { stage, ..self })
    }
}

impl Order {
    /// How many forward passes a rank makes before it begins to alternate.
    fn warm_up(self, size: Size, rank: usize) -> usize {
        match (self, size.ranks - 1 - rank) {
            (Self::ForwardOnly | Self::GPipe, _) => usize::MAX - 1,
            (_, later) if size.chunks() == 1 => later,
            (_, later) => 2 * later + (size.chunks() - 1) * size.ranks,
        }
    }

    /// The most forward passes whose activations a rank holds at a time.
    pub(super) fn most_live(self, size: Size, rank: usize) -> usize {
        (self.warm_up(size, rank) + 1).min(size.batches * size.chunks())
    }

    /// A rank's passes (Narayanan and others, 2021). It takes as many micro-batches through a stage as there are ranks,
    /// and then turns to its next. Where the numbers do not divide, the passes that would fill them up are left out.
    pub(super) fn plan(self, size: Size, rank: usize) -> Vec<Pass> {
        let (Size { ranks, stages, batches }, chunks) = (size, size.chunks());
        let total = batches.next_multiple_of(ranks) * chunks;
        let pass = |is_backward: bool, count: usize| {
            let chunk = if is_backward { chunks - 1 - count / ranks % chunks } else { count / ranks % chunks };
            Pass { is_backward, stage: chunk * ranks + rank, batch: count / (ranks * chunks) * ranks + count % ranks }
        };
        let warm_up = self.warm_up(size, rank).min(total);
        let rest = (0..total).flat_map(|count| {
            (warm_up + count < total).then(|| pass(false, warm_up + count)).into_iter().chain([pass(true, count)])
        });
        let is_real =
            |it: &Pass| it.stage < stages && it.batch < batches && !(it.is_backward && self == Self::ForwardOnly);
        (0..warm_up).map(|count| pass(false, count)).chain(rest).filter(is_real).collect()
    }
}
