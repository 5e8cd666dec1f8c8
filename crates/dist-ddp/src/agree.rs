//! Making one rank's finding known to all, so that none goes on, or waits, alone.

use dist_collectives::Communicator;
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
    reports?.into_iter().enumerate().map(blame).collect()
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
    // A list, because an `Option` of `()` or of another `Option` would arrive as `None`.
    let outcomes = all_succeed(comm, (comm.rank() == 0).then(work).into_iter().collect::<Result<Vec<T>>>())?;
    outcomes.into_iter().flatten().next().ok_or_else(|| DdpError::invalid("rank 0 is in another call"))
}

/// Fails unless the values, each given with its rank, are equal.
pub(crate) fn check_equal<T>(what: &'static str, values: impl IntoIterator<Item = (usize, T)>) -> Result<()>
where
    T: PartialEq + ToString,
{
    let mut values = values.into_iter();
    let Some((other_rank, expected)) = values.next() else { return Ok(()) };
    values.find(|(_, value)| *value != expected).map_or(Ok(()), |(rank, found)| {
        Err(DdpError::Disagreement { what, rank, found: found.to_string(), other_rank, expected: expected.to_string() })
    })
}
