//! What a rank prints after each step, and what must hold of all such lines.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) step: u64,
    /// A hash of the groups that computed all steps so far.
    pub(super) lineage: u64,
    pub(super) rank: usize,
    pub(super) generation: u64,
    pub(super) members: Vec<usize>,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} {} {} {}", self.step, self.lineage, self.rank, self.generation)?;
        self.members.iter().try_for_each(|member| write!(f, " {member}"))
    }
}

impl Record {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let numbers: Vec<u64> = line.strip_prefix("step ")?.split(' ').map(|word| word.parse().unwrap()).collect();
        let (&[step, lineage, rank, generation], members) = numbers.split_first_chunk().unwrap();
        let members = members.iter().map(|&member| member as usize).collect();
        Some(Self { step, lineage, rank: rank as usize, generation, members })
    }
}

/// Checks the records of each process.
pub(super) fn check(processes: &[Vec<Record>]) -> Result<(), String> {
    let (mut groups, mut lineages, mut owners) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for (process, records) in processes.iter().enumerate() {
        for record in records {
            if *groups.entry(record.generation).or_insert(&record.members) != &record.members {
                return Err(format!("two groups are generation {}", record.generation));
            } else if *owners.entry(record.rank).or_insert(process) != process {
                return Err(format!("two processes are rank {}", record.rank));
            }
        }
        // A rank's last step is exempt: it may have seen a vote pass which the survivors did not, and took again.
        for [earlier, later] in records.array_windows().filter(|[earlier, later]| earlier.rank == later.rank) {
            if later.step != earlier.step + 1 {
                return Err(format!("rank {} went from step {} to step {}", later.rank, earlier.step, later.step));
            } else if *lineages.entry(earlier.step).or_insert(earlier.lineage) != earlier.lineage {
                return Err(format!("two groups took step {}, and both went on", earlier.step));
            }
        }
    }
    Ok(())
}

#[test]
fn two_groups_and_steps_out_of_order_are_found() {
    let outcome = |first: &[&str]| {
        let second = ["step 1 7 1 0 0 1", "step 2 8 1 1 1", "step 3 9 1 1 1"];
        check(&[first, &second].map(|lines| lines.iter().map(|line| Record::parse(line).unwrap()).collect()))
    };
    assert_eq!(outcome(&["step 1 7 0 0 0 1", "step 2 5 0 0 0 1"]), Ok(()));
    for (lines, words) in [
        (&["step 2 5 0 0 0 1", "step 3 6 0 0 0 1"][..], "both went on"),
        (&["step 2 5 0 1 0"], "two groups are generation 1"),
        (&["step 1 7 0 0 0 1", "step 1 7 0 0 0 1"], "from step 1 to step 1"),
        (&["step 1 7 0 0 0 1", "step 3 9 0 0 0 1"], "from step 1 to step 3"),
        (&["step 1 7 1 0 0 1"], "two processes are rank 1"),
    ] {
        assert!(outcome(lines).unwrap_err().contains(words), "{lines:?}");
    }
}
