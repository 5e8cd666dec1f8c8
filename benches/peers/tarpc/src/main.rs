//! Times tarpc's echo between two processes over loopback TCP: `tarpc-bench OP[,OP] BYTES...`.
//!
//! It gets every advantage that its users could give it: bincode with plain bytes, `TCP_NODELAY`, no task a request,
//! and the faster of tokio's two schedulers.

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use futures::future::try_join_all;
use serde_bytes::ByteBuf;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::{Framed, LengthDelimitedCodec};
use tarpc::{client, context, serde_transport};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.03;

#[tarpc::service]
trait Echo {
    async fn echo(payload: ByteBuf) -> ByteBuf;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn echo(self, _: context::Context, payload: ByteBuf) -> ByteBuf {
        payload
    }
}

fn main() -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (ops, sizes) = args.split_first().ok_or("usage: tarpc-bench OP[,OP] BYTES...")?;
    if let ("--serve", [scheduler, address]) = (ops.as_str(), sizes) {
        return run(scheduler, serve(address.clone()));
    }
    for op in ops.split(',') {
        let in_flight = match op {
            "rpc_sync" => 1,
            "rpc_async" => 64,
            _ => return Err(format!("unknown operation {op}").into()),
        };
        for size in sizes {
            let bytes = size.parse()?;
            let [one, many] = ["one-thread", "many-threads"].map(|name| run(name, measure(name, in_flight, bytes)));
            let us = one?.min(many?) * 1e6;
            println!(r#"{{"impl":"tarpc-tcp","op":"{op}","ranks":2,"bytes":{bytes},"us":{us:.3}}}"#);
        }
    }
    Ok(())
}

/// Runs the work as a task, which spares the threaded scheduler a hand-off to the main thread.
fn run<T: Send + 'static>(scheduler: &str, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let mut builder =
        if scheduler == "one-thread" { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime: Runtime = builder.enable_all().build()?;
    runtime.block_on(runtime.spawn(work))?
}

fn framed(stream: TcpStream) -> Result<Framed<TcpStream, LengthDelimitedCodec>> {
    stream.set_nodelay(true)?;
    Ok(LengthDelimitedCodec::builder().max_frame_length(u32::MAX as usize).new_framed(stream))
}

async fn serve(address: String) -> Result {
    let transport = serde_transport::new(framed(TcpStream::connect(address).await?)?, Bincode::default());
    BaseChannel::with_defaults(transport).execute(Server.serve()).for_each_concurrent(None, |reply| reply).await;
    Ok(())
}

/// Seconds a call: after a warm-up, the median of the rounds.
async fn measure(scheduler: &'static str, in_flight: usize, bytes: usize) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    let mut server = Command::new(std::env::current_exe()?).args(["--serve", scheduler, &address]).spawn()?;
    let transport = serde_transport::new(framed(listener.accept().await?.0)?, Bincode::default());
    let client = EchoClient::new(client::Config::default(), transport).spawn();

    let payload = ByteBuf::from((0..bytes).map(|index| (index % 251) as u8).collect::<Vec<_>>());
    if client.echo(context::current(), payload.clone()).await? != payload {
        return Err("the echo is wrong".into());
    }
    let mut rounds = Vec::new();
    let mut batches = 3;
    for round in 0..2 + ROUNDS {
        let mut seconds = 0.0;
        for _ in 0..batches {
            // tarpc takes its arguments by value. Making them is not counted.
            let payloads = vec![payload.clone(); in_flight];
            let start = Instant::now();
            try_join_all(payloads.into_iter().map(|payload| client.echo(context::current(), payload))).await?;
            seconds += start.elapsed().as_secs_f64() / batches as f64;
        }
        match round {
            0 => {}
            1 => batches = ((ROUND_SECONDS / seconds) as usize).max(2),
            _ => rounds.push(seconds / in_flight as f64),
        }
    }
    server.kill()?;
    server.wait()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}
