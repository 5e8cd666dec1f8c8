//! Pieces that travel by reference: where the kernel forbids it, and when a rank fails in the middle of one.
#![allow(unsafe_code)]

mod buffers;
mod fall_backs;
mod frozen;
mod random;

use std::ops::DerefMut;
use std::path::Path;
use std::time::Duration;

use dist::{Communicator, Transport};

use crate::harness::{Spec, mark};

type Buffer = Box<dyn DerefMut<Target = [u32]>>;

fn buffer(comm: &Communicator, is_shared: bool, len: usize) -> Buffer {
    if is_shared { Box::new(comm.alloc(len).unwrap()) } else { Box::new(vec![0; len]) }
}

/// A job whose large pieces travel by reference wherever they can.
fn by_reference(ranks: usize) -> Spec {
    Spec::new(ranks, Transport::Shm).env("DIST_SINGLE_COPY", 1)
}

/// As quick as a copy, also without optimisation.
fn fill(buffer: &mut [u32], value: u32) {
    let pattern = [value; 1024];
    buffer.chunks_mut(1024).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
}

fn holds_only(buffer: &[u32], value: u32) -> bool {
    let pattern = [value; 1024];
    buffer.chunks(1024).all(|chunk| *chunk == pattern[..chunk.len()])
}

/// Reuses the buffers of a call that has failed, and checks that they stay so until the test makes the file `DONE`.
fn stay_unchanged(buffers: &mut [&mut [u32]]) {
    const REUSED: u32 = 0x5eed_5eed;
    buffers.iter_mut().for_each(|buffer| fill(buffer, REUSED));
    mark("returned");
    let done = std::env::var("DONE").unwrap();
    while !Path::new(&done).exists() {
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(buffers.iter().all(|buffer| holds_only(buffer, REUSED)), "a buffer changed after its call had returned");
}
