//! Checkpoints on a real S3 server, SeaweedFS, which `cargo xtask integration --s3` installs and names in `WEED`.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use candle_core::DType;
use candle_nn::Optimizer;
use dist_ddp::candle::{AdamW, Ddp, seeded};
use dist_ddp::{Checkpoints, DdpError, Options, Strategy, export_weights};

use crate::common::*;

/// How many more bytes the store takes before it refuses all requests.
static BUDGET: AtomicI64 = AtomicI64::new(i64::MAX);

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn request(port: u16, line: &str) -> String {
    let mut answer = String::new();
    let _ = TcpStream::connect(("127.0.0.1", port)).and_then(|mut server| {
        let head = format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        server.set_read_timeout(Some(Duration::from_secs(3)))?;
        server.write_all(head.as_bytes())?;
        server.read_to_string(&mut answer)
    });
    answer
}

fn start(folder: &Path) -> (Server, u16) {
    let names = ["s3", "master", "volume", "filer"].map(|it| [format!("-{it}.port"), format!("-{it}.port.grpc")]);
    let ports = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|it| it.local_addr().unwrap().port());
    let users = r#"{"identities": [{"name": "anonymous", "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "job", "credentials": [{"accessKey": "job", "secretKey": "secret"}], "actions": ["Admin"]}]}"#;
    std::fs::write(folder.join("s3.json"), users).unwrap();
    let mut weed = Command::new(std::env::var_os("WEED").expect("cargo xtask integration --s3 sets WEED"));
    weed.args("server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0".split(' '));
    weed.args(["-dir=.", "-s3.config=s3.json", "-volume.max=100", "-master.volumeSizeLimitMB=200"])
        .current_dir(folder)
        .env_clear();
    weed.args(names.as_flattened().iter().zip(ports).map(|(name, port)| format!("{name}={port}")));
    let server = Server(weed.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let is_up =
        |_| (std::thread::sleep(Duration::from_millis(200)), request(ports[0], "PUT /runs")).1.contains("200 OK");
    assert!((0..200).any(is_up), "the server has not started");
    (server, ports[0])
}

/// Gives the port of a relay to the server, which keeps to the budget.
fn relay(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    let pass = move |client: TcpStream| {
        let (server, mut bytes) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), vec![0; 1 << 16]);
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &server, &mut &client));
            while let Ok(len @ 1..) = (&client).read(&mut bytes) {
                if BUDGET.fetch_sub(len as i64, Relaxed) < 0 {
                    let _ = (&client)
                        .write_all(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
                    break;
                }
                let _ = (&server).write_all(&bytes[..len]);
            }
            let _ = server.shutdown(Shutdown::Both);
        });
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(std::thread::spawn(move || pass(client))))
    });
    own
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_bucket_keeps_the_promises_of_a_folder() -> Result {
    let folder = tempfile::tempdir()?;
    let (_server, port) = start(folder.path());
    let endpoint = format!("http://127.0.0.1:{}", relay(port));
    let credentials = [("AWS_ACCESS_KEY_ID", "job"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    for (name, value) in [("AWS_ENDPOINT", &*endpoint), ("AWS_ALLOW_HTTP", "true")].into_iter().chain(credentials) {
        // SAFETY: this test runs alone, and its relay reads no variable.
        unsafe { std::env::set_var(name, value) };
    }

    // A save that fails after any number of bytes leaves the one before, or is whole itself.
    let (place, mut newest, mut failures) = (Path::new("s3://runs/one run/"), 0, 0);
    for (step, budget) in (1..).zip([i64::MAX, 0, 1000, 2000, 3000, 4000, 6000, 9000, 13_000, i64::MAX]) {
        let outcomes = on_ranks(2 + step as usize % 2, |comm| {
            let mut run = Run::new(comm, under(Strategy::FullShard))?;
            run.load(place)?;
            let loaded = run.ddp.steps();
            run.train_to(step)?;
            let mut checkpoints = Checkpoints::new(comm, place).keep_last(2);
            comm.barrier()?;
            BUDGET.store(budget, Relaxed);
            comm.barrier()?;
            let is_saved = run.save(&mut checkpoints).is_ok();
            comm.barrier()?;
            BUDGET.store(i64::MAX, Relaxed);
            Ok((loaded, is_saved, run.ddp.weights()?))
        });
        let (loaded, is_saved, weights) = &outcomes[0];
        assert!((newest..step).contains(loaded) && outcomes.iter().all(|it| it.1 == *is_saved));
        assert!(*is_saved || budget < i64::MAX);
        (newest, failures) = (if *is_saved { step } else { *loaded }, failures + usize::from(!is_saved));
        assert_close(weights, &Alone::after(step)?, 1e-4, step);
    }
    let listing = request(port, "GET /runs?list-type=2");
    assert!(
        failures >= 5 && listing.matches("manifest.json").count() == 2 && !listing.contains(".dist-lock"),
        "{listing}"
    );

    // One job at a time.
    on_ranks(1, |comm| {
        let mut checkpoints = Checkpoints::new(comm, place);
        Run::new(comm, Options::default())?.save(&mut checkpoints)?;
        on_ranks(1, |comm| {
            let second = Run::new(comm, Options::default())?.save(&mut Checkpoints::new(comm, place));
            assert!(matches!(second, Err(DdpError::FolderInUse { .. })), "{second:?}");
            assert!(Run::new(comm, Options::default())?.load(Path::new("s3://no-such-bucket/run")).is_err());
            Ok(())
        });
        Ok(())
    });

    // A file of several parts.
    let weight = on_ranks(1, |comm| {
        let (mut ddp, model) = Ddp::build(comm, seeded(0, DType::F32), Options::default(), |vb, _| {
            candle_nn::linear_no_bias(3000, 3001, vb)
        })?;
        let optimizer = AdamW::new(ddp.parameters(), Default::default())?;
        ddp.save(&mut Checkpoints::new(comm, "s3://runs/large"), &optimizer, &())?;
        Ok(model.weight().to_vec2::<f32>()?)
    });
    export_weights("s3://runs/large", folder.path().join("model.safetensors"))?;
    let exported = candle_core::safetensors::load(folder.path().join("model.safetensors"), &candle_core::Device::Cpu)?;
    assert!(exported["weight"].to_vec2::<f32>()? == weight[0]);
    Ok(())
}
