//! Collectives of serde values.

use std::collections::BTreeMap;

use dist_collectives::CollectiveError;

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

#[test]
fn a_value_of_another_type_names_its_sender() {
    simulate(2, |comm| {
        if comm.rank() == 1 {
            comm.broadcast_value(&mut "text".to_owned(), 1).unwrap();
        } else {
            let mut number = 7u32;
            let error = comm.broadcast_value(&mut number, 1).unwrap_err();
            assert!(matches!(error, CollectiveError::InvalidValue { rank: 1, .. }) && number == 7, "{error}");
        }
        comm.barrier().unwrap();
    });
}
