//! Finding the driver, NCCL and a GPU, and each way in which that fails.

use std::sync::Arc;

use dist_nccl::cudarc::driver::CudaContext;
use dist_nccl::{AsNcclBackend, NcclBackend, NcclError, NcclOptions, gpu_count, gpu_ordinal};
use dist_transport::SubBackend;

use super::Needs::{AnyGpus, Double, OneGpu};
use super::{Case, Host, assert_fails, case, nccl};

const ONLY_A_DRIVER: crate::job::Setting = (None, "LD_LIBRARY_PATH", "{}/driver");

pub(super) const CASES: &[Case] = &[
    case("start/hybrid", AnyGpus, hybrid),
    case("start/shared-gpu", OneGpu, shared_gpu),
    case("start/each-sees-its-own", Double, |host| assert_eq!(nccl(host).stream().context().ordinal(), 0)).with(&[
        (Some(0), "DOUBLE_GPUS", "x"),
        (Some(1), "DOUBLE_GPUS", "y"),
        (Some(2), "DOUBLE_GPUS", "z"),
    ]),
    case("start/from-a-wheel", Double, hybrid).with(&[
        ONLY_A_DRIVER,
        (Some(0), "VIRTUAL_ENV", "{}/python"),
        (Some(1), "PATH", "{}/python/bin"),
        (Some(2), "DIST_NCCL_LIB", "{}"),
    ]),
    case("start/no-library", OneGpu, |host| given(host, "/nowhere/libnccl.so.2", "cannot load NCCL (/nowhere/")),
    case("start/missing-symbol", OneGpu, |host| given(host, "libm.so.6", "libm.so.6 has no `ncclGetVersion`")),
    case("start/no-driver", Double, no_driver).with(&[(Some(1), "LD_LIBRARY_PATH", "")]),
    case("start/stub-driver", Double, |host| rank_1(host, "STUB_LIBRARY")).with(&[(Some(1), "DOUBLE_FAULT", "stub")]),
    case("start/no-gpu", Double, |host| rank_1(host, "shows no GPU")).with(&[(Some(1), "DOUBLE_GPUS", "")]),
    case("start/too-old", Double, |host| rank_1(host, "is NCCL 2.7.8, but 2.17.0 or later")).with(&[(
        Some(1),
        "DOUBLE_VERSION",
        "2708",
    )]),
    case("start/versions-differ", Double, |host| {
        assert_fails(NcclBackend::new(host), Some(2), &["rank 2 has NCCL 2.20.5, but rank 0 has 2.28.9"])
    })
    .with(&[(Some(2), "DOUBLE_VERSION", "22005")]),
    case("start/nccl-fails", Double, |host| {
        assert_fails(NcclBackend::new(host), Some(1), &["starting NCCL", "unhandled system error", "told to fail"])
    })
    .with(&[(Some(1), "DOUBLE_FAULT", "init")]),
    case("start/a-rank-dies", Double, |host| assert_fails(NcclBackend::new(host), Some(1), &["was lost"]))
        .with(&[(Some(1), "DOUBLE_FAULT", "die-in-init")])
        .killing(1),
];

fn hybrid(host: Host) {
    let (rank, ranks) = (host.rank(), host.world_size());
    let backend: Host = Arc::new(NcclBackend::new(host.clone()).unwrap());
    assert!(host.as_nccl_backend().is_none());
    let gpu = backend.as_nccl_backend().unwrap().communicator();
    assert_eq!((gpu.rank(), gpu.world_size(), gpu.stream().context().ordinal()), (rank, ranks, rank));
    // A rank keeps its GPU in a sub-group, where it has another local rank.
    assert_eq!(gpu_ordinal(&SubBackend::new(host.clone(), vec![rank]).unwrap()).unwrap(), rank);
    if ranks > 1 {
        let mut byte = [0];
        backend.send(&[rank as u8], (rank + 1) % ranks).unwrap();
        host.recv(&mut byte, (rank + ranks - 1) % ranks).unwrap();
        assert_eq!(usize::from(byte[0]), (rank + ranks - 1) % ranks);
    }
}

fn shared_gpu(host: Host) {
    gpu_count().unwrap();
    let options = NcclOptions::default().stream(CudaContext::new(0).unwrap().default_stream());
    assert_fails(NcclBackend::with_options(host.clone(), options), Some(1), &["rank 1 and rank 0 share GPU"]);
    host.barrier().unwrap();
}

fn given(host: Host, library: &str, words: &str) {
    assert_fails(NcclBackend::with_options(host.clone(), NcclOptions::default().library(library)), None, &[words]);
    host.barrier().unwrap();
}

/// Rank 1 gets the error itself, the others hear of it, and the host carries on.
fn rank_1(host: Host, words: &str) {
    assert_fails(NcclBackend::new(host.clone()), (host.rank() != 1).then_some(1), &[words]);
    host.barrier().unwrap();
}

/// On a machine that has a real driver, rank 1 finds that, and there is nothing to see.
fn no_driver(host: Host) {
    let mut lacks = [u8::from(matches!(gpu_count(), Err(NcclError::NoDriver { .. })))];
    dist_collectives::Communicator::new(host.clone()).broadcast(&mut lacks, 1).unwrap();
    assert!(lacks == [1] || std::path::Path::new("/proc/driver/nvidia").exists());
    if lacks == [1] {
        rank_1(host, "no usable CUDA driver (libcuda.so.1");
    }
}
