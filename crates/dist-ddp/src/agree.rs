//! Making one rank's finding known to all, so that none goes on, or waits, alone.

use std::collections::BTreeMap;

use dist_collectives::{Communicator, ReduceOp};
use dist_core::distrun::Report;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{DdpError, Result};

/// Every rank's value, or an error on every rank if any of them has one.
pub(crate) fn all_succeed<T>(comm: &Communicator, own: Result<T>) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let (report, own_error) = match own {
        Ok(value) => (Ok(value), None),
        Err(error) => (Err(error.to_string()), Some(error)),
    };
    let reports = comm.all_gather_values(&report);
    if let Some(error) = own_error {
        return Err(error);
    }
    let blame =
        |(rank, report): (usize, Result<T, String>)| report.map_err(|reason| DdpError::OtherRank { rank, reason });
    reports?.into_iter().enumerate().map(blame).collect::<Result<_>>().map_err(|error| suspect(comm, error))
}

/// Tells the launcher whose fault `error` is. All ranks get it, and any of them may be the first to exit.
pub(crate) fn suspect(comm: &Communicator, error: DdpError) -> DdpError {
    let group = comm.backend().group();
    if let Some(rank) = error.rank().filter(|&rank| rank != comm.rank()) {
        let (culprit, message) = (group.job_rank(rank), error.to_string());
        Report::Suspects { culprit, is_gone: false, message }.send(group.config());
    }
    error
}

/// This rank's own value, or an error on every rank if any of them has one.
pub(crate) fn if_all_succeed<T>(comm: &Communicator, own: Result<T>) -> Result<T> {
    let mut value = None;
    all_succeed(comm, own.map(|own| value = Some(own)))?;
    Ok(value.expect("an error of this rank has been returned"))
}

/// Runs `work` on rank 0, and gives every rank its outcome.
pub(crate) fn from_rank_zero<T>(comm: &Communicator, work: impl FnOnce() -> Result<T>) -> Result<T>
where
    T: Serialize + DeserializeOwned,
{
    // A list, because an `Option` of `()` or of another `Option` cannot travel.
    let outcomes = all_succeed(comm, (comm.rank() == 0).then(work).into_iter().collect::<Result<Vec<T>>>())?;
    outcomes.into_iter().flatten().next().ok_or_else(|| DdpError::invalid("rank 0 is in another call"))
}

/// Fails unless the values, each given with its rank, are equal.
pub(crate) fn check_equal<T>(what: &str, values: impl IntoIterator<Item = (usize, T)>) -> Result<()>
where
    T: PartialEq + ToString,
{
    let mut values = values.into_iter();
    let Some((other_rank, expected)) = values.next() else { return Ok(()) };
    values.find(|(_, value)| *value != expected).map_or(Ok(()), |(rank, found)| {
        let (what, found, expected) = (what.to_owned(), found.to_string(), expected.to_string());
        Err(DdpError::Disagreement { what, rank, found, other_rank, expected })
    })
}

/// The lowest of the ranks' numbers, if any has one.
pub(crate) fn lowest(comm: &Communicator, own: Option<usize>) -> Result<Option<usize>> {
    let lowest = comm.allreduce_scalar(own.map_or(u64::MAX, |own| own as u64), ReduceOp::Min)?;
    Ok((lowest < u64::MAX).then_some(lowest as usize))
}

/// What ranks must agree on, by the words in which an error names it.
pub(crate) type Settings = BTreeMap<String, String>;

/// The first setting in which `own` differs from that of `root`: its name, this rank's value and the root's.
pub(crate) fn difference(comm: &Communicator, own: &Settings, root: usize) -> Result<Option<[String; 3]>> {
    const LONGEST: usize = 200;
    let mut reference = if comm.rank() == root { own.clone() } else { Settings::new() };
    comm.broadcast_value(&mut reference, root)?;
    let name = own.keys().chain(reference.keys()).filter(|name| own.get(*name) != reference.get(*name)).min();
    let value =
        |of: &Settings, name| of.get(name).map_or("missing".into(), |value| value.chars().take(LONGEST).collect());
    Ok(name.map(|name| [name.clone(), value(own, name), value(&reference, name)]))
}

/// The [`difference`] from one of the `roots`: that for this rank's `part` of the model, if it has one.
pub(crate) fn difference_within(
    comm: &Communicator,
    own: &Settings,
    roots: impl Iterator<Item = Option<usize>>,
    part: usize,
) -> Result<Option<[String; 3]>> {
    let all =
        roots.map(|root| root.map_or(Ok(None), |root| difference(comm, own, root))).collect::<Result<Vec<_>>>()?;
    Ok(all.into_iter().nth(part).flatten())
}

/// The lowest rank whose settings are not those of the first with the same of `parts` parts, and their [`difference`].
pub(crate) fn first_difference(
    comm: &Communicator,
    own: &Settings,
    parts: usize,
) -> Result<Option<(usize, [String; 3])>> {
    let differences =
        comm.all_gather_values(&difference_within(comm, own, (0..parts).map(Some), comm.rank() % parts)?)?;
    Ok(differences.into_iter().enumerate().find_map(|(rank, difference)| Some((rank, difference?))))
}

/// Fails on every rank if there is a [`first_difference`].
pub(crate) fn check_same(comm: &Communicator, own: &Settings, parts: usize) -> Result<()> {
    first_difference(comm, own, parts)?.map_or(Ok(()), |(rank, [what, found, expected])| {
        Err(suspect(comm, DdpError::Disagreement { what, rank, found, other_rank: rank % parts, expected }))
    })
}
