//! `split`, meshes and the trait.

use dist_collectives::{Algorithm, Collectives, Communicator, ReduceOp};

use crate::{simulate, simulate_hosts};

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
