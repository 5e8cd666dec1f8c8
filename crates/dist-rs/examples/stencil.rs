//! Heat on a ring of plates, one for each rank. The edges travel while the inside is computed.
//!
//! `distrun -n 4 stencil`

use dist::Communicator;

const CELLS: usize = 64;
const STEPS: usize = 50;

fn first_heat(cell: usize) -> f64 {
    (cell * cell % 17) as f64
}

/// This rank's cells after all steps. On one or two ranks, a rank's neighbours are itself, or one and the same.
fn simulate(comm: &Communicator) -> dist::Result<Vec<f64>> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (left, right) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
    let mut heat: Vec<f64> = comm.share(CELLS).map(first_heat).collect();
    let last = heat.len() - 1;
    for _ in 0..STEPS {
        let (mut before, mut after) = ([0.0], [0.0]);
        let leftwards = comm.batch().tag(1).send(&heat[..1], left).recv(&mut after, right);
        let edges = leftwards.tag(2).send(&heat[last..], right).recv(&mut before, left);
        let inside: Vec<f64> =
            edges.run_during(|| heat.windows(3).map(|cells| cells.iter().sum::<f64>() / 3.0).collect())?;
        let ends = [before[0] + heat[0] + heat[1], heat[last - 1] + heat[last] + after[0]].map(|sum| sum / 3.0);
        heat = [&ends[..1], &inside, &ends[1..]].concat();
    }
    Ok(heat)
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    println!("this rank's first cell has {:.3}", simulate(&comm)?[0]);
    Ok(())
}

#[test]
fn any_number_of_ranks_agrees_with_a_plain_loop() {
    let step = |heat: Vec<f64>, _| {
        (0..CELLS).map(|at| [CELLS - 1, 0, 1].iter().map(|to| heat[(at + to) % CELLS]).sum::<f64>() / 3.0).collect()
    };
    let expected = (0..STEPS).fold((0..CELLS).map(first_heat).collect(), step);
    for ranks in 1..=3 {
        let parts = dist::testing::Simulation::new(ranks).run(|backend| simulate(&Communicator::new(backend)).unwrap());
        assert_eq!(parts.concat(), expected);
    }
}
