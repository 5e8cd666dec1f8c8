//! What would hang NCCL, or give a wrong result in silence, is an error on every rank that names the one at fault.

use std::thread;
use std::time::Duration;

use dist_collectives::ReduceOp;
use dist_nccl::{NcclCommunicator, NcclError, Result};

use super::Needs::{AnyGpus, Double, TwoGpus};
use super::{Case, Host, OLD_NCCL, SHORT_TIMEOUT, assert_fails, case, download, nccl, stage, upload, victim};
use crate::faults::{Fault, interpose};
use crate::job::Setting;

const DRIVER_BLOCKS: &[Setting] = &[(None, "DOUBLE_FAULT", "slow-query")];

pub(super) const CASES: &[Case] = &[
    case("failures/a-rank-dies", TwoGpus, a_rank_dies).killing(1),
    case("failures/survivors-regroup", TwoGpus, survivors_regroup).killing(1),
    case("failures/regroup-on-old-nccl", TwoGpus, survivors_regroup).with(&[OLD_NCCL]).killing(1),
    case("failures/a-rank-leaves", TwoGpus, a_rank_leaves),
    case("failures/a-rank-is-late", TwoGpus, a_rank_is_late).with(&[SHORT_TIMEOUT]),
    case("failures/lengths-differ", TwoGpus, |host| differ(host, 8, ReduceOp::Sum, &["(8 f32, sum)", "(16 f32, sum)"])),
    case("failures/reductions-differ", TwoGpus, |host| differ(host, 16, ReduceOp::Max, &["f32, max)", "f32, sum)"])),
    case("failures/batches-differ", TwoGpus, batches_differ),
    case("failures/one-rank-refuses", TwoGpus, one_rank_refuses),
    case("failures/ends-differ", TwoGpus, ends_differ),
    case("failures/shares-differ", TwoGpus, shares_differ),
    case("failures/nccl-reports", AnyGpus, nccl_reports),
    case("failures/in-a-split", TwoGpus, in_a_split),
    case("failures/nccl-stalls", TwoGpus, nccl_stalls).with(&[SHORT_TIMEOUT]),
    case("failures/abort-blocks", AnyGpus, |host| {
        Fault::EndBlocks.stage();
        nccl_reports(host)
    }),
    case("slow/destroy-blocks", AnyGpus, destroy_blocks),
    case("failures/driver-blocks-in-a-check", Double, |host| driver_blocks(host, false)).with(DRIVER_BLOCKS).killing(1),
    case("failures/driver-blocks-after-it", Double, |host| driver_blocks(host, true)).with(DRIVER_BLOCKS).killing(1),
    case("slow/stuck-inside-nccl", TwoGpus, stuck)
        .killing(1)
        .saying("rank 1 is stuck inside NCCL, and ends itself. The cause: "),
];

/// Waits on the bare stream, as a framework would. Only the abort can end that wait.
fn allreduce(gpu: &NcclCommunicator, len: usize, op: ReduceOp) -> Result<()> {
    let mut data = upload(gpu.stream(), vec![1f32; len]);
    gpu.allreduce(&mut data, op)?;
    download(&data);
    gpu.synchronize()
}

/// After a first call, so that NCCL is connected and the failure finds work on the stream.
fn warm(host: Host) -> NcclCommunicator {
    let gpu = nccl(host);
    allreduce(&gpu, 16, ReduceOp::Sum).unwrap();
    gpu
}

/// Once NCCL has started, and the others have come this far, it has `fault` on the victim.
fn faulty(host: &Host, fault: Fault) -> NcclCommunicator {
    interpose();
    let gpu = warm(host.clone());
    after_the_others(host);
    stage(host, fault);
    gpu
}

/// The failure stays, for later calls and on the host.
#[track_caller]
fn assert_failed(gpu: &NcclCommunicator, outcome: Result<()>, rank: usize, words: &[&str]) {
    assert_fails(outcome, Some(rank), words);
    assert_fails(allreduce(gpu, 16, ReduceOp::Sum), Some(rank), words);
    assert_fails(gpu.host().barrier().map_err(NcclError::from), Some(rank), words);
}

/// The victim goes on only once the others have come this far. A barrier could still hold them when it fails.
pub(super) fn after_the_others(host: &Host) {
    let victim = victim(host);
    match host.rank() == victim {
        true => {
            (0..host.world_size()).filter(|&rank| rank != victim).for_each(|rank| host.recv(&mut [], rank).unwrap())
        }
        false => host.send(&[], victim).unwrap(),
    }
}

fn a_rank_dies(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    if gpu.rank() == 1 {
        std::process::abort();
    }
    assert_failed(&gpu, allreduce(&gpu, 16, ReduceOp::Sum), 1, &["was lost"]);
}

/// Each survivor keeps its GPU under its new rank. The failed communicator neither hinders the new one nor ends it.
fn survivors_regroup(host: Host) {
    let old = warm(host.clone());
    after_the_others(&host);
    if old.rank() == 1 {
        std::process::abort();
    }
    assert!(allreduce(&old, 16, ReduceOp::Sum).unwrap_err().is_survivable());
    let new = warm(host.regroup().unwrap());
    assert_eq!(new.stream().context().ordinal(), host.rank());
    assert_fails(old.synchronize(), Some(1), &["was lost"]);
    drop(old);
    let mut ranks = upload(new.stream(), vec![9; new.world_size()]);
    new.all_gather(&mut upload(new.stream(), [host.rank() as u32]), &mut ranks).and_then(|()| new.barrier()).unwrap();
    assert_eq!(download(&ranks), [0, 2][..host.world_size() - 1]);
}

fn a_rank_leaves(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    if gpu.rank() != 1 {
        assert_failed(&gpu, allreduce(&gpu, 16, ReduceOp::Sum), 1, &["left without making this call"]);
    }
}

fn a_rank_is_late(host: Host) {
    let gpu = warm(host.clone());
    while gpu.rank() == 1 && gpu.synchronize().is_ok() {
        thread::sleep(Duration::from_millis(20));
    }
    assert_failed(&gpu, allreduce(&gpu, 16, ReduceOp::Sum), 1, &["NCCL allreduce(16 f32, sum)", "timed out"]);
}

fn differ(host: Host, len: usize, op: ReduceOp, words: &[&str]) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    let outcome = if gpu.rank() == 1 { allreduce(&gpu, len, op) } else { allreduce(&gpu, 16, ReduceOp::Sum) };
    assert_failed(&gpu, outcome, 1, words);
}

/// Rank 1 groups two calls that the others make one by one.
fn batches_differ(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    let [mut first, mut second] = [(); 2].map(|()| upload(gpu.stream(), [1f32]));
    let outcome = match gpu.rank() {
        1 => gpu.batch().broadcast(&mut first, 0).broadcast(&mut second, 0).run(),
        _ => gpu.broadcast(&mut first, 0).and_then(|()| gpu.broadcast(&mut second, 0)),
    };
    assert_failed(&gpu, outcome.and_then(|()| gpu.synchronize()), 1, &["as collective 2 of a batch"]);
}

fn one_rank_refuses(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    if gpu.rank() == 1 {
        allreduce(&gpu, 16, ReduceOp::BitAnd).unwrap_err();
    }
    assert_failed(&gpu, allreduce(&gpu, 16, ReduceOp::Sum), 1, &["refused for its arguments"]);
}

/// The same number of bytes, so NCCL itself would deliver them.
fn ends_differ(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    let outcome = match gpu.rank() {
        0 => gpu.recv(&mut upload(gpu.stream(), [0f32; 4]), 1),
        1 => gpu.send(&mut upload(gpu.stream(), [1i32; 4]), 0),
        _ => Ok(()),
    };
    assert_failed(&gpu, outcome.and_then(|()| gpu.barrier()), 1, &["send(4 i32)", "recv(4 f32)"]);
}

/// Rank 1 sends rank 0 nothing, where that expects an element.
fn shares_differ(host: Host) {
    let gpu = warm(host.clone());
    after_the_others(&host);
    let (expected, mut sent) = (vec![1; gpu.world_size()], vec![1; gpu.world_size()]);
    sent[0] = usize::from(gpu.rank() != 1);
    let [mut send, mut recv] = [&sent, &expected].map(|counts| upload(gpu.stream(), vec![0u8; counts.iter().sum()]));
    let outcome = gpu.all_to_all_uneven(&mut send, &sent, &mut recv, &expected);
    assert_failed(&gpu, outcome.and_then(|()| gpu.barrier()), 1, &["send(0 u8)", "recv(1 u8)"]);
}

fn nccl_reports(host: Host) {
    let gpu = faulty(&host, Fault::CallFails);
    let words = ["NCCL failed on rank", "unhandled system error"];
    assert_failed(&gpu, allreduce(&gpu, 16, ReduceOp::Sum), victim(&host), &words);
}

/// Rank 2 is in no call with rank 1, but must not go on with it as if its buffers were sound.
fn in_a_split(host: Host) {
    interpose();
    let gpu = nccl(host.clone());
    let part = gpu.split(gpu.rank() / 2, 0).unwrap();
    after_the_others(&host);
    stage(&host, Fault::CallFails);
    assert_eq!(allreduce(&part, 16, ReduceOp::Sum).is_ok(), gpu.rank() == 2);
    assert_failed(&gpu, gpu.barrier(), 1, &["NCCL failed on rank 1"]);
}

/// All make the call, and only rank 1 sees it end.
fn nccl_stalls(host: Host) {
    let gpu = faulty(&host, Fault::CallVanishes);
    let mut outcome = allreduce(&gpu, 16, ReduceOp::Sum);
    while gpu.rank() == 1 && outcome.is_ok() {
        thread::sleep(Duration::from_millis(20));
        outcome = gpu.synchronize();
    }
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("NCCL allreduce(16 f32, sum) on the GPU timed out"), "{error}");
}

/// It holds up neither the drop nor the next communicator.
fn destroy_blocks(host: Host) {
    Fault::EndBlocks.stage();
    (0..2).for_each(|_| drop(warm(host.clone())));
    host.barrier().unwrap();
}

/// The watching thread is blocked in the driver when rank 1 dies, so only the checking one can abort.
fn driver_blocks(host: Host, all_call: bool) {
    let gpu = faulty(&host, Fault::CallVanishes);
    let mut data = upload(gpu.stream(), [1f32]);
    if all_call || gpu.rank() != 1 {
        gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
    }
    after_the_others(&host);
    if gpu.rank() == 1 {
        thread::sleep(Duration::from_millis(300));
        std::process::abort();
    }
    download(&data);
    assert_failed(&gpu, gpu.synchronize(), 1, &["was lost"]);
}

/// Rank 1 disagrees, and its call never returns.
fn stuck(host: Host) {
    let gpu = faulty(&host, Fault::CallBlocks);
    let outcome = allreduce(&gpu, if gpu.rank() == 1 { 8 } else { 16 }, ReduceOp::Sum);
    assert_failed(&gpu, outcome, 1, &["(8 f32, sum)"]);
}
