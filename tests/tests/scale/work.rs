//! Calls that check their own results, at any number of ranks. Each function gives how many calls it made.

use dist::{Communicator, ReduceOp, RpcAgent};

/// What `rank` has at `index`.
fn value(rank: usize, index: usize) -> u64 {
    (rank as u64 + 1) * (index as u64 + 3)
}

/// The sum at `index` over the first `ranks` ranks.
fn total(ranks: usize, index: usize) -> u64 {
    (ranks * (ranks + 1) / 2) as u64 * value(0, index)
}

fn values(rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| value(rank, index)).collect()
}

#[track_caller]
fn expect(got: &[u64], right: impl Fn(usize) -> u64) {
    let wrong = (0..got.len()).find(|&index| got[index] != right(index));
    assert_eq!(wrong, None, "an element of {} is wrong", got.len());
}

pub(crate) fn allreduce(comm: &Communicator, len: usize) -> usize {
    let mut data = values(comm.rank(), len);
    comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
    expect(&data, |index| total(comm.world_size(), index));
    1
}

/// Every collective but `all_to_all`, on whole buffers of `part` elements for each rank.
pub(crate) fn collectives(comm: &Communicator, part: usize, root: usize) -> usize {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let mine = values(rank, part * ranks);
    let (mut whole, mut share) = (mine.clone(), vec![0; part]);
    comm.broadcast(&mut whole, root).unwrap();
    expect(&whole, |index| value(root, index));

    whole.clone_from(&mine);
    comm.reduce(&mut whole, ReduceOp::Sum, root).unwrap();
    expect(&whole, |index| if rank == root { total(ranks, index) } else { mine[index] });

    whole.clone_from(&mine);
    comm.scan(&mut whole, ReduceOp::Sum).unwrap();
    expect(&whole, |index| total(rank + 1, index));

    comm.gather(&mine[..part], &mut whole, root).unwrap();
    expect(if rank == root { &whole } else { &[] }, |index| value(index / part, index % part));

    whole.fill(0);
    comm.all_gather(&mine[..part], &mut whole).unwrap();
    expect(&whole, |index| value(index / part, index % part));

    comm.scatter(&mine, &mut share, root).unwrap();
    expect(&share, |index| value(root, rank * part + index));

    comm.reduce_scatter(&mine, &mut share, ReduceOp::Sum).unwrap();
    expect(&share, |index| total(ranks, rank * part + index));

    comm.barrier().unwrap();
    8 + allreduce(comm, part * ranks)
}

pub(crate) fn all_to_all(comm: &Communicator, part: usize) -> usize {
    let send = values(comm.rank(), part * comm.world_size());
    let mut received = vec![0; send.len()];
    comm.all_to_all(&send, &mut received).unwrap();
    expect(&received, |index| value(index / part, comm.rank() * part + index % part));
    1
}

/// An allreduce and a broadcast that are under way together.
pub(crate) fn asynchronous(comm: &Communicator, len: usize) -> usize {
    let sum = comm.allreduce_async(values(comm.rank(), len), ReduceOp::Sum);
    let first = comm.broadcast_async(values(comm.rank(), len), 0);
    expect(&sum.wait().unwrap(), |index| total(comm.world_size(), index));
    expect(&first.wait().unwrap(), |index| value(0, index));
    2
}

/// Passes a message round the ring.
pub(crate) fn ring(comm: &Communicator, len: usize) -> usize {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (before, mut received) = ((rank + ranks - 1) % ranks, vec![0; len]);
    comm.sendrecv(&values(rank, len), (rank + 1) % ranks, &mut received, before).unwrap();
    expect(&received, |index| value(before, index));
    1
}

/// Makes `agent` answer [`call`]. No rank calls before all have come this far.
pub(crate) fn serve(agent: &RpcAgent, comm: &Communicator) {
    let rank = agent.rank();
    agent.register("sign", move |args| Ok([args, &rank.to_le_bytes()].concat()));
    comm.barrier().unwrap();
}

/// Calls all of `callees` at once, with about `bytes` of arguments each.
pub(crate) fn call(agent: &RpcAgent, callees: impl IntoIterator<Item = usize>, bytes: usize) -> usize {
    let args = agent.rank().to_le_bytes().repeat(bytes.div_ceil(size_of::<usize>()));
    let calls: Vec<_> = callees.into_iter().map(|callee| (callee, agent.rpc_async(callee, "sign", &args))).collect();
    let count = calls.len();
    for (callee, call) in calls {
        assert!(call.wait().unwrap() == [&args[..], &callee.to_le_bytes()].concat(), "rank {callee} answered wrongly");
    }
    count
}
