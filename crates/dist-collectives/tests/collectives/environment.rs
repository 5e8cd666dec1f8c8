//! A rank whose floating-point environment some other library has changed.
#![allow(unsafe_code)]

use std::arch::asm;
use std::hint::black_box;

use dist_collectives::{Communicator, CustomOp, ReduceOp};
use dist_transport::Transport;

use crate::spawn;

/// Sets MXCSR, and gives the modes that it had.
fn swap_modes(modes: u32) -> u32 {
    let mut before = 0_u32;
    // SAFETY: both point to four bytes. This file does no arithmetic of its own while the modes are changed.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const modes) };
    before & 0xffc0
}

/// The bits of subnormal results, and of results that must be rounded.
fn results(comm: &Communicator) -> Vec<u32> {
    let own =
        || black_box([[1, 0x0080_0001, 0x3f80_0000], [2, 0x8080_0000, 0x3300_0000]][comm.rank()].map(f32::from_bits));
    let mut all = [own(), own(), own(), own()];
    for (values, op) in all.iter_mut().zip([ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max]) {
        comm.allreduce(values, op).unwrap();
    }
    comm.allreduce(&mut all[3], CustomOp::new("sum", |a: f32, b: f32| a + b)).unwrap();
    let mut all = all.concat();
    all.extend(comm.allreduce_async(own(), ReduceOp::Sum).wait().unwrap());
    #[cfg(feature = "serde")]
    all.extend(comm.all_gather_values(&own()).unwrap().concat());
    all.into_iter().map(f32::to_bits).collect()
}

#[test]
fn the_bits_do_not_depend_on_flush_to_zero_or_the_rounding_mode() {
    const DEFAULT: u32 = 0x1f80;
    spawn(2, Transport::Auto, |comm| {
        let expected = results(&comm);
        assert_eq!(expected[..3], [3, 1, 0x3f80_0000]);
        // Flush-to-zero, denormals-are-zero, and rounding up.
        for mode in [0x8000, 0x40, 0x4000] {
            let modes = DEFAULT | if comm.rank() == 1 { mode } else { 0 };
            swap_modes(modes);
            // Its background thread starts now, and inherits the modes.
            let found = results(&comm.duplicate());
            assert_eq!(swap_modes(DEFAULT), modes, "the caller's modes were not put back");
            assert_eq!(found, expected, "with mode {mode:#x}");
        }
    });
}
