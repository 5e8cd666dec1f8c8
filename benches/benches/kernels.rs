//! The reduction kernels, on one piece that is in the cache, for each instruction set that the processor has.
#![allow(missing_docs, reason = "criterion's macros define public functions")]

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dist_collectives::{Element, InstructionSet, ReduceOp, bf16, f16};

const PIECE_BYTES: usize = 64 << 10;

fn fold<T: Element>(criterion: &mut Criterion, ops: &[ReduceOp]) {
    let mut group = criterion.benchmark_group(T::TYPE.to_string());
    group.throughput(Throughput::Bytes(PIECE_BYTES as u64));
    let right = vec![T::default(); PIECE_BYTES / size_of::<T>()];
    let mut left = right.clone();
    for &op in ops {
        for set in InstructionSet::available() {
            let name = format!("{op}/{}", set.name());
            group
                .bench_function(name, |bencher| bencher.iter(|| set.fold(op, black_box(&mut left), black_box(&right))));
        }
    }
}

fn kernels(criterion: &mut Criterion) {
    let ops = [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max];
    fold::<f32>(criterion, &ops);
    fold::<f64>(criterion, &ops);
    fold::<f16>(criterion, &ops);
    fold::<bf16>(criterion, &ops);
    fold::<i32>(criterion, &ops);
    fold::<u8>(criterion, &[ReduceOp::Sum, ReduceOp::BitXor]);
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(400));
    targets = kernels
}
criterion_main!(benches);
