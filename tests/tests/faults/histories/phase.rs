//! A few faults in quick succession, and who must come through them.

use crate::seeds::Random;

pub(super) const HOSTS: usize = 3;
const MAX_MEMBERS: usize = 6;

/// Each names a process, but `Join` and `Cut` a host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Kill(usize),
    /// Until the others have gone on without it.
    Freeze(usize),
    /// For far less than the heartbeat timeout.
    Stall(usize),
    Leave(usize),
    Join(usize),
    Cut(usize),
}

#[derive(Debug)]
pub(super) struct Phase {
    pub(super) faults: Vec<Fault>,
    /// The processes that no fault is aimed at, new ones too. The quorum rule says that they go on.
    pub(super) survivors: Vec<usize>,
}

/// A job between phases.
pub(super) struct Situation<'a> {
    /// Processes, by rising job rank.
    pub(super) members: &'a [usize],
    /// The host of every process so far.
    pub(super) hosts: &'a [usize],
    pub(super) has_network: bool,
}

impl Situation<'_> {
    /// Faults that the job must survive.
    pub(super) fn survivable(&self, random: &mut Random) -> Phase {
        loop {
            let faults = self.any(random);
            if let Some(survivors) = self.survivors(&faults) {
                return Phase { faults, survivors };
            }
        }
    }

    /// One to three faults, aimed at different processes.
    pub(super) fn any(&self, random: &mut Random) -> Vec<Fault> {
        let (mut targets, mut faults, mut next) = (self.members.to_vec(), Vec::new(), self.hosts.len());
        let count = random.pick(&[1, 2, 2, 3]);
        while faults.len() < count && !targets.is_empty() {
            let (target, host) = (random.pick(&targets), if self.has_network { random.below(HOSTS) } else { 0 });
            use Fault::*;
            let fault = random.pick(&[Kill, Kill, Kill, Freeze, Freeze, Stall, Leave, Join, Join, Join, Cut, Cut, Cut]
                as &[fn(usize) -> Fault]);
            match fault(host) {
                Join(_) if targets.len() >= MAX_MEMBERS => {}
                Join(_) => {
                    faults.push(Join(host));
                    targets.push(next);
                    next += 1;
                }
                Cut(_) if !self.has_network || faults.contains(&Cut(host)) => {}
                Cut(_) => faults.push(Cut(host)),
                // A new process may not be a member yet, and so cannot be put out or leave.
                Freeze(_) | Leave(_) if target >= self.hosts.len() => {}
                _ => {
                    faults.push(fault(target));
                    targets.retain(|&other| other != target);
                }
            }
        }
        faults
    }

    /// `None` unless they have a quorum, in whatever order the faults are noticed.
    fn survivors(&self, faults: &[Fault]) -> Option<Vec<usize>> {
        use Fault::*;
        let new_hosts =
            Vec::from_iter(faults.iter().filter_map(|f| if let Join(host) = f { Some(*host) } else { None }));
        let hosts = [self.hosts, &new_hosts].concat();
        let is_cut = |process: usize| faults.contains(&Cut(hosts[process]));
        let is_hit =
            |&p: &usize| is_cut(p) || [Kill(p), Freeze(p), Leave(p)].iter().any(|fault| faults.contains(fault));
        let (hit, spared): (Vec<usize>, Vec<_>) = self.members.iter().copied().partition(is_hit);
        let (hit_joiners, joiners): (Vec<usize>, Vec<_>) = (self.hosts.len()..hosts.len()).partition(is_hit);

        let is_certain = |fault: &Fault| match fault {
            Kill(_) => !self.has_network,
            Freeze(_) | Cut(_) => false,
            Stall(_) | Leave(_) | Join(_) => true,
        };
        let wins_a_tie = faults.len() == 1 && spared.len() == hit.len() && spared[0] == self.members[0];
        if hit_joiners.iter().any(|&joiner| is_cut(joiner)) {
            None
        } else if spared.len() > hit.len() + hit_joiners.len() || wins_a_tie {
            Some([spared, joiners].concat())
        } else if faults.iter().all(is_certain) {
            (!spared.is_empty()).then(|| [spared, joiners].concat())
        } else {
            // It is the host that was cut off that has the quorum.
            matches!(faults, [Cut(_)]).then_some(hit)
        }
    }
}
