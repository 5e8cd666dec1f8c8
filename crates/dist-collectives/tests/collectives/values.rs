//! Collectives of serde values.

use std::collections::BTreeMap;

use dist_collectives::CollectiveError;
use dist_transport::TransportError;

use crate::simulate;

#[test]
fn values_of_any_shape_and_size_arrive() {
    let value = |rank: usize| BTreeMap::from([((rank, u128::MAX), ("é".repeat(rank * 200_000), Some(f64::INFINITY)))]);
    for ranks in [1, 3] {
        simulate(ranks, |comm| {
            let mut mine = value(comm.rank());
            assert!(comm.all_gather_values(&mine).unwrap() == (0..ranks).map(value).collect::<Vec<_>>());
            comm.broadcast_value(&mut mine, ranks - 1).unwrap();
            assert!(mine == value(ranks - 1));
        });
    }
}

/// Each of these values would decode as the other type.
#[test]
fn values_of_different_types_are_a_mismatch() {
    simulate(2, |comm| {
        let (gathering, mut bytes) = (comm.duplicate(), vec![0u8]);
        let results = match comm.rank() {
            0 => [comm.broadcast_value(&mut bytes, 1), gathering.all_gather_values(&0.1f32).map(drop)],
            _ => [
                comm.broadcast_value(&mut vec![7i64], 1).and_then(|()| comm.barrier()),
                gathering.all_gather_values(&0.1f64).map(drop),
            ],
        };
        for error in results.map(Result::unwrap_err) {
            assert!(matches!(error, CollectiveError::Transport(TransportError::CallMismatch { .. })), "{error}");
            assert!(error.to_string().contains("of a serde value (type #"), "{error}");
        }
        assert_eq!(bytes, [0]);
    });
}

#[test]
fn types_of_one_name_in_different_modules_must_still_decode() {
    mod number {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(super) struct Value(pub(super) u32);
    }
    mod text {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(super) struct Value(pub(super) String);
    }
    simulate(2, |comm| {
        if comm.rank() == 1 {
            comm.broadcast_value(&mut (0, text::Value("text".to_owned())), 1).unwrap();
        } else {
            let mut mine = (0, number::Value(7));
            let error = comm.broadcast_value(&mut mine, 1).unwrap_err();
            assert!(matches!(error, CollectiveError::InvalidValue { rank: 1, .. }) && mine.1.0 == 7, "{error}");
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_value_that_would_arrive_changed_is_refused() {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Wrapped(Option<u8>);
    crate::spawn(2, dist_transport::Transport::Auto, |comm| {
        for result in [
            comm.all_gather_values(&Some(None::<u8>)).map(drop),
            comm.all_gather_values(&BTreeMap::from([(1, vec![Ok::<_, ()>(Some(()))])])).map(drop),
            comm.all_gather_values(&Some(Wrapped(None))).map(drop),
        ] {
            assert!(matches!(result, Err(CollectiveError::InvalidValue { .. })), "{result:?}");
        }
        let plain = (None::<Option<u8>>, Some(Some(1)), Some(vec![None::<u8>]), Some(Wrapped(Some(0))), ());
        assert_eq!(comm.all_gather_values(&plain).unwrap()[1 - comm.rank()], plain);

        let mut value = Some(()).filter(|()| comm.rank() == 0);
        assert!(comm.broadcast_value(&mut value, 0).and_then(|()| comm.barrier()).is_err());
    });
}
