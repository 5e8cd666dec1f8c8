//! `split`, meshes and the trait.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_collectives::{Algorithm, CollectiveError, Collectives, Communicator, ReduceOp};
use dist_transport::{SubBackend, Transport, TransportError};

use crate::{simulate, simulate_hosts, spawn};

/// Who the ranks of `part` are in `world`.
fn members(part: &Communicator, world: &Communicator) -> Vec<u32> {
    let mut members = vec![0; part.world_size()];
    part.all_gather(&[world.rank() as u32], &mut members).unwrap();
    members
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    simulate_hosts(&[0, 0, 0, 1, 1, 1, 1], |world| {
        let (colors, keys) = ([0, 1, 0, 1, 0, usize::MAX, 0], [9, 1, 4, 0, 4, 0, 0]);
        let part = world.split(colors[world.rank()], keys[world.rank()]).unwrap();
        let wanted =
            [&[6, 2, 4, 0][..], &[3, 1], &[5]].into_iter().find(|ranks| ranks.contains(&(world.rank() as u32)));
        assert_eq!(members(&part, &world), wanted.unwrap());
        let reversed = part.split(0, part.world_size() - part.rank()).unwrap();
        assert!(members(&reversed, &world).iter().eq(wanted.unwrap().iter().rev()));
        world.with_algorithm(Algorithm::Star).split(0, 0).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_mesh_has_a_communicator_for_each_axis() {
    simulate(12, |world| {
        let mesh = world.mesh(&[("data", 2), ("pipeline", 3), ("expert", 1), ("tensor", 2)]).unwrap();
        let coordinates: Vec<usize> = mesh.axes().map(|(_, axis)| axis.rank()).collect();
        assert_eq!(coordinates, [world.rank() / 6, world.rank() / 2 % 3, 0, world.rank() % 2]);
        let lines = ["data", "pipeline", "expert", "tensor"].map(|name| members(mesh.axis(name).unwrap(), &world));
        if world.rank() == 9 {
            assert_eq!(lines, [&[3, 9][..], &[7, 9, 11], &[9], &[8, 9]]);
        }
        assert!(mesh.axis("model").unwrap_err().to_string().contains("\"pipeline\""));
    });
}

#[test]
fn duplicates_run_side_by_side() {
    simulate(3, |world| {
        std::thread::scope(|scope| {
            for value in [1, 100] {
                let comm = world.duplicate();
                scope.spawn(move || {
                    let mut data = vec![value; 200_000];
                    (0..5).for_each(|_| comm.allreduce(&mut data, ReduceOp::Sum).unwrap());
                    assert_eq!(data, vec![value * 243; 200_000]);
                });
            }
        });
    });
}

#[test]
fn code_can_be_generic_over_the_memory() {
    fn average<C: Collectives>(comm: &C, data: C::BufferMut<'_, f32>) -> Result<usize, C::Error> {
        let pair = comm.duplicate()?.split(comm.host().rank() / 2, 0)?;
        pair.allreduce::<f32>(data, ReduceOp::Mean)?;
        Ok(pair.host().world_size())
    }
    simulate(4, |world| {
        let mut data = [world.rank() as f32];
        assert_eq!(average(&world, &mut data).unwrap(), 2);
        assert_eq!(data[0], [0.5, 2.5][world.rank() / 2]);
    });
}

#[test]
fn children_pair_by_their_parent_whatever_the_order() {
    simulate(2, |world| {
        let parents = [world.duplicate(), world.duplicate()];
        // As two threads might, the ranks get to the parents in opposite orders.
        let order = [world.rank(), 1 - world.rank()];
        let duplicates = order.map(|parent| parents[parent].duplicate());
        let splits = order.map(|parent| parents[parent].submit(|comm| comm.split(0, 0)));
        for children in [duplicates, splits.map(|split| split.wait().unwrap())] {
            let sums = [0, 1].map(|child| children[child].allreduce_async([10 + order[child] as u32], ReduceOp::Sum));
            assert_eq!(sums.map(|sum| sum.wait().unwrap()[0]), order.map(|parent| 20 + 2 * parent as u32));
        }
    });
}

/// Two threads each make a communicator, in opposite orders on the two ranks. Crosswise, their sums would be 11.
fn race(world: &Communicator, make: fn(&Communicator) -> Communicator) {
    thread::scope(|scope| {
        for (index, value) in [1, 10].into_iter().enumerate() {
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(if index == world.rank() { 0 } else { 20 }));
                let error = make(world).allreduce_scalar(value, ReduceOp::Sum).unwrap_err();
                assert!(matches!(error, CollectiveError::Transport(TransportError::ConcurrentUse { .. })), "{error}");
            });
        }
    });
}

#[test]
fn duplicates_that_two_threads_make_are_refused() {
    spawn(2, Transport::Auto, |world| race(&world, Communicator::duplicate));
}

#[test]
fn a_race_is_refused_also_after_a_thread_that_had_no_rival() {
    spawn(2, Transport::Auto, |world| {
        thread::scope(|scope| drop(scope.spawn(|| world.duplicate().barrier().unwrap())));
        race(&world, Communicator::duplicate);
    });
}

#[test]
fn communicators_and_sub_groups_that_two_threads_make_are_refused() {
    simulate(2, |world| race(&world, |world| Communicator::new(Arc::clone(world.backend()))));
    let sub_group = |world: &Communicator| SubBackend::new(Arc::clone(world.backend()), vec![0, 1]).unwrap();
    simulate(2, |world| {
        thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| sub_group(&world)))));
        assert!(world.barrier().unwrap_err().to_string().contains("make them on one thread"));
    });
}

#[test]
fn one_thread_after_another_may_make_duplicates() {
    simulate(2, |world| {
        let check = |world: &Communicator| assert_eq!(world.duplicate().allreduce_scalar(1, ReduceOp::Sum).unwrap(), 2);
        for _ in 0..2 {
            check(&world);
            (0..2).for_each(|_| thread::scope(|scope| drop(scope.spawn(|| check(&world)))));
        }
        // A thread that lives on hands over to one that makes a call, or that answers for the order itself.
        thread::scope(|scope| {
            scope.spawn(|| {
                check(&world);
                thread::scope(|scope| drop(scope.spawn(|| check(&world.with_any_thread(true)))));
                thread::scope(|scope| drop(scope.spawn(|| check(&world.split(0, 0).map(|_| world.clone()).unwrap()))));
            });
        });
    });
}
