//! `gpu_allreduce` and `gpu_broadcast`, by both ways.

use dist_collectives::{Element, ReduceOp, f16};
use dist_nccl::{AsNcclBackend, gpu_allreduce, gpu_backend, gpu_broadcast, gpu_context};
use dist_transport::Config;
use dist_transport::testing::Simulation;

use super::Needs::{Alone, AnyGpus, OneGpu};
use super::{Case, Host, Number, OLD_NCCL, ON_ONE_GPU, ONLY_NCCL, assert_fails, case, download, stage, upload, victim};
use crate::faults::Fault;

pub(super) const CASES: &[Case] = &[
    case("host/round-trip", OneGpu, both_calls),
    case("host/round-trip-over-tcp", OneGpu, both_calls).with(&[(None, "DIST_TRANSPORT", "tcp")]),
    case("host/lengths-differ", OneGpu, lengths_differ),
    case("host/chooses-nccl", AnyGpus, |host| choice(host, true)),
    case("host/one-rank-lacks-nccl", OneGpu, |host| choice(host, false)).with(&[(
        Some(2),
        "DIST_NCCL_LIB",
        "/nowhere",
    )]),
    case("host/ranks-share-a-gpu", OneGpu, |host| choice(host, false)).with(&[ON_ONE_GPU]),
    case("host/chooses-old-nccl", AnyGpus, |host| choice(host, true)).with(&[OLD_NCCL]),
    case("host/nccl-does-not-start", AnyGpus, |host| {
        stage(&host, Fault::CallFails);
        choice(host, false)
    })
    .saying("GPU collectives go through host memory, because"),
    case("host/nccl-is-asked-for", AnyGpus, asked_for).with(&[(Some(0), ONLY_NCCL.1, ONLY_NCCL.2)]),
    case("host/nccl-is-turned-off", AnyGpus, |host| choice(host, false)).with(&[(Some(0), "DIST_NCCL", "0")]),
    case("host/nccl-cannot-encrypt", AnyGpus, |host| choice(host, false))
        .with(&[(None, "DIST_ENCRYPT", "1"), (None, "DIST_SECRET", "known to these ranks")])
        .saying("NCCL cannot encrypt"),
    case("host/hosts-encrypt-by-default", Alone, |_| on_two_hosts(None)).saying("NCCL cannot encrypt between hosts"),
    case("host/hosts-are-trusted", Alone, |_| on_two_hosts(Some(false)))
        .with(&[(None, "DIST_NCCL_LIB", "/nowhere")])
        .saying("cannot load NCCL"),
];

/// The hosts are simulated, so NCCL never starts: the warning shows whether it was tried.
fn on_two_hosts(encrypt: Option<bool>) {
    let job = Simulation::new(2).hosts(&[0, 1]).config(Config { encrypt, ..Config::default() });
    assert_eq!(job.run(|host| gpu_backend(host).unwrap().as_nccl_backend().is_some()), [false; 2]);
}

/// One rank's wish binds all.
fn asked_for(host: Host) {
    stage(&host, Fault::StartFails);
    assert_fails(gpu_backend(host.clone()).map(drop), Some(victim(&host)), &["starting NCCL"]);
}

fn choice(host: Host, is_nccl: bool) {
    let backend = gpu_backend(host).unwrap();
    assert_eq!(backend.as_nccl_backend().is_some(), is_nccl);
    on_length::<f32>(&backend, 1000);
}

fn both_calls(backend: Host) {
    // Empty, within a piece, one piece, and more pieces than slots with a short last one.
    for len in [0, 3, 1 << 16, (5 << 16) + 1] {
        on_length::<f32>(&backend, len);
    }
    on_length::<f16>(&backend, 300_001);
    on_length::<u8>(&backend, 300_001);
}

fn on_length<T: Number + Element>(backend: &Host, len: usize) {
    let (rank, ranks) = (backend.rank(), backend.world_size());
    let stream = gpu_context(&**backend).unwrap().default_stream();
    // A prime period, so that no two pieces are alike. One element on each side must stay as it is.
    let values = |of: &dyn Fn(usize) -> usize| (0..len + 2).map(|index| T::of(of(index) as f64)).collect::<Vec<_>>();
    let own = |index| index % 61 + rank;
    let inside = |index, value| if (1..=len).contains(&index) { value } else { own(index) };

    let mut data = upload(&stream, values(&own));
    gpu_allreduce(backend, &mut data.slice_mut(1..=len), ReduceOp::Sum).unwrap();
    assert!(download(&data) == values(&|index| inside(index, index % 61 * ranks + (0..ranks).sum::<usize>())));

    let mut data = upload(&stream, values(&own));
    gpu_broadcast(backend, &mut data.slice_mut(1..=len), ranks - 1).unwrap();
    assert!(download(&data) == values(&|index| inside(index, index % 61 + ranks - 1)));
}

/// Rank 2 has whole pieces, but fewer.
fn lengths_differ(backend: Host) {
    let stream = gpu_context(&*backend).unwrap().default_stream();
    let mut data = upload(&stream, vec![1f32; if backend.rank() == 2 { 2 << 16 } else { 3 << 16 }]);
    assert_fails(gpu_allreduce(&backend, &mut data, ReduceOp::Sum), Some(2), &["131072", "196608"]);
}
