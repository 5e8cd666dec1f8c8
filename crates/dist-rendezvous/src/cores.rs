//! Whether a machine's ranks outnumber the cores that they may use.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

/// The cores that one rank may use.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// The same for all containers and namespaces of one machine.
    pub(crate) machine: String,
    /// Its affinity mask, as core numbers.
    pub(crate) allowed: Vec<u16>,
    /// The quotas of its control group and of those above it.
    pub(crate) quotas: Vec<Quota>,
}

/// The CPU time that all processes of a control group share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Quota {
    pub(crate) group: u64,
    pub(crate) millicores: u64,
}

/// For each rank, whether some ranks of its machine have less than a core each.
pub(crate) fn oversubscribed(ranks: &[&Cores]) -> Vec<bool> {
    let mut machines: HashMap<&str, Vec<&Cores>> = HashMap::new();
    for cores in ranks {
        machines.entry(&cores.machine).or_default().push(cores);
    }
    machines.retain(|_, ranks| is_oversubscribed(ranks));
    ranks.iter().map(|cores| machines.contains_key(cores.machine.as_str())).collect()
}

fn is_oversubscribed(ranks: &[&Cores]) -> bool {
    let mut by_mask: HashMap<&[u16], usize> = HashMap::new();
    let mut by_quota: HashMap<Quota, u64> = HashMap::new();
    for cores in ranks {
        *by_mask.entry(&cores.allowed).or_default() += 1;
        cores.quotas.iter().for_each(|&quota| *by_quota.entry(quota).or_default() += 1);
    }
    let union: HashSet<u16> = by_mask.keys().flat_map(|mask| mask.iter().copied()).collect();
    ranks.len() > union.len()
        || by_mask.iter().any(|(mask, &count)| count > mask.len())
        || by_quota.iter().any(|(quota, &count)| count * 1000 > quota.millicores)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank's machine, cores and quotas.
    type Rank<'a> = (&'a str, &'a [u16], &'a [(u64, u64)]);

    fn check(ranks: &[Rank<'_>]) -> Vec<bool> {
        let cores = ranks.iter().map(|&(machine, allowed, quotas)| Cores {
            machine: machine.to_owned(),
            allowed: allowed.to_vec(),
            quotas: quotas.iter().map(|&(group, millicores)| Quota { group, millicores }).collect(),
        });
        oversubscribed(&cores.collect::<Vec<_>>().iter().collect::<Vec<_>>())
    }

    #[test]
    fn ranks_pinned_to_a_core_each_are_not_oversubscribed() {
        assert_eq!(check(&[("a", &[0], &[]), ("a", &[1], &[]), ("b", &[0], &[])]), [false; 3]);
    }

    #[test]
    fn more_ranks_than_cores_crowd_only_their_machine() {
        let ranks = [("a", &[0, 1][..], &[][..]), ("b", &[0], &[]), ("a", &[0], &[]), ("a", &[1], &[])];
        assert_eq!(check(&ranks), [true, false, true, true]);
        assert_eq!(check(&[("a", &[0], &[]), ("a", &[0], &[]), ("a", &[1, 2, 3], &[])]), [true; 3]);
    }

    #[test]
    fn a_quota_counts_only_the_ranks_that_share_it() {
        assert_eq!(check(&[("a", &[0, 1], &[(7, 1500)]), ("a", &[0, 1], &[(7, 1500)])]), [true; 2]);
        assert_eq!(check(&[("a", &[0, 1], &[(7, 1000)]), ("a", &[0, 1], &[(8, 1000)])]), [false; 2]);
    }
}
