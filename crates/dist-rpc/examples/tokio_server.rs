//! A key-value server under tokio, on rank 0. A `get` waits until its key is there, or until its caller gives up.
//!
//! `distrun -n 4 tokio_server`

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_rpc::{Function, Result, RpcAgent, RpcError};
use dist_transport::{Backend, Config};

const PUT: Function<(usize, Vec<f32>), ()> = Function::new("put");
const GET: Function<usize, Vec<f32>> = Function::new("get");

async fn serve(agent: RpcAgent) -> Result<()> {
    let (table, runtime) = (Arc::new(Mutex::new(HashMap::new())), tokio::runtime::Handle::current());
    let written = Arc::clone(&table);
    agent.register_typed(PUT, move |(key, row)| {
        written.lock().unwrap().insert(key, row);
        Ok(())
    });
    let get = move |key| {
        let table = Arc::clone(&table);
        async move {
            loop {
                if let Some(row) = table.lock().unwrap().get(&key) {
                    return Ok(row.clone());
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    };
    agent.register_async(GET, move |task| drop(runtime.spawn(task)), get);
    // It serves until the last client has left.
    agent.shutdown_async(Duration::MAX).await
}

/// Gives the sum of the next client's row.
async fn be_client(agent: RpcAgent) -> Result<f32> {
    let (server, rank) = (agent.to(0), agent.rank());
    // The timeout reaches the server, which drops the handler.
    let missing = server.clone().with_timeout(Duration::from_millis(20)).call_async(GET, &0).await;
    assert!(matches!(missing, Err(RpcError::Timeout { .. } | RpcError::FunctionNotFound { .. })));
    server.call_async(PUT, &(rank, vec![rank as f32; 10_000])).await?;
    let row = server.call_async(GET, &(rank % (agent.world_size() - 1) + 1)).await?;
    agent.drain_async(Duration::from_secs(60)).await?;
    Ok(row.iter().sum())
}

fn run(backend: Arc<dyn Backend>) -> Result<f32> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime starts");
    match RpcAgent::new(backend) {
        agent if agent.rank() == 0 => runtime.block_on(serve(agent)).map(|()| 0.0),
        agent => runtime.block_on(be_client(agent)),
    }
}

fn main() -> Result<()> {
    println!("the row adds up to {}", run(dist_transport::connect(Config::from_env()?)?)?);
    Ok(())
}

#[test]
fn three_clients_come_and_go() {
    let sums = dist_transport::testing::Processes::new(4).run(|backend| run(backend).unwrap().to_string());
    assert_eq!(sums, ["0", "20000", "30000", "10000"].map(|sum| Ok(sum.to_owned())));
}
