//! Timing the collectives, and checking what they return.

use std::hint::black_box;
use std::ops::DerefMut;

use dist_collectives::{Communicator, Operation, ReduceOp};

use crate::Result;
use crate::options::{Buffers, Op, Options};
use crate::report::Measurement;
use crate::timing::seconds_a_call;

/// Inputs repeat after this many values: a prime, so that a misplaced piece shows, and small, so that sums are exact.
const PERIOD: usize = 1021;

pub(crate) fn measure(comm: &Communicator, op: Op, bytes: usize, options: &Options) -> Result<Measurement> {
    if !bytes.is_multiple_of(size_of::<f32>()) {
        return Err(format!("--bytes: {op} works on f32 values, and {bytes} is not a multiple of 4").into());
    }
    let (me, ranks) = (comm.rank(), comm.world_size());
    let others = (ranks - 1) as f64 / ranks as f64;
    let (count, part) = (bytes / 4, bytes / 4 / ranks);
    let forced = &options.algorithm.map_or_else(|| comm.clone(), |algorithm| comm.with_algorithm(algorithm));
    let sums = Vec::from_iter((0..PERIOD).map(|at| (0..ranks).map(|rank| value(rank, at)).sum::<f32>()));

    let time = |lengths, call: Collective<'_>, expected: &dyn Fn(usize) -> f32| {
        let writes_input = op != Op::Broadcast || me == 0;
        time(comm, options, writes_input, lengths, call, expected)
    };

    let (operation, bus_factor, seconds) = match op {
        Op::Allreduce => {
            let call = |_: &[f32], data: &mut [f32]| forced.allreduce(data, ReduceOp::Sum);
            (Operation::Allreduce, 2.0 * others, time([0, count], &call, &|at| sums[at % PERIOD]))
        }
        Op::Broadcast => {
            let call = |_: &[f32], data: &mut [f32]| forced.broadcast(data, 0);
            (Operation::Broadcast, 1.0, time([0, count], &call, &|at| value(0, at)))
        }
        Op::AllGather => {
            let call = |part: &[f32], whole: &mut [f32]| forced.all_gather(part, whole);
            (Operation::AllGather, others, time([part, part * ranks], &call, &|at| value(at / part, at % part)))
        }
        Op::ReduceScatter => {
            let call = |whole: &[f32], part: &mut [f32]| forced.reduce_scatter(whole, part, ReduceOp::Sum);
            let expected = |at| sums[(me * part + at) % PERIOD];
            (Operation::ReduceScatter, others, time([part * ranks, part], &call, &expected))
        }
        Op::AllToAll => {
            let call = |send: &[f32], recv: &mut [f32]| forced.all_to_all(send, recv);
            let expected = |at| value(at / part, me * part + at % part);
            (Operation::AllToAll, others, time([part * ranks; 2], &call, &expected))
        }
        _ => (Operation::Barrier, 0.0, seconds_a_call(comm, || comm.barrier())),
    };
    let seconds = seconds.map_err(|error| format!("{op} of {bytes} bytes: {error}"))?;
    let len = if matches!(op, Op::Allreduce | Op::Broadcast) { count } else { part * ranks };
    let chooser = if op == Op::Barrier { comm } else { forced };
    let algorithm = chooser.algorithm_for::<f32>(operation, len)?.to_string();
    Ok(Measurement { bytes, seconds, algorithm, bus_factor })
}

type Collective<'a> = &'a dyn Fn(&[f32], &mut [f32]) -> dist_collectives::Result<()>;

/// Times `call` on an input and an output of the given lengths. Then makes it once more, and checks the output.
fn time(
    comm: &Communicator,
    options: &Options,
    writes_input: bool,
    lengths: [usize; 2],
    call: Collective<'_>,
    expected: &dyn Fn(usize) -> f32,
) -> Result<f64> {
    let (mut input, mut output) = (buffer(comm, options, lengths[0])?, buffer(comm, options, lengths[1])?);
    let (input, output) = (&mut **input, &mut **output);
    fill(input, comm.rank());
    fill(output, comm.rank());
    let seconds = seconds_a_call(comm, || -> dist_collectives::Result<()> {
        if options.touch && writes_input {
            let input = if input.is_empty() { &mut *output } else { &mut *input };
            bytemuck::cast_slice_mut::<_, u8>(input).fill(0x3c);
        }
        call(input, output)?;
        if options.touch {
            black_box(output.iter().step_by(16).fold(0, |bits, value| bits ^ value.to_bits()));
        }
        Ok(())
    })?;

    fill(input, comm.rank());
    // A call with an input must not profit from what earlier calls left in the output.
    let start = |at| if input.is_empty() { value(comm.rank(), at) } else { f32::NAN };
    output.iter_mut().enumerate().for_each(|(at, slot)| *slot = start(at));
    call(input, output)?;
    if let Some(at) = (0..output.len()).find(|&at| output[at] != expected(at)) {
        let (rank, actual, expected) = (comm.rank(), output[at], expected(at));
        return Err(format!("wrong result on rank {rank}: element {at} is {actual}, not {expected}").into());
    }
    // No figure is printed unless every rank's result was right.
    comm.barrier()?;
    Ok(seconds)
}

fn value(rank: usize, at: usize) -> f32 {
    ((at + 31 * rank) % PERIOD + 1) as f32
}

fn fill(buffer: &mut [f32], rank: usize) {
    buffer.iter_mut().enumerate().for_each(|(at, slot)| *slot = value(rank, at));
}

fn buffer(comm: &Communicator, options: &Options, len: usize) -> Result<Box<dyn DerefMut<Target = [f32]>>> {
    Ok(match options.buffers {
        Buffers::Shared => Box::new(comm.alloc(len)?),
        Buffers::Plain => {
            let mut values = Vec::new();
            values.try_reserve_exact(len)?;
            values.resize(len, 0.0);
            Box::new(values)
        }
    })
}
