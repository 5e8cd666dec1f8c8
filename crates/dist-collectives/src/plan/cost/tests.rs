//! Holds the model to arithmetic, and the selector and `docs/scaling.md` to the model.

use super::*;
use crate::Operation::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn chosen(cluster: &Cluster, operation: Operation, bytes: usize) -> Cost {
    cluster.cost(operation, bytes, cluster.choose(operation, bytes))
}

#[test]
fn the_model_agrees_with_arithmetic() {
    let cluster = Cluster::new(64, 1);
    // Six steps, each of two overheads, the latency, and 25,000 bytes in 8 microseconds.
    let Cost { microseconds, messages, network_bytes, peers } = chosen(&cluster, Allreduce, 25_000);
    assert_eq!((microseconds, messages, network_bytes, peers), (6.0 * 34.0, 6, 6 * 25_000, 6));
    // The links are busy nearly all the time.
    let Cost { microseconds, network_bytes, peers, .. } = chosen(&cluster, Allreduce, 256 * MIB);
    assert_eq!((network_bytes, peers), (2 * 63 * 4 * MIB, 63));
    assert!((1.0..1.1).contains(&(microseconds * 3125.0 / network_bytes as f64)), "{microseconds}");
}

#[test]
fn one_host_can_stand_for_all() {
    for cluster in [Cluster::new(128, 8), Cluster::new(128, 1)] {
        for operation in [Allreduce, AllGather, ReduceScatter, AllToAll] {
            let choice = cluster.choose(operation, 16 * MIB);
            let all = cluster.run(&cluster.task(operation, 16 * MIB), choice, cluster.ranks);
            let one = cluster.cost(operation, 16 * MIB, choice);
            assert_eq!((one.messages, one.network_bytes, one.peers), (all.messages, all.network_bytes, all.peers));
            assert!((one.microseconds / all.microseconds - 1.0).abs() < 0.05, "{operation}: {one:?} and {all:?}");
        }
    }
}

/// Away from that point, the chosen algorithm only gains on the other.
#[test]
fn where_the_selector_changes_algorithm_neither_is_far_ahead() {
    let mut misses = Vec::new();
    for (ranks, per_host) in [(64, 1), (256, 8), (512, 1), (2048, 8)] {
        let cluster = Cluster::new(ranks, per_host);
        for operation in [Allreduce, Broadcast, AllGather, ReduceScatter, Scan] {
            let small = cluster.choose(operation, 0);
            let mut sizes = (1..).map(|share| share * ELEMENT * ranks);
            let bytes = sizes.find(|&bytes| cluster.choose(operation, bytes).algorithm != small.algorithm).unwrap();
            let ratio =
                chosen(&cluster, operation, bytes).microseconds / cluster.cost(operation, bytes, small).microseconds;
            if !(1.0 / 3.0..3.0).contains(&ratio) {
                misses.push(format!("{operation} of {bytes} bytes on {ranks} ranks, {per_host} a host: {ratio:.2}"));
            }
        }
    }
    assert!(misses.is_empty(), "the time after the change, over the time before it: {misses:#?}");
}

fn size(bytes: usize) -> String {
    let units = [(MIB, "MiB"), (KIB, "KiB"), (1, "B")];
    let (unit, name) = units.into_iter().find(|&(unit, _)| bytes >= unit).unwrap();
    format!("{} {name}", (10.0 * bytes as f64 / unit as f64).round() / 10.0)
}

#[test]
fn the_page_has_the_models_figures() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/scaling.md")).unwrap();
    let calls = [
        (Allreduce, &[4, MIB, 64 * MIB, 1024 * MIB][..]),
        (Broadcast, &[4, 16 * MIB]),
        (Reduce, &[MIB]),
        (AllGather, &[64 * KIB, 64 * MIB]),
        (ReduceScatter, &[64 * KIB, 64 * MIB]),
        (AllToAll, &[64 * KIB, 64 * MIB]),
        (Gather, &[64 * KIB]),
        (Scatter, &[64 * KIB]),
        (Scan, &[4]),
    ];
    let (clusters, mut table) = ([1024, 16_384].map(|ranks| Cluster::new(ranks, 8)), String::new());
    for (operation, bytes) in calls.iter().flat_map(|&(operation, sizes)| sizes.iter().map(move |&at| (operation, at)))
    {
        for cluster in &clusters {
            let Cost { microseconds, messages, network_bytes, peers } = chosen(cluster, operation, bytes);
            let (ranks, algorithm) = (cluster.ranks, cluster.choose(operation, bytes).algorithm);
            let (bytes, network, time) = (size(bytes), size(network_bytes), microseconds / 1000.0);
            table += &format!(
                "| {operation} | {bytes} | {ranks} | `{algorithm}` | {peers} | {messages} | {network} | {time:.2} |\n"
            );
        }
    }
    assert!(page.contains(&table), "docs/scaling.md should have these rows:\n{table}");
}
