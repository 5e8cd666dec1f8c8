//! Calls do not wait for the GPU, and yet no buffer is read, changed or freed under them.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_collectives::ReduceOp;
use dist_nccl::cudarc::driver::{CudaContext, CudaStream};
use dist_nccl::{NcclBackend, NcclCommunicator, NcclOptions, gpu_context};

use super::Needs::{AnyGpus, TwoGpus};
use super::{Case, Host, case, download, nccl, upload};

pub(super) const CASES: &[Case] = &[
    case("ordering/no-wait", TwoGpus, no_wait),
    case("ordering/other-streams", AnyGpus, other_streams),
    case("ordering/third-stream", TwoGpus, third_stream),
    case("ordering/other-thread", AnyGpus, other_thread),
    case("ordering/dropped-stream", AnyGpus, dropped_stream),
    case("ordering/far-ahead", AnyGpus, far_ahead),
];

/// Rank 1 makes its call only once the others have returned from theirs.
fn no_wait(host: Host) {
    let gpu = nccl(host.clone());
    let mut data = upload(gpu.stream(), [1u64]);
    // NCCL connects on first use, which does wait for the other ranks.
    gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
    if host.rank() == 1 {
        host.barrier().unwrap();
    }
    gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
    if host.rank() != 1 {
        host.barrier().unwrap();
    }
    assert_eq!(download(&data), [host.world_size().pow(2) as u64]);
}

/// Fills, reuses, reads and drops buffers of `stream` right around the calls.
fn churn(gpu: &NcclCommunicator, stream: &Arc<CudaStream>) {
    let ranks = gpu.world_size() as u32;
    for round in 1..5 {
        let (mut part, mut whole) = (upload(stream, [round; 64]), upload(stream, vec![0; 64 * ranks as usize]));
        gpu.all_gather(&mut part, &mut whole).unwrap();
        download(&part);
        stream.memset_zeros(&mut part).unwrap();
        drop(part);
        gpu.allreduce(&mut whole, ReduceOp::Sum).unwrap();
        assert!(download(&whole).iter().all(|&value| value == round * ranks));
        gpu.broadcast(&mut whole, 0).unwrap();
    }
    gpu.synchronize().unwrap();
}

fn other_streams(host: Host) {
    let gpu = nccl(host);
    let context = gpu.stream().context();
    // A second value for the same context, on which cudarc keeps no events.
    let untracked = CudaContext::new(context.ordinal()).unwrap().default_stream();
    for stream in [gpu.stream().clone(), context.new_stream().unwrap(), untracked] {
        churn(&gpu, &stream);
        churn(&gpu.with_stream(stream).unwrap(), gpu.stream());
    }
}

/// While rank 1 holds up the call, a stream that is neither the call's nor the buffers' copies the output, and reads and
/// then overwrites the input.
fn third_stream(host: Host) {
    let first = nccl(host.clone());
    let context = first.stream().context();
    let (home, third) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let untracked = CudaContext::new(context.ordinal()).unwrap().default_stream();
    for gpu in [first.clone(), first.with_stream(home.clone()).unwrap(), first.with_stream(untracked).unwrap()] {
        let [mut ahead, mut part, mut part_copy] = [(); 3].map(|()| upload(&home, [7u32]));
        let [mut whole, mut whole_copy] = [(); 2].map(|()| upload(&home, vec![0u32; gpu.world_size()]));
        // NCCL connects on first use, which would wait for the late rank.
        gpu.all_gather(&mut upload(&home, [1u32]), &mut whole)
            .and_then(|()| gpu.allreduce(&mut ahead, ReduceOp::Max))
            .unwrap();
        gpu.barrier().unwrap();
        if host.rank() == 1 {
            thread::sleep(Duration::from_millis(100));
        }
        gpu.allreduce(&mut ahead, ReduceOp::Max).and_then(|()| gpu.all_gather(&mut part, &mut whole)).unwrap();
        third.memcpy_dtod(&part, &mut part_copy).and_then(|()| third.memset_zeros(&mut part)).unwrap();
        third.memcpy_dtod(&whole, &mut whole_copy).unwrap();
        assert_eq!(download(&whole_copy), vec![7; gpu.world_size()]);
    }
}

/// candle's default stream is the per-thread one.
fn other_thread(host: Host) {
    let stream = gpu_context(&*host).unwrap().per_thread_stream();
    let backend = NcclBackend::with_options(host, NcclOptions::default().stream(stream.clone())).unwrap();
    let gpu = backend.communicator();
    for _ in 0..4 {
        let mut data = upload(&stream, [1u32; 64]);
        gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
        assert_eq!(thread::spawn(move || download(&data)).join().unwrap(), [gpu.world_size() as u32; 64]);
    }
}

/// The call's stream is the only one that its context has made, and the handle on it is gone before the work is.
fn dropped_stream(host: Host) {
    let gpu = nccl(host.clone());
    let context = CudaContext::new(gpu.stream().context().ordinal()).unwrap();
    let mut data = upload(&context.default_stream(), [1u32; 64]);
    // NCCL connects on first use, which would wait for the late rank.
    gpu.barrier().unwrap();
    if host.rank() == 1 {
        thread::sleep(Duration::from_millis(200));
    }
    gpu.with_stream(context.new_stream().unwrap()).unwrap().allreduce(&mut data, ReduceOp::Sum).unwrap();
    assert_eq!(download(&data), [host.world_size() as u32; 64]);
}

/// More calls than may be unchecked or unfinished at once, and a drop with the last one under way.
fn far_ahead(host: Host) {
    let gpu = nccl(host.clone());
    let mut data = upload(gpu.stream(), [1u32]);
    (0..5000).for_each(|_| gpu.allreduce(&mut data.slice_mut(..0), ReduceOp::Max).unwrap());
    (0..300).for_each(|_| gpu.allreduce(&mut data, ReduceOp::Max).unwrap());
    gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
    drop(gpu);
    assert_eq!(download(&data), [host.world_size() as u32]);
}
