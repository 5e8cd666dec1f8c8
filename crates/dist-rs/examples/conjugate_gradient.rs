//! Solves Poisson's equation on a square grid by conjugate gradients. Each rank holds a band of rows, and swaps its
//! edge rows with its neighbours before each product.
//!
//! `distrun -n 3 conjugate_gradient`

use dist::{Communicator, ReduceOp};

/// The grid has this many rows and columns, with zeros all around it.
const SIDE: usize = 25;
const TOLERANCE: f64 = 1e-12;

fn source(row: usize, column: usize) -> f64 {
    ((3 * row + 7 * column) % 11) as f64 - 4.0
}

/// The five-point Laplacian of this rank's rows.
fn laplacian(comm: &Communicator, band: &[f64]) -> dist::Result<Vec<f64>> {
    let (mut above, mut below) = ([0.0; SIDE], [0.0; SIDE]);
    let last_row = band.len() - SIDE;
    let (up, down) = (comm.rank().checked_sub(1), Some(comm.rank() + 1).filter(|&rank| rank < comm.world_size()));
    let edges = comm.batch().send(&band[..SIDE], up).send(&band[last_row..], down);
    edges.recv(&mut above, up).recv(&mut below, down).run()?;

    let point = |at: usize| {
        let column = at % SIDE;
        let up = if at < SIDE { above[column] } else { band[at - SIDE] };
        let down = if at >= last_row { below[column] } else { band[at + SIDE] };
        let left = if column == 0 { 0.0 } else { band[at - 1] };
        let right = if column == SIDE - 1 { 0.0 } else { band[at + 1] };
        4.0 * band[at] - up - down - left - right
    };
    Ok((0..band.len()).map(point).collect())
}

fn dot(comm: &Communicator, a: &[f64], b: &[f64]) -> dist::Result<f64> {
    Ok(comm.allreduce_scalar(a.iter().zip(b).map(|(a, b)| a * b).sum(), ReduceOp::Sum)?)
}

/// The whole solution, row by row, and the number of iterations.
fn solve(comm: &Communicator) -> dist::Result<(Vec<f64>, usize)> {
    assert!(comm.world_size() <= SIDE, "each rank needs a row");
    let rows = comm.share(SIDE);
    let mut residual: Vec<f64> = rows.flat_map(|row| (0..SIDE).map(move |column| source(row, column))).collect();
    let (mut band, mut direction) = (vec![0.0; residual.len()], residual.clone());
    let (mut error, mut iterations) = (dot(comm, &residual, &residual)?, 0);

    // All ranks get the same bits from a reduction, so all leave the loop together.
    while error.sqrt() > TOLERANCE {
        let product = laplacian(comm, &direction)?;
        let step = error / dot(comm, &direction, &product)?;
        band.iter_mut().zip(&direction).for_each(|(x, d)| *x += step * d);
        residual.iter_mut().zip(&product).for_each(|(r, p)| *r -= step * p);
        let before = std::mem::replace(&mut error, dot(comm, &residual, &residual)?);
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + error / before * *d);
        iterations += 1;
    }

    let mut solution = Vec::new();
    comm.all_gather_uneven(&band, &mut solution)?;
    Ok((solution, iterations))
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    let (solution, iterations) = solve(&comm)?;
    if comm.rank() == 0 {
        println!("{iterations} iterations; the centre is {:.6}", solution[solution.len() / 2]);
    }
    Ok(())
}

#[test]
fn three_processes_agree_with_gauss_seidel() {
    dist::testing::Processes::new(3).check(|backend| {
        let (solution, _) = solve(&Communicator::new(backend)).unwrap();

        let mut grid = [[0.0; SIDE + 2]; SIDE + 2];
        let points = || (1..=SIDE).flat_map(|row| (1..=SIDE).map(move |column| (row, column)));
        for (row, column) in (0..3000).flat_map(|_| points()) {
            let around = grid[row - 1][column] + grid[row + 1][column] + grid[row][column - 1] + grid[row][column + 1];
            grid[row][column] = (around + source(row - 1, column - 1)) / 4.0;
        }
        assert_eq!(solution.len(), SIDE * SIDE);
        for (found, (row, column)) in solution.iter().zip(points()) {
            assert!((found - grid[row][column]).abs() < 1e-9, "{found} at {row}, {column}");
        }
    });
}
