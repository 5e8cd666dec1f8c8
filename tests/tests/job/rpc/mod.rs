//! RPC in real processes: beside collectives, as it ends, and when it is stuck.

mod ending;
mod stuck;

use std::sync::Arc;
use std::time::Duration;

use dist::testing::Processes;
use dist::{Communicator, ReduceOp, RpcAgent, Transport};

/// While 256 MiB travel to rank 1, small calls to it and allreduces keep finishing.
fn a_huge_call_holds_up_nothing(transport: Transport) {
    let ranks = Processes::new(2).transport(transport).env("DIST_HEARTBEAT_TIMEOUT", "10").run(|backend| {
        let (agent, comm) = (RpcAgent::new(Arc::clone(&backend)), Communicator::new(backend));
        agent.register("sum", |args| Ok(vec![args.iter().step_by(4096).fold(0, |sum, byte| byte.wrapping_add(sum))]));
        comm.barrier().unwrap();
        let mut args = vec![0; if agent.rank() == 0 { 256 << 20 } else { 1 }];
        *args.iter_mut().step_by(4096).next_back().unwrap() = 7;
        let huge = agent.to(1).with_timeout(Duration::from_secs(120)).start("sum", &args);
        let mut rounds = 0;
        loop {
            assert_eq!(agent.rpc_sync(1 - agent.rank(), "sum", &[5]).unwrap(), [5]);
            let mut unfinished = [u32::from(!huge.is_finished())];
            comm.allreduce(&mut unfinished, ReduceOp::Sum).unwrap();
            if unfinished == [0] {
                break;
            }
            rounds += 1;
        }
        assert_eq!(huge.wait().unwrap(), [7]);
        agent.shutdown().unwrap();
        // A round has at most a link's credit before it, a few MiB. Behind the whole call, one round would finish.
        assert!(rounds >= 5, "only {rounds} rounds finished beside the call");
        String::new()
    });
    ranks.into_iter().for_each(|rank| _ = rank.unwrap());
}

#[test]
fn a_huge_call_holds_up_nothing_over_shared_memory() {
    a_huge_call_holds_up_nothing(Transport::Shm);
}

#[test]
fn a_huge_call_holds_up_nothing_over_tcp() {
    a_huge_call_holds_up_nothing(Transport::Tcp);
}
