//! Parameters and gradients that are cut among the ranks of a group.
//!
//! Each parameter is cut by itself, by [`share`]. A bucket travels as one row a rank, in which every member has the
//! room of its longest share:
//!
//! ```text
//! a0..a4 and b0..b1 on 3 ranks:    a0 a1 b0 | a2 a3 b1 | a4 .. ..
//! ```
//!
//! Ranks need not run the same units, nor equally often. Before each transfer they agree on the lowest [`Request`]
//! that any of them has, and all take part in it: a rank that did not ask for a unit drops it, and one that did not
//! ask for a reduction adds zeros. Reductions add up, so the result is the same however the requests interleave.

use std::ops::Range;
use std::sync::Arc;

use dist_collectives::{Collectives, ReduceOp, share};

use super::samples::Samples;
use crate::buffer::{Staging, all_gather, reduce_scatter_mean};
use crate::model::{Bucket, Groups, Model, Role, Spec, buckets, members_of_units};
use crate::{Buffer, DdpError, Result};

/// Whole tensors, each with its parameter's index.
pub(crate) type Gathered<B> = Vec<(usize, B)>;

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Gather {
        unit: usize,
    },
    Reduce {
        bucket: usize,
    },
    /// Nothing now, but the rank is not done.
    Later,
    Nothing,
}

impl Request {
    const REDUCE: u64 = 1 << 32;
    const LATER: u64 = u64::MAX - 1;

    fn encode(self) -> u64 {
        match self {
            Self::Gather { unit } => unit as u64,
            Self::Reduce { bucket } => Self::REDUCE + bucket as u64,
            Self::Later => Self::LATER,
            Self::Nothing => u64::MAX,
        }
    }

    fn decode(code: u64) -> Self {
        match code {
            u64::MAX => Self::Nothing,
            Self::LATER => Self::Later,
            Self::REDUCE.. => Self::Reduce { bucket: (code - Self::REDUCE) as usize },
            _ => Self::Gather { unit: code as usize },
        }
    }
}

pub(crate) struct Shards<B: Buffer> {
    groups: Arc<Groups<B::Comm>>,
    specs: Arc<[Spec]>,
    /// This rank's share of each sharded parameter.
    values: Vec<Option<B>>,
    /// For each unit, the parameters that no rank keeps whole.
    units: Vec<Vec<Bucket>>,
    /// The trained parameters that every rank keeps whole.
    resident: Vec<Bucket>,
    gradient_buckets: Arc<[Bucket]>,
    /// For each gradient bucket, this rank's row of the reductions of this step.
    rows: Vec<Option<B>>,
    samples: Samples<B>,
    staging: Staging,
}

impl<B: Buffer> Shards<B> {
    /// `None` unless the model is sharded.
    pub(crate) fn new(
        model: &Model<B>,
        groups: &Arc<Groups<B::Comm>>,
        gradient_buckets: &Arc<[Bucket]>,
        bucket_bytes: usize,
    ) -> Result<Option<Self>> {
        let Some(comm) = &groups.shards else { return Ok(None) };
        let specs = &model.specs;
        let pack = |members: &mut dyn Iterator<Item = usize>| {
            buckets(specs, members.filter(|&index| specs[index].is_here()), |same| same, bucket_bytes)
        };
        let gathered = |members: Vec<usize>| pack(&mut members.into_iter().filter(|&index| !specs[index].resident));
        let is_refreshed = |&index: &usize| specs[index].resident && specs[index].role == Role::Trained;
        Ok(Some(Self {
            samples: Samples::new(comm, model)?,
            staging: Staging::default(),
            groups: groups.clone(),
            specs: specs.clone(),
            values: model.shares.clone(),
            units: members_of_units(specs).into_iter().map(gathered).collect(),
            resident: pack(&mut (0..specs.len()).filter(is_refreshed)),
            gradient_buckets: gradient_buckets.clone(),
            rows: vec![None; gradient_buckets.len()],
        }))
    }

    fn comm(&self) -> &B::Comm {
        self.groups.shards.as_ref().expect("a model with shards has their group")
    }

    /// The parameters of `unit` that no rank keeps whole.
    pub(crate) fn gather(&mut self, unit: usize) -> Result<Gathered<B>> {
        self.serve_until(Request::Gather { unit }, false)?;
        self.gather_unit(unit)
    }

    /// Adds this rank's gradients, one for each member of the bucket, to the shares of their owners.
    pub(crate) fn reduce(&mut self, bucket: usize, gradients: &[Option<B>]) -> Result<()> {
        self.serve_until(Request::Reduce { bucket }, false)?;
        self.reduce_bucket(bucket, gradients)
    }

    /// Takes part in the other ranks' transfers until all of them have come here, which may be `between_steps`.
    pub(crate) fn serve(&mut self, between_steps: bool) -> Result<()> {
        self.serve_until(Request::Nothing, between_steps)?;
        if between_steps { self.note_values() } else { Ok(()) }
    }

    /// Takes part in the transfers that other ranks are asking for now.
    #[cfg(feature = "candle")]
    pub(crate) fn serve_once(&mut self) -> Result<()> {
        self.serve_until(Request::Later, false)
    }

    /// For when all ranks are at the same point of the program.
    pub(crate) fn note_values(&self) -> Result<()> {
        (0..self.units.len()).try_for_each(|unit| self.samples.note(unit))
    }

    /// Takes out this rank's row of a bucket's gradients, and says where each member's share lies in it.
    pub(crate) fn take_row(&mut self, bucket: usize) -> Result<(B, Vec<Range<usize>>)> {
        let row = self.rows[bucket].take();
        let bucket = &self.gradient_buckets[bucket];
        let row = row.map_or_else(|| self.new_rows(bucket, 1), Ok)?;
        Ok((row, self.places(bucket, self.comm().host().rank()).map(|(_, in_row)| in_row).collect()))
    }

    /// Brings the whole copies up to date with the shares, which the optimizer has changed. All ranks call it.
    pub(crate) fn refresh(&self, wholes: &[Option<B>]) -> Result<()> {
        self.resident.iter().try_for_each(|bucket| {
            let targets: Vec<_> = bucket.members.iter().filter_map(|&index| wholes[index].clone()).collect();
            self.gather_bucket(bucket, &targets)
        })
    }

    fn serve_until(&mut self, own: Request, is_ahead: bool) -> Result<()> {
        loop {
            let mut lowest = [own.encode(), u64::from(!is_ahead)];
            self.comm().host().allreduce(&mut lowest, ReduceOp::Min)?;
            let request = Request::decode(lowest[0]);
            if let (Request::Gather { unit }, 0) = (request, lowest[1]) {
                self.samples.check(self.comm().host(), &self.specs, unit)?;
            }
            match request {
                request if request == own => return Ok(()),
                Request::Later => {}
                Request::Gather { unit } if unit < self.units.len() => drop(self.gather_unit(unit)?),
                Request::Reduce { bucket } if bucket < self.rows.len() => self.reduce_bucket(bucket, &[])?,
                _ => return Err(DdpError::invalid("another rank asked for a part that this model does not have")),
            }
        }
    }

    fn gather_unit(&self, unit: usize) -> Result<Gathered<B>> {
        let mut gathered = Vec::new();
        self.samples.note(unit)?;
        for bucket in &self.units[unit] {
            let new = |&index: &usize| B::zeros(self.comm(), bucket.element_type, &self.specs[index].shape);
            let targets = bucket.members.iter().map(new).collect::<Result<Vec<_>>>()?;
            self.gather_bucket(bucket, &targets)?;
            gathered.extend(bucket.members.iter().copied().zip(targets));
        }
        Ok(gathered)
    }

    fn gather_bucket(&self, bucket: &Bucket, targets: &[B]) -> Result<()> {
        let shares: Vec<_> = bucket.members.iter().filter_map(|&index| self.values[index].as_ref()).collect();
        if self.needs_no_packing(bucket) {
            return all_gather(self.comm(), shares[0], &targets[0]);
        }
        let (row, rows) = (self.rows_to_send(bucket, 1, |_| true)?, self.new_rows(bucket, self.ranks())?);
        for (own, (_, in_row)) in shares.into_iter().zip(self.places(bucket, self.comm().host().rank())) {
            row.slice(in_row).copy_from(own)?;
        }
        all_gather(self.comm(), &row, &rows)?;
        self.for_each_piece(bucket, &rows, |member, in_whole, piece| targets[member].slice(in_whole).copy_from(piece))
    }

    fn reduce_bucket(&mut self, index: usize, gradients: &[Option<B>]) -> Result<()> {
        let bucket = &self.gradient_buckets[index];
        let rows = match gradients {
            [Some(gradient)] if self.needs_no_packing(bucket) => gradient.clone(),
            _ => {
                let rows =
                    self.rows_to_send(bucket, self.ranks(), |member| matches!(gradients.get(member), Some(Some(_))))?;
                self.for_each_piece(bucket, &rows, |member, in_whole, piece| match gradients.get(member) {
                    Some(Some(gradient)) => piece.copy_from(&gradient.slice(in_whole)),
                    _ => Ok(()),
                })?;
                rows
            }
        };
        let row = self.new_rows(bucket, 1)?;
        reduce_scatter_mean(self.comm(), &rows, &row)?;
        match &self.rows[index] {
            Some(sum) => sum.add_scaled(1.0, &row)?,
            None => self.rows[index] = Some(row),
        }
        Ok(())
    }

    fn ranks(&self) -> usize {
        self.comm().host().world_size()
    }

    /// A lone tensor that the ranks divide evenly already lies in rows.
    fn needs_no_packing(&self, bucket: &Bucket) -> bool {
        matches!(bucket.members[..], [only] if self.specs[only].len().is_multiple_of(self.ranks()))
    }

    fn new_rows(&self, bucket: &Bucket, count: usize) -> Result<B> {
        B::zeros(self.comm(), bucket.element_type, &[count * self.row_len(bucket)])
    }

    /// Rows that are to be filled with the shares of the members that are `present`. All else in them is zero.
    fn rows_to_send(&self, bucket: &Bucket, count: usize, present: impl Fn(usize) -> bool) -> Result<B> {
        let (row_len, ranks) = (self.row_len(bucket), self.ranks());
        let Some(rows) = B::staged(self.comm(), &self.staging, bucket.element_type, count * row_len)? else {
            return self.new_rows(bucket, count);
        };
        let clear = |bytes: &mut [u8]| {
            let (size, mut at) = (bucket.element_type.size(), 0);
            for (member, &index) in (0..count).flat_map(|_| bucket.members.iter().enumerate()) {
                // Only the last element of a member's room can be padding.
                let len = self.specs[index].len();
                let (filled, room) = (if present(member) { len / ranks } else { 0 }, len.div_ceil(ranks));
                bytes[(at + filled) * size..(at + room) * size].fill(0);
                at += room;
            }
        };
        rows.write(clear).map(|()| rows)
    }

    fn row_len(&self, bucket: &Bucket) -> usize {
        bucket.members.iter().map(|&index| self.specs[index].len().div_ceil(self.ranks())).sum()
    }

    /// For each member, where `rank`'s share lies in the whole tensor, and where in that rank's row.
    fn places(&self, bucket: &Bucket, rank: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        bucket.members.iter().scan(0, move |next, &index| {
            let (start, len) = (*next, self.specs[index].len());
            *next += len.div_ceil(self.ranks());
            let in_whole = share(len, rank, self.ranks());
            Some((in_whole.clone(), start..start + in_whole.len()))
        })
    }

    fn for_each_piece(
        &self,
        bucket: &Bucket,
        rows: &B,
        mut visit: impl FnMut(usize, Range<usize>, &B) -> Result<()>,
    ) -> Result<()> {
        for rank in 0..self.ranks() {
            let row = rows.slice(share(rows.len(), rank, self.ranks()));
            for (member, (in_whole, in_row)) in self.places(bucket, rank).enumerate() {
                visit(member, in_whole, &row.slice(in_row))?;
            }
        }
        Ok(())
    }
}
