//! What `--check` has found, and how it is shown.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) node: String,
    pub(super) host: String,
}

/// The figures for two ranks, from the lower one.
#[derive(Serialize, Deserialize)]
pub(super) struct Speed {
    pub(super) ranks: [usize; 2],
    pub(super) shared_memory: bool,
    /// Why they cannot read each other's plain buffers, if they share memory and cannot.
    pub(super) obstacle: Option<String>,
    pub(super) round_trip_seconds: f64,
    pub(super) bytes_a_second: f64,
}

/// A row a link. One with under half the median bandwidth of its kind is marked.
pub(super) fn table(members: &[Member], speeds: &[Speed]) -> String {
    let name = |rank: usize| format!("node {} ({})", members[rank].node, members[rank].host);
    let width = (0..members.len()).map(|rank| name(rank).chars().count()).max().unwrap_or(0);
    let kind = |speed: &Speed| (speed.shared_memory, members[speed.ranks[0]].node == members[speed.ranks[1]].node);
    let mut text = format!("All {} ranks reach each other.\n", members.len());
    let _ = writeln!(text, "{:width$}  {:width$}  over            round trip    bandwidth", "between", "and");
    for speed in speeds {
        let alike = Vec::from_iter(speeds.iter().filter(|other| kind(other) == kind(speed)));
        let far_faster = alike.iter().filter(|other| other.bytes_a_second > 2.0 * speed.bytes_a_second).count();
        let [from, to] = speed.ranks.map(name);
        let over = if speed.shared_memory { "shared memory" } else { "TCP" };
        let (us, gb) = (speed.round_trip_seconds * 1e6, speed.bytes_a_second / 1e9);
        let mark = if 2 * far_faster >= alike.len() { "  slow" } else { "" };
        let _ = writeln!(text, "{from:width$}  {to:width$}  {over:13}  {us:8.1} µs  {gb:6.3} GB/s{mark}");
    }
    let mut by_obstacle = BTreeMap::<_, BTreeSet<_>>::new();
    for speed in speeds.iter().filter(|speed| speed.shared_memory) {
        by_obstacle.entry(&speed.obstacle).or_default().insert(name(speed.ranks[0]));
    }
    for (obstacle, nodes) in &by_obstacle {
        let place = if by_obstacle.len() == 1 {
            "Within a host".to_owned()
        } else {
            format!("On {}", Vec::from_iter(nodes.clone()).join(", "))
        };
        let _ = match obstacle {
            None => writeln!(text, "{place}, large buffers are copied once whenever that is faster."),
            Some(obstacle) => writeln!(text, "{place}, large plain buffers are copied twice, because {obstacle}."),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_slow_only_beside_links_of_its_kind() {
        let members = ["0", "0", "1", "2"].map(|node| Member { node: node.into(), host: "h".into() });
        let speeds = [([0, 1], 9e9), ([0, 2], 1e9), ([0, 3], 4e8), ([2, 3], 9e8)].map(|(ranks, bytes_a_second)| {
            Speed { ranks, shared_memory: ranks == [0, 1], obstacle: None, round_trip_seconds: 2e-5, bytes_a_second }
        });
        let table = table(&members, &speeds);
        let slow = Vec::from_iter(table.lines().filter(|line| line.ends_with("slow")));
        assert_eq!(slow, ["node 0 (h)  node 2 (h)  TCP                20.0 µs   0.400 GB/s  slow"]);
    }
}
