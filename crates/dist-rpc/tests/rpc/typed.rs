//! Typed functions.

use dist_rpc::{Function, RpcBuffer, RpcError};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Layer {
    name: String,
    weights: RpcBuffer<f32>,
    mask: Option<RpcBuffer<u8>>,
}

const SCALE: Function<(Vec<Layer>, f32), Vec<Layer>> = Function::new("scale");
const ADD: Function<(u32, u32), u32> = Function::new("add");

#[test]
fn buffers_travel_inside_any_value() {
    let [caller, callee] = agents(options());
    for agent in [&caller, &callee] {
        agent.register_typed(SCALE, |(mut layers, factor)| {
            layers.iter_mut().flat_map(|layer| layer.weights.iter_mut()).for_each(|weight| *weight *= factor);
            Ok(layers)
        });
    }
    let layers = |factor| {
        let layer = |len: usize| Layer {
            name: len.to_string(),
            weights: (0..len).map(|index| index as f32 * factor).collect(),
            mask: Some(pattern(len + 1).into()),
        };
        Vec::from([0, 10, 5000, 1_000_003].map(layer))
    };
    let args = (layers(1.0), 2.0);
    assert!(caller.to_all(0..2).call(SCALE, &args).into_iter().all(|scaled| scaled.unwrap() == layers(2.0)));
    assert!(args.0 == layers(1.0), "a call to oneself shares the buffers, and must not change them");
}

#[test]
fn types_that_differ_are_an_error_and_the_handler_does_not_run() {
    let [caller, callee] = agents(options());
    callee.register_typed(ADD, |(a, b)| a.checked_add(b).ok_or_else(|| "overflow".to_owned()));
    let callee = caller.to(1);
    assert_eq!(callee.start(ADD, &(2, 3)).wait().unwrap(), 5);
    assert_fails!(callee.call(ADD, &(u32::MAX, 1)), RpcError::HandlerFailed { .. });

    let error =
        assert_fails!(callee.call(Function::<(i32, i32), u32>::new("add"), &(2, 3)), RpcError::TypeMismatch { .. });
    assert_eq!(error.to_string(), "the types of `add` differ on rank 1: it is Function<(u32, u32), u32>");
    assert_fails!(callee.call(Function::<(u32, u32), u64>::new("add"), &(u32::MAX, 1)), RpcError::TypeMismatch { .. });
    assert_fails!(callee.call("add", &[2, 3]), RpcError::TypeMismatch { .. });
    assert_fails!(callee.call(Function::<u8, u8>::new("echo"), &1), RpcError::TypeMismatch { .. });
}

#[test]
fn a_struct_of_the_same_name_with_other_fields_is_an_error() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Layer {
        title: String,
        weights: RpcBuffer<f32>,
        mask: Option<RpcBuffer<u8>>,
    }
    let [caller, callee] = agents(options());
    callee.register_typed(Function::new("take"), |_: Layer| Ok(()));
    callee.register_deferred(Function::new("give"), |(), responder| {
        responder.reply(Ok(Layer { title: String::new(), weights: RpcBuffer::default(), mask: None }));
    });
    let layer = self::Layer { name: String::new(), weights: RpcBuffer::default(), mask: None };
    assert_fails!(caller.to(1).call(Function::<_, ()>::new("take"), &layer), RpcError::TypeMismatch { rank: 1, .. });
    assert_fails!(
        caller.to(1).call(Function::<(), self::Layer>::new("give"), &()),
        RpcError::TypeMismatch { rank: 1, .. }
    );
    assert!(caller.to(1).call(Function::<(), Layer>::new("give"), &()).is_ok());
}

#[test]
fn typed_values_keep_to_the_size_limit() {
    const REPEAT: Function<RpcBuffer<u64>, Vec<RpcBuffer<u64>>> = Function::new("repeat");
    let [caller, callee] = agents(options().max_message_bytes(100_000));
    callee.register_typed(REPEAT, |numbers| Ok(vec![numbers; 2]));
    assert_fails!(caller.to(1).call(REPEAT, &vec![0; 13_000].into()), RpcError::MessageTooLarge { rank: 0, .. });
    assert_fails!(caller.to(1).call(REPEAT, &vec![0; 7000].into()), RpcError::MessageTooLarge { rank: 1, .. });
}
