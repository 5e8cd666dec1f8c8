//! `grad_sync`: what `dist-ddp` adds to a step of DistilGPT-2, whose gradients each lie in a buffer of their own.

use dist_collectives::Communicator;
use dist_ddp::{Buffer, HostBuffer, Options, Parameter, Replica};

use crate::Result;
use crate::options::Buffers;
use crate::report::Measurement;
use crate::timing::seconds_a_call;

const W: usize = 768;
const BLOCK: [&[usize]; 12] =
    [&[W], &[W], &[W, 3 * W], &[3 * W], &[W, W], &[W], &[W], &[W], &[W, 4 * W], &[4 * W], &[4 * W, W], &[W]];

pub(crate) fn measure(comm: &Communicator, buffers: Buffers) -> Result<Measurement> {
    let shapes = [&[&[50257, W][..], &[1024, W]][..], &BLOCK.repeat(6), &[&[W], &[W]]].concat();
    let filled = |shape: &[usize], value: f32| HostBuffer::from(vec![value; shape.iter().product()]);
    let parameter =
        |(index, shape): (usize, &&[usize])| Parameter::new(format!("{index:02}"), shape, filled(shape, 0.0));
    let mut replica = Replica::new(comm, shapes.iter().enumerate().map(parameter).collect(), Options::default())?;

    let gradient = |shape: &&[usize]| match buffers {
        Buffers::Plain => Ok(filled(shape, comm.rank() as f32)),
        Buffers::Shared => comm.alloc(shape.iter().product()).map(|mut values| {
            values.fill(comm.rank() as f32);
            HostBuffer::from(values)
        }),
    };
    let gradients = shapes.iter().map(gradient).collect::<dist_collectives::Result<Vec<_>>>()?;
    let mut step = || {
        replica.accumulate(gradients.iter().cloned().map(Some).collect(), 0.0, 1)?;
        replica.finish_step(0.0, |_, _| Ok(())).map(drop)
    };
    step()?;
    let (ranks, mean) = (comm.world_size() as f64, (comm.world_size() - 1) as f32 / 2.0);
    for gradient in &gradients {
        if gradient.to_vec::<f32>()?.into_iter().any(|value| (value - mean).abs() > 1e-5 * mean) {
            return Err("grad_sync gave a wrong result".into());
        }
    }
    Ok(Measurement {
        bytes: gradients.iter().map(|gradient| gradient.len() * size_of::<f32>()).sum(),
        seconds: seconds_a_call(comm, step)?,
        algorithm: "buckets".into(),
        bus_factor: 2.0 * (ranks - 1.0) / ranks,
    })
}
