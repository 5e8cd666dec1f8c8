//! Moving a model and its optimizer from the ranks that have them to the ranks that train next.

use dist_collectives::Communicator;

use crate::model::{Model, Shard};
use crate::optim::OptimizerState;
use crate::{Buffer, Result};

/// The tensors of a shard that this rank has not taken over yet: those of the weights, and then the optimizer's.
pub(crate) struct Shares<B> {
    shard: Shard,
    tensors: Vec<B>,
}

impl<B: Buffer> Shares<B> {
    /// Makes them the model's, and gives what the optimizer's buffers must then hold.
    pub(crate) fn install(self, model: &mut Model<B>) -> impl Iterator<Item = B> + use<B> {
        let mut tensors = self.tensors.into_iter();
        model.shares.iter_mut().flatten().zip(&mut tensors).for_each(|(share, new)| *share = new);
        model.shard = self.shard;
        tensors
    }
}

/// This rank's tensors, as they are before a move.
pub(crate) struct Resharding<'a, B: Buffer> {
    /// Where new buffers are made.
    memory: &'a B::Comm,
    /// All that every rank has whole, but for what it can make from the shares.
    unsharded: Vec<&'a B>,
    /// This rank's share of each sharded tensor, with the length of the whole.
    sharded: Vec<(usize, &'a B)>,
}

impl<'a, B: Buffer> Resharding<'a, B> {
    /// Of a model, its optimizer, and `others` that are the same on every rank.
    pub(crate) fn new(
        memory: &'a B::Comm,
        model: &'a Model<B>,
        optimizer: &'a [OptimizerState<B>],
        others: impl Iterator<Item = &'a B>,
    ) -> Self {
        let (mut unsharded, mut sharded) = (Vec::new(), Vec::new());
        let weights = model.shares.iter().zip(&model.wholes).map(|(share, whole)| share.as_ref().or(whole.as_ref()));
        let weights = weights.enumerate().filter_map(|(index, values)| Some((index, values?)));
        let moments = optimizer.iter().flat_map(|of| of.buffers.iter().map(|(_, buffer)| (of.index, buffer)));
        for (index, values) in weights.chain(moments) {
            match model.shares[index] {
                Some(_) => sharded.push((model.specs[index].len(), values)),
                None => unsharded.push(values),
            }
        }
        unsharded.extend(others);
        Self { memory, unsharded, sharded }
    }

    /// Gives each rank of `comm` what its shard in `after` needs and its shard in `before` lacks. Collective.
    ///
    /// `before` must have every shard of one copy. A rank that had a shard keeps all that it had, so a failure loses
    /// nothing. Every rank goes through the same transfers in the same order, so none can wait for another in a circle.
    pub(crate) fn run(
        &self,
        comm: &Communicator,
        before: &[Option<Shard>],
        after: &[Option<Shard>],
    ) -> Result<Option<Shares<B>>> {
        let moves = |(rank, new): (usize, &Option<Shard>)| new.filter(|_| *new != before[rank]).map(|new| (rank, new));
        let movers: Vec<_> = after.iter().enumerate().filter_map(moves).collect();
        let Some((first, old)) = before.iter().enumerate().find_map(|(rank, shard)| Some((rank, (*shard)?))) else {
            return Ok(None);
        };
        let newcomers: Vec<_> = movers.iter().map(|(to, _)| *to).filter(|to| before[*to].is_none()).collect();
        for &whole in &self.unsharded {
            newcomers.iter().try_for_each(|&to| pass(comm, (first, || whole.clone()), (to, || whole.clone())))?;
        }

        let own = movers.iter().find(|(rank, _)| *rank == comm.rank());
        let shares = own.map(|&(_, shard)| self.zeros(shard)).transpose()?;
        let owners: Vec<_> = old.all().filter_map(|s| Some((s, before.iter().position(|b| *b == Some(s))?))).collect();
        for (number, &(len, held)) in self.sharded.iter().enumerate() {
            for &(to, new) in &movers {
                let needs = new.share(len);
                let skipped = owners.partition_point(|(old, _)| old.share(len).end <= needs.start);
                for &(old, owner) in owners[skipped..].iter().take_while(|(old, _)| old.share(len).start < needs.end) {
                    let has = old.share(len);
                    let (start, end) = (has.start.max(needs.start), has.end.min(needs.end));
                    let source = || held.slice(start - has.start..end - has.start);
                    let own = || &shares.as_ref().expect("a rank that moves has made room").tensors[number];
                    let target = || own().slice(start - needs.start..end - needs.start);
                    pass(comm, (if before[to] == Some(old) { to } else { owner }, source), (to, target))?;
                }
            }
        }
        Ok(shares)
    }

    /// Zeros for all that is sharded.
    pub(crate) fn zeros(&self, shard: Shard) -> Result<Shares<B>> {
        let zeros = |(len, like): &(usize, &B)| B::zeros(self.memory, like.element_type(), &[shard.share(*len).len()]);
        Ok(Shares { shard, tensors: self.sharded.iter().map(zeros).collect::<Result<_>>()? })
    }
}

/// Copies a buffer of one rank to one of another, or of the same. Each rank makes only its own.
fn pass<B: Buffer>(
    comm: &Communicator,
    (from, source): (usize, impl Fn() -> B),
    (to, target): (usize, impl Fn() -> B),
) -> Result<()> {
    match (comm.rank() == from, comm.rank() == to) {
        (true, true) => target().copy_from(&source()),
        (true, false) => Ok(source().read(|bytes| comm.send(bytes, to))??),
        (false, true) => Ok(target().write(|bytes| comm.recv(bytes, from))??),
        (false, false) => Ok(()),
    }
}
