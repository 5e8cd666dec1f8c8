//! Echo calls from rank 0 to rank 1.

use std::sync::Arc;
use std::time::Duration;

use dist_collectives::Communicator;
use dist_rpc::{Function, RpcAgent, RpcBuffer};
use dist_transport::SubBackend;

use crate::Result;
use crate::options::Op;
use crate::report::Measurement;
use crate::timing::seconds_a_call;

const IN_FLIGHT: usize = 64;
const VEC: Function<Vec<u8>, Vec<u8>> = Function::new("vec");
const BUFFER: Function<RpcBuffer<u8>, RpcBuffer<u8>> = Function::new("buffer");

pub(crate) fn measure(comm: &Communicator, op: Op, bytes: usize) -> Result<Measurement> {
    let agent = RpcAgent::new(Arc::clone(comm.backend()));
    agent.register("echo", |args| Ok(args.to_vec()));
    agent.register_typed(VEC, Ok);
    agent.register_typed(BUFFER, Ok);
    comm.barrier()?;
    let seconds = if agent.rank() == 0 { call(&agent, comm, op, bytes)? } else { 0.0 };
    // The other ranks serve in here.
    agent.shutdown_timeout(Duration::MAX)?;
    let algorithm = if op != Op::RpcAsync { "one at a time".to_owned() } else { format!("{IN_FLIGHT} in flight") };
    Ok(Measurement { bytes, seconds, algorithm, bus_factor: 1.0 })
}

fn call(agent: &RpcAgent, comm: &Communicator, op: Op, bytes: usize) -> Result<f64> {
    let alone = Communicator::new(Arc::new(SubBackend::new(Arc::clone(comm.backend()), vec![0])?));
    let callee = 1 % agent.world_size();
    let args: Vec<u8> = (0..bytes).map(|index| (index % 251) as u8).collect();
    if agent.rpc_sync(callee, "echo", &args)? != args || agent.rpc_async(callee, "echo", &args).wait()? != args {
        return Err(format!("{op} gave a wrong echo of {bytes} bytes").into());
    }
    if op == Op::RpcSync {
        return seconds_a_call(&alone, || agent.rpc_sync(callee, "echo", &args).map(drop));
    }
    if op == Op::RpcVec {
        return seconds_a_call(&alone, || agent.to(callee).call(VEC, &args).map(drop));
    } else if op == Op::RpcBuffer {
        let args = args.into();
        return seconds_a_call(&alone, || agent.to(callee).call(BUFFER, &args).map(drop));
    }
    let batch = || {
        let calls: Vec<_> = (0..IN_FLIGHT).map(|_| agent.rpc_async(callee, "echo", &args)).collect();
        calls.into_iter().try_for_each(|call| call.wait().map(drop))
    };
    Ok(seconds_a_call(&alone, batch)? / IN_FLIGHT as f64)
}
