//! The GPU suite and benchmark on the test doubles, and our declarations against NVIDIA's own files.

mod real_nccl;

use std::env::{self, consts};
use std::process::Command;

/// Gives what the program printed.
fn on_doubles(args: &str) -> String {
    let name = format!("{}dist_gpu_double{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    let double = env::current_exe().unwrap().with_file_name(name);
    let mut command = Command::new(env!("CARGO_BIN_EXE_dist-gpu-check"));
    let output = command.args(args.split(' ')).arg("--double").arg(double).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{printed}");
    printed
}

macro_rules! suites {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            let printed = on_doubles(concat!("suite ", stringify!($name), "/"));
            assert!(printed.contains(" 0 failed and 0 skipped"), "{printed}");
        }
    )*};
}
suites!(start, operations, ordering, host, failures);

#[test]
#[ignore = "takes 40 s"]
fn calls_into_nccl_that_never_end_hold_up_no_rank() {
    assert!(on_doubles("suite slow/").contains("3 passed, 0 failed"));
}

#[test]
fn the_benchmark_has_a_row_for_each_size_and_part() {
    let printed = on_doubles("bench --ranks 2 --most-bytes 65536 --rounds 1");
    let sizes: Vec<u64> = printed.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    assert_eq!(sizes, [4096, 65536, 4096, 65536], "{printed}");
}
