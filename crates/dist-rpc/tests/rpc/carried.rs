//! Requests that the program carries by itself.

use dist_engine::Transfer;
use dist_rpc::{RpcError, TcpRpcBackend};
use dist_transport::TransportError;

use crate::support::*;

#[test]
fn a_carried_request_is_answered_to_its_caller() {
    let backends = backends::<2>();
    let [caller, callee] = backends.clone().map(|backend| echoing(backend, options().registration_grace(SHORT)));
    let [near, far] = backends.map(TcpRpcBackend::new);
    let carry = |name| {
        let (request, reply) = caller.encode_request(1, name, &pattern(20_000)).unwrap();
        near.send(&request, 1).unwrap();
        callee.handle_request(0, &far.recv(0).unwrap()).unwrap();
        reply.wait()
    };
    assert!(carry("echo").unwrap() == pattern(20_000));
    assert_fails!(carry("ecko"), RpcError::FunctionNotFound { .. });
    assert_eq!((far.rank(), far.world_size()), (1, 2));
}

#[test]
fn other_bytes_are_invalid() {
    let [caller, callee, other] = agents(options());
    let (request, reply) = caller.encode_request(1, "echo", b"x").unwrap();
    for len in 0..request.len() {
        assert_fails!(callee.handle_request(0, &request[..len]), RpcError::InvalidMessage { rank: 0, .. });
    }
    assert_fails!(callee.handle_request(0, &[0xFF; 100]), RpcError::InvalidMessage { .. });
    assert_fails!(callee.handle_request(2, &request), RpcError::InvalidMessage { rank: 2, .. });
    assert_fails!(other.handle_request(0, &request), RpcError::InvalidMessage { .. });
    assert_fails!(callee.handle_request(3, &request), RpcError::Transport(TransportError::InvalidRank { .. }));
    callee.handle_request(0, &request).unwrap();
    assert_eq!(reply.wait().unwrap(), b"x");
}

#[test]
fn a_message_over_the_limit_is_neither_sent_nor_lost() {
    let [near, far] = backends().map(TcpRpcBackend::new);
    let far = far.with_max_message_bytes(3);
    assert_fails!(far.send(b"four", 0), RpcError::MessageTooLarge { rank: 1, size: 4, limit: 3 });
    assert_fails!(far.recv(2), RpcError::Transport(TransportError::InvalidRank { .. }));
    [&b"four"[..], b""].into_iter().for_each(|message| near.send(message, 1).unwrap());
    assert_fails!(far.recv(0), RpcError::MessageTooLarge { size: 4, .. });
    let far = far.with_max_message_bytes(4);
    assert_eq!([far.recv(0).unwrap(), far.recv(0).unwrap()], [&b"four"[..], b""]);
}

#[test]
fn ranks_that_make_none_stay_paired_on_other_channels() {
    let [first, second] = backends();
    let _only_here = TcpRpcBackend::new(std::sync::Arc::clone(&first));
    let ([near, far], mut got) = ([first, second].map(|backend| backend.group().messages()), [0]);
    near.exchange(&mut [Transfer::send(1, &[7])], Some(LONG)).unwrap();
    far.exchange(&mut [Transfer::recv(0, &mut got)], Some(LONG)).unwrap();
    assert_eq!(got, [7]);
}
