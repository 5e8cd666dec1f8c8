//! Start-up through a stand-in for torchrun's store. The tests of launchers use the real one.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

type Keys = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

/// Serves one client as the stricter of PyTorch's two servers does: it hangs up on anything amiss. Like that of
/// PyTorch 2.4, it knows no PING.
fn serve(mut client: TcpStream, keys: &Keys) -> io::Result<()> {
    fn bytes<const N: usize>(client: &mut TcpStream) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        client.read_exact(&mut bytes).map(|()| bytes)
    }
    fn string(client: &mut TcpStream) -> io::Result<Vec<u8>> {
        let mut string = vec![0; usize::from_ne_bytes(bytes(client)?)];
        client.read_exact(&mut string).map(|()| string)
    }
    let client = &mut client;
    assert_eq!(bytes(client)?, [0x00, 0xCE, 0xF7, 0x85, 0x3C]);
    loop {
        let reply = match bytes(client)? {
            [1] => {
                let (key, value) = (string(client)?, string(client)?);
                keys.lock().insert(key, value);
                Vec::new()
            }
            [3] => {
                let key = string(client)?;
                let value = keys.lock()[&key].clone();
                [&value.len().to_ne_bytes(), &value[..]].concat()
            }
            [4] => {
                let (key, delta) = (string(client)?, i64::from_ne_bytes(bytes(client)?));
                let mut keys = keys.lock();
                let value = keys.entry(key).or_insert(b"0".to_vec());
                let total = str::from_utf8(value).unwrap().parse::<i64>().unwrap() + delta;
                *value = total.to_string().into_bytes();
                total.to_ne_bytes().to_vec()
            }
            [5] => {
                assert_eq!(u64::from_ne_bytes(bytes(client)?), 1);
                let key = string(client)?;
                vec![u8::from(!keys.lock().contains_key(&key))]
            }
            other => panic!("request {other:?}"),
        };
        client.write_all(&reply)?;
    }
}

#[test]
fn ranks_that_restart_do_not_follow_what_the_store_kept() {
    let port = Port::new();
    let server = TcpListener::bind(port.address()).unwrap();
    let keys = Arc::<Keys>::default();
    thread::spawn(move || {
        for client in server.incoming() {
            let keys = keys.clone();
            thread::spawn(move || serve(client?, &keys));
        }
    });
    let config = |rank| Config { torchrun_store: true, single_host: true, ..port.config(rank, 3) };
    // The first master stays, so a rank that went to its port would be turned away as a duplicate.
    let _first = started_job(&[config(0), config(1), config(2)]);
    let members = [start(config(1)), start(config(2))];
    thread::sleep(Duration::from_millis(100));
    let _second = rendezvous(&config(0)).unwrap();
    assert!(members.into_iter().all(|member| member.join().unwrap().is_ok()));
}
