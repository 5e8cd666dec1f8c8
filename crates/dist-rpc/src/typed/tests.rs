use std::collections::HashMap;
use std::net::IpAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec::{Unsendable, decode, encode};
use super::shape::shorten;
use super::{Function, RpcBuffer};
use crate::link::Payload;

fn payload(value: &impl Serialize) -> Payload {
    encode(value, 1 << 30).unwrap().into_payload()
}

fn cross<T: Serialize + DeserializeOwned>(value: &impl Serialize) -> Result<T, String> {
    decode(payload(value))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Tagged(Option<Option<()>>, IpAddr),
    Node { children: HashMap<String, Tree>, weights: RpcBuffer<f32>, steps: RpcBuffer<u16> },
}

fn tree() -> Tree {
    let tagged = Tree::Tagged(Some(None), IpAddr::from([127, 0, 0, 1]));
    let children = (0..20).map(|index| (index.to_string(), if index % 3 == 0 { Tree::Leaf } else { tagged.clone() }));
    Tree::Node { children: children.collect(), weights: vec![0.5; 2000].into(), steps: vec![1, 2, 3].into() }
}

#[test]
fn values_come_back_equal() {
    assert_eq!(cross(&vec![tree(), tree()]), Ok(vec![tree(), tree()]));
    let many: Vec<RpcBuffer<u64>> = (0..600).map(|index| vec![index; 512].into()).collect();
    assert_eq!(payload(&many).buffers.len(), 512);
    assert!(cross(&many) == Ok(many));
}

#[test]
fn a_value_with_a_field_left_out_is_refused_by_its_sender() {
    #[derive(Serialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        hint: Option<u32>,
        count: u32,
    }
    assert!(encode(&Sparse { hint: Some(1), count: 0 }, 100).is_ok());
    let refusal = encode(&Sparse { hint: None, count: 0 }, 100).err();
    assert!(matches!(refusal, Some(Unsendable::Unserializable(reason)) if reason.contains("skip_serializing_if")));
}

#[test]
fn a_large_buffer_is_never_copied() {
    let numbers = vec![1.5_f64; 1000];
    let address = numbers.as_ptr();
    let sent = payload(&("name", RpcBuffer::from(numbers)));
    assert!(sent.body.len() < 20);
    let (_, back): (String, RpcBuffer<f64>) = decode(sent).unwrap();
    let back = back.into_vec();
    assert_eq!(back.as_ptr(), address);
}

#[test]
fn types_that_would_decode_as_each_other_are_told_apart() {
    macro_rules! point {
        ($module:ident { $($field:ident: $type:ty),* }) => {
            mod $module {
                #[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
                pub(super) struct Point { $($field: $type),* }
            }
        };
    }
    point!(original { x: u32, y: u32 });
    point!(twin { x: u32, y: u32 });
    point!(swapped { y: u32, x: u32 });
    point!(signed { x: u32, y: i32 });
    point!(shorter { x: u32 });
    let point = original::Point::default();
    assert!(cross::<twin::Point>(&point).is_ok());
    assert!(cross::<swapped::Point>(&point).is_err());
    assert!(cross::<signed::Point>(&point).is_err());
    assert!(cross::<shorter::Point>(&point).is_err());
    assert!(cross::<RpcBuffer<u32>>(&RpcBuffer::from(vec![1.0_f32; 5000])).is_err());
    assert!(cross::<Vec<u8>>(&"text").is_err());
}

#[test]
fn names_are_compared_without_their_paths() {
    assert_eq!(shorten(std::any::type_name::<(Vec<String>, [Tree; 2])>()), "(Vec<String>, [Tree; 2])");
    assert_ne!(Function::<Vec<u32>, ()>::digest(), Function::<Vec<i32>, ()>::digest());
    assert_ne!(Function::<u8, ()>::digest(), Function::<(), u8>::digest());
}

#[test]
fn the_limit_counts_the_body_and_the_buffers() {
    let value = (vec![0_u8; 100], RpcBuffer::from(vec![0_u8; 5000]));
    assert_eq!(encode(&value, 5110).err(), Some(Unsendable::TooLarge { size: 5111 }));
    assert_eq!(encode(&value, 5111).unwrap().len(), 5111);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn cut_bytes_are_refused_and_garbled_ones_do_not_panic(at in any::<usize>(), byte in any::<u8>()) {
        let mut damaged = payload(&tree());
        let at = at % damaged.body.len();
        damaged.body[at] = byte;
        let _ = decode::<Tree>(damaged.clone());
        damaged.body.truncate(at);
        prop_assert!(decode::<Tree>(damaged).is_err());
    }
}
