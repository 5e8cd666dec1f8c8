//! Our calls beside what they are made of. The two take turns, and each figure is the median of the rounds.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use dist_collectives::{Communicator, ReduceOp};
use dist_nccl::cudarc::driver::{DevicePtr, result};
use dist_nccl::{Library, NcclBackend, Result, gpu_allreduce, gpu_context};
use dist_transport::Backend;

use crate::direct::Direct;
use crate::job::{Machine, judge};

#[derive(Parser)]
pub(crate) struct Options {
    /// How many ranks [default: one for each GPU]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    /// The largest buffer, in bytes
    #[arg(long, default_value_t = 256 << 20, value_parser = clap::value_parser!(u64).range(4096..))]
    most_bytes: u64,
    /// How often each figure is measured
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Part {
    Nccl,
    Host,
}

pub(crate) fn run(machine: &Machine, options: &Options) -> Result<(), String> {
    if machine.is_double() {
        println!("These are the test doubles, so the times mean nothing.");
    }
    let ranks = options.ranks.map_or(machine.gpus, usize::from);
    let (most_bytes, rounds) = (options.most_bytes.to_string(), options.rounds.to_string());
    [("nccl", ranks.min(machine.gpus)), ("host", ranks)].into_iter().try_for_each(|(part, ranks)| {
        let endings = machine.run(ranks, &["rank-of-bench", part, &most_bytes, &rounds], &[], None)?;
        judge(&endings, None, "").map(|()| print!("{}", endings[0].1))
    })
}

pub(crate) fn be_rank(host: Arc<dyn Backend>, part: Part, most_bytes: usize, rounds: usize) -> Result<()> {
    let sizes = (0..).map(|step| 4096usize << (4 * step)).take_while(|&bytes| bytes <= most_bytes).collect();
    let bench = Bench { comm: Communicator::new(host), sizes, rounds };
    match part {
        Part::Nccl => bench.beside_nccl(),
        Part::Host => bench.beside_copies(),
    }
}

struct Bench {
    comm: Communicator,
    sizes: Vec<usize>,
    rounds: usize,
}

/// Microseconds a call, on the slowest rank.
#[derive(Clone, Copy)]
struct Time {
    /// Until the call returned.
    issued: f64,
    ended: f64,
}

impl Bench {
    fn beside_nccl(&self) -> Result<()> {
        let backend = NcclBackend::new(self.comm.backend().clone())?;
        let (gpu, library) = (backend.communicator(), Library::load(None)?);
        let stream = gpu.stream();
        stream.context().bind_to_thread()?;
        // What a C program would use, and what it would have to use to be able to abort.
        let direct = [Direct::start(&self.comm, library, true)?, Direct::start(&self.comm, library, false)?];

        let (ranks, name) = (gpu.world_size(), stream.context().name()?);
        println!("\nallreduce of f32 in a world of {ranks}, on {name}, with NCCL {}; times in µs", library.version);
        let titles = ["bytes", "ours", "direct", "non-blocking", "ours/direct", "added", "added by us"];
        println!("{}", titles.map(|title| format!("{title:>14}")).concat());
        for &bytes in &self.sizes {
            let mut data = stream.alloc_zeros::<f32>(bytes / 4)?;
            let address = data.device_ptr(stream).0;
            let call = |side: usize| {
                let Some(direct) = side.checked_sub(1).map(|which| &direct[which]) else {
                    return gpu.allreduce(&mut data, ReduceOp::Sum);
                };
                // SAFETY: `data` holds that many elements, and outlives the wait for the stream.
                unsafe { direct.allreduce(address, bytes / 4, stream) };
                Ok(())
            };
            let [ours, plain, abortable] = self.take_turns(bytes, || gpu.synchronize(), call)?;
            let (added, by_us) = (ours.issued - plain.issued, ours.issued - abortable.issued);
            let figures = [ours.ended, plain.ended, abortable.ended, ours.ended / plain.ended, added, by_us];
            println!("{bytes:>14}{}", figures.map(|figure| format!("{figure:>14.3}")).concat());
        }
        println!(
            "`added` is to the time until a direct call returns, and `added by us` to that of a non-blocking one."
        );
        println!("Targets: ours/direct at most 1.03 from 1 MiB up, and under 3 µs added.");
        Ok(())
    }

    fn beside_copies(&self) -> Result<()> {
        let context = gpu_context(&**self.comm.backend())?;
        let (down, up) = (context.new_stream()?, context.new_stream()?);
        println!("\nallreduce of f32 through the host in a world of {}", self.comm.world_size());
        println!("{:>12}{:>14}{:>14}{:>14}{:>14}", "bytes", "ours, µs", "copies, µs", "host, µs", "copies/ours");
        for &bytes in &self.sizes {
            let len = bytes / 4;
            let (mut data, target) = (down.alloc_zeros::<f32>(len)?, down.alloc_zeros::<f32>(len)?);
            let (from, to) = (data.device_ptr(&down).0, target.device_ptr(&down).0);
            // SAFETY: the copies below fill it before anything reads it.
            let mut pinned = unsafe { context.alloc_pinned_with_flags::<f32>(2 * len, 0)? };
            down.memcpy_dtoh(&down.alloc_zeros::<f32>(2 * len)?, &mut pinned)?;
            let (landing, source) = pinned.as_mut_slice()?.split_at_mut(len);
            let wait = || Ok(down.synchronize().and(up.synchronize())?);
            let [ours, copies, host] = self.take_turns(bytes, wait, |side| match side {
                0 => gpu_allreduce(self.comm.backend(), &mut data, ReduceOp::Sum),
                // Both ways at once, which no round trip can beat.
                1 => {
                    // SAFETY: all four buffers hold `len` elements, and are not touched until both streams are idle.
                    unsafe {
                        result::memcpy_dtoh_async(landing, from, down.cu_stream())?;
                        result::memcpy_htod_async(to, source, up.cu_stream())?;
                    }
                    wait()
                }
                _ => Ok(self.comm.allreduce(landing, ReduceOp::Sum)?),
            })?;
            let [ours, copies, host] = [ours, copies, host].map(|time| time.ended);
            println!("{bytes:>12}{ours:>14.1}{copies:>14.1}{host:>14.1}{:>14.3}", copies / ours);
        }
        println!("Target: copies/ours at least 0.8 for large buffers, where the host's own allreduce is fast enough.");
        Ok(())
    }

    fn take_turns<const SIDES: usize>(
        &self,
        bytes: usize,
        wait: impl Fn() -> Result<()>,
        mut call: impl FnMut(usize) -> Result<()>,
    ) -> Result<[Time; SIDES]> {
        // Enough calls to outweigh the wait at their end, and few enough that none waits for room in a queue.
        let most = self.sizes.last().map_or(0, |most| most * 4);
        let calls = (most / bytes).clamp(4, 100);
        let mut times = [const { Vec::new() }; SIDES];
        for _ in 0..=self.rounds {
            for (side, times) in times.iter_mut().enumerate() {
                self.comm.barrier()?;
                let start = Instant::now();
                (0..calls).try_for_each(|_| call(side))?;
                let issued = start.elapsed();
                wait()?;
                let mut both = [issued, start.elapsed()].map(|time| time.as_secs_f64() * 1e6 / calls as f64);
                self.comm.allreduce(&mut both, ReduceOp::Max)?;
                times.push(both);
            }
        }
        Ok(times.map(|times| {
            let [issued, ended] = [0, 1].map(|which| {
                // The first round warms up.
                let mut values: Vec<f64> = times[1..].iter().map(|both| both[which]).collect();
                values.sort_by(f64::total_cmp);
                values[values.len() / 2]
            });
            Time { issued, ended }
        }))
    }
}
