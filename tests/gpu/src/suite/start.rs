//! Finding the driver, NCCL and a GPU, and each way in which that fails.

use std::sync::Arc;

use dist_nccl::cudarc::driver::CudaContext;
use dist_nccl::{AsNcclBackend, NcclBackend, NcclError, NcclOptions, gpu_count, gpu_ordinal};
use dist_transport::SubBackend;

use super::Needs::{AnyGpus, Double, OneGpu, TwoGpus};
use super::{Case, Host, OLD_NCCL, SHORT_TIMEOUT, assert_fails, case, nccl, stage, victim};
use crate::faults::{Fault, VERSION};
use crate::job::VISIBLE;

const ONLY_A_DRIVER: crate::job::Setting = (None, "LD_LIBRARY_PATH", "{}/driver");

pub(super) const CASES: &[Case] = &[
    case("start/hybrid", AnyGpus, hybrid),
    case("start/shared-gpu", OneGpu, shared_gpu),
    case("start/each-sees-its-own", AnyGpus, |host| assert_eq!(nccl(host).stream().context().ordinal(), 0)).with(&[
        (Some(0), VISIBLE, "{0}"),
        (Some(1), VISIBLE, "{1}"),
        (Some(2), VISIBLE, "{2}"),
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
    case("start/no-gpu", OneGpu, |host| rank_1(host, "shows no GPU")).with(&[(Some(1), VISIBLE, "")]),
    case("start/too-old", Double, |host| rank_1(host, "is NCCL 2.7.8, but 2.17.0 or later")).with(&[(
        Some(1),
        VERSION,
        "2708",
    )]),
    case("start/versions-differ", TwoGpus, |host| {
        assert_fails(NcclBackend::new(host), Some(1), &["rank 1 has NCCL 2.20.5, but rank 0 has 2."])
    })
    .with(&[(Some(1), VERSION, "22005")]),
    case("start/one-at-a-time-on-old-nccl", AnyGpus, one_at_a_time).with(&[OLD_NCCL]),
    case("start/nccl-fails", AnyGpus, |host| does_not_start(host, Fault::StartFails, "system error")),
    case("start/nccl-cannot-connect", AnyGpus, |host| does_not_start(host, Fault::CallFails, "the fault was staged")),
    case("slow/nccl-never-starts", AnyGpus, |host| does_not_start(host, Fault::StartStalls, "still waiting"))
        .with(&[SHORT_TIMEOUT]),
    case("start/a-rank-dies", TwoGpus, |host| {
        stage(&host, Fault::DiesAtStart);
        assert_fails(NcclBackend::new(host), Some(1), &["was lost"])
    })
    .killing(1),
    case("start/settings-reach-nccl", AnyGpus, settings_reach_nccl).with(&[
        (None, "DIST_TRANSPORT", "tcp"),
        (None, "NCCL_SOCKET_IFNAME", ""),
        (None, "NCCL_SHM_DISABLE", ""),
    ]),
];

fn does_not_start(host: Host, fault: Fault, words: &str) {
    stage(&host, fault);
    assert_fails(NcclBackend::new(host.clone()), Some(victim(&host)), &["starting NCCL", words]);
    host.barrier().unwrap();
}

fn one_at_a_time(host: Host) {
    let (gpu, words) = (nccl(host.clone()), ["is NCCL 2.23.4, but 2.27.0 or later is needed for several"]);
    assert_fails(gpu.split(0, 0), None, &words);
    assert_fails(gpu.duplicate(), None, &words);
    assert_fails(NcclBackend::new(host.clone()), None, &words);
    gpu.barrier().unwrap();
    drop(gpu);
    nccl(host).barrier().unwrap();
}

fn settings_reach_nccl(host: Host) {
    assert_eq!(["NCCL_SOCKET_IFNAME", "NCCL_SHM_DISABLE"].map(|name| std::env::var(name).unwrap()), ["=lo", "1"]);
    nccl(host).barrier().unwrap();
}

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
