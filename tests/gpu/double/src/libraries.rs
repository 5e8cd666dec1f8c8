//! cuBLAS and cuRAND, as far as candle calls them.

use std::ffi::c_int;

use crate::broken;
use crate::candle::Array;
use crate::device::{self, Stream};
use crate::driver::exports;

/// A handle of either. Only cuRAND has a state.
struct Handle {
    stream: Stream,
    state: u64,
}

fn new_handle() -> *mut Handle {
    Box::into_raw(Box::new(Handle { stream: unsafe { Stream::of(std::ptr::null()) }, state: 0 }))
}

/// A batch of matrices, each by columns unless it is `transposed`.
#[derive(Clone, Copy)]
struct Matrices {
    array: Array,
    transposed: bool,
    leading: usize,
    stride: usize,
}

impl Matrices {
    fn new(address: u64, data_type: c_int, operation: c_int, leading: c_int, stride: i64) -> Self {
        let of = match data_type {
            0 => "f32",
            1 => "f64",
            2 => "f16",
            14 => "bf16",
            _ => broken("the doubles have no product of this type"),
        };
        Self { array: Array { address, of }, transposed: operation != 0, leading: leading as _, stride: stride as _ }
    }

    fn place(self, batch: usize, row: usize, column: usize) -> usize {
        batch * self.stride + if self.transposed { row * self.leading + column } else { column * self.leading + row }
    }
}

/// candle never asks to scale the product, or to add to it.
fn multiply(handle: &Handle, sizes: [c_int; 4], [a, b, c]: [Matrices; 3]) {
    let [batches, rows, columns, inner] = sizes.map(|size| size as usize);
    handle.stream.push(move || {
        device::lag();
        for at in 0..batches * rows * columns {
            let (batch, row, column) = (at / (rows * columns), at % rows, at / rows % columns);
            let term = |k| a.array.get(a.place(batch, row, k)) * b.array.get(b.place(batch, k, column));
            c.array.set(c.place(batch, row, column), (0..inner).map(term).sum());
        }
    });
}

exports! {
    fn cublasCreate_v2(handle: *mut *mut Handle) { *handle = new_handle() }
    fn cublasSetStream_v2(handle: &mut Handle, stream: *const Stream) { handle.stream = Stream::of(stream) }
    fn cublasDestroy_v2(handle: *mut Handle) { drop(Box::from_raw(handle)) }
    fn cublasGemmStridedBatchedEx(
        handle: &Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, _: usize,
        a: u64, of_a: c_int, lda: c_int, stride_a: i64, b: u64, of_b: c_int, ldb: c_int, stride_b: i64, _: usize,
        c: u64, of_c: c_int, ldc: c_int, stride_c: i64, batches: c_int, _: c_int, _: c_int
    ) {
        let (a, b) = (Matrices::new(a, of_a, op_a, lda, stride_a), Matrices::new(b, of_b, op_b, ldb, stride_b));
        multiply(handle, [batches, m, n, k], [a, b, Matrices::new(c, of_c, 0, ldc, stride_c)])
    }
    fn cublasDgemmStridedBatched(
        handle: &Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, _: usize,
        a: u64, lda: c_int, stride_a: i64, b: u64, ldb: c_int, stride_b: i64, _: usize,
        c: u64, ldc: c_int, stride_c: i64, batches: c_int
    ) {
        let (a, b) = (Matrices::new(a, 1, op_a, lda, stride_a), Matrices::new(b, 1, op_b, ldb, stride_b));
        multiply(handle, [batches, m, n, k], [a, b, Matrices::new(c, 1, 0, ldc, stride_c)])
    }

    fn curandCreateGenerator(handle: *mut *mut Handle, _: c_int) { *handle = new_handle() }
    fn curandSetStream(handle: &mut Handle, stream: *const Stream) { handle.stream = Stream::of(stream) }
    fn curandSetPseudoRandomGeneratorSeed(handle: &mut Handle, seed: u64) { handle.state = seed }
    fn curandDestroyGenerator(handle: *mut Handle) { drop(Box::from_raw(handle)) }
    fn curandGenerateUniform(handle: &mut Handle, address: u64, len: usize) {
        let draw = |_| {
            handle.state = handle.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            ((handle.state >> 40) as f32 / (1 << 24) as f32).to_ne_bytes()
        };
        let bytes: Vec<_> = (0..len).flat_map(draw).collect();
        handle.stream.push(move || device::write(address, &bytes))
    }
}
