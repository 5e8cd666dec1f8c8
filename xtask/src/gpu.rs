//! The checks of the GPU code that need NVIDIA's files, and the program for real hardware.

use std::path::PathBuf;
use std::process::Command;

use crate::shell::{self, cargo};
use crate::{Flags, Result};

/// The oldest NCCL that is accepted, the first with 8-bit floats, and the newest that has been checked.
const NCCL_VERSIONS: [&str; 3] = ["2.17.1", "2.24.3", "2.32.7"];
const MOST_BYTES: u64 = 60 << 20;

/// Takes out `--device`, and tells whether it is `cuda`.
pub(crate) fn is_chosen(flags: &mut Flags) -> Result<bool> {
    match flags.value::<String>("--device")?.as_deref() {
        None | Some("cpu") => Ok(false),
        Some("cuda") => Ok(true),
        Some(other) => Err(format!("there is no device `{other}`: choose cpu or cuda")),
    }
}

/// Holds our declarations against the header and the library in NVIDIA's wheels. Also runs the doubles' slow case.
pub(crate) fn nccl() -> Result {
    shell::run(&mut cargo("test --package dist-gpu-check --test gpu -- --ignored --skip real_nccl::"))?;
    NCCL_VERSIONS.into_iter().try_for_each(|version| {
        let folder = shell::target_dir().join(format!("nccl-{version}"));
        let wheel = folder.join("nvidia/nccl");
        if !wheel.exists() {
            let install = format!("-m pip install -q --no-deps nvidia-nccl-cu12=={version} --target");
            shell::run(shell::command("python3", &install).arg(&folder))?;
        }
        shell::run(cargo("test --package dist-gpu-check --test gpu -- --ignored real_nccl::").env("NCCL_WHEEL", wheel))
    })
}

/// A target folder of its own, so that no real build ever finds candle without its kernels.
pub(crate) fn no_kernels() -> PathBuf {
    shell::target_dir().join("no-kernels")
}

fn double() -> PathBuf {
    no_kernels().join("unoptimized/libdist_gpu_double.so")
}

/// Cargo for candle's CUDA path. candle would compile all its kernels first, which takes a toolkit and many minutes.
/// The doubles have their own.
pub(crate) fn without_kernels(words: &str) -> Result<Command> {
    let (target, libraries) = (no_kernels(), no_kernels().join("lib"));
    // These stand in for the toolkit's libraries. cudarc looks for their folder once, when it is first built.
    shell::run(shell::command("mkdir", "-p").arg(&libraries))?;
    for name in ["cuda", "cudart", "cublas", "cublasLt", "curand", "nvrtc"] {
        shell::run(shell::command("ln", "-sf").arg(double()).arg(libraries.join(format!("lib{name}.so"))))?;
    }
    let mut cargo = cargo(&format!("{words} --profile unoptimized --target-dir"));
    cargo.arg(&target).env("NVCC", shell::root().join("xtask/no-kernels/nvcc")).env("CUDA_HOME", &target);
    cargo.env("CUDA_COMPUTE_CAP", "80").env("CUDARC_CUDA_VERSION", "12090");
    Ok(cargo)
}

/// Trains through the code behind the `cuda` features, on the doubles.
pub(crate) fn candle() -> Result {
    let check = "--package dist-gpu-check --features dist-gpu-check/cuda";
    shell::run(&mut without_kernels("build --package dist-gpu-double")?)?;
    shell::run(&mut without_kernels(&format!("build {check}"))?)?;
    let mut suite = shell::command(no_kernels().join("unoptimized/dist-gpu-check"), "suite training/ --double");
    shell::run(suite.arg(double()).env("LD_LIBRARY_PATH", no_kernels().join("lib")))
}

/// Builds the program that runs the suite and the benchmark on real hardware.
fn build() -> Result<PathBuf> {
    let program = shell::build_release(&["dist-gpu-check"])?.join("dist-gpu-check");
    let bytes = program.metadata().map_err(|error| format!("{}: {error}", program.display()))?.len();
    eprintln!("{}: {:.1} MiB", program.display(), bytes as f64 / f64::from(1 << 20));
    if bytes < MOST_BYTES { Ok(program) } else { Err("the program is too large to carry around".into()) }
}

/// `cargo xtask gpu`: builds that program, and runs it if there is an NVIDIA driver here.
pub(crate) fn run(flags: Flags) -> Result {
    let (program, args) = (build()?, flags.rest());
    if args.is_empty() && shell::command("nvidia-smi", "-L").output().is_err() {
        eprintln!("There is no NVIDIA driver here. Copy that file to a machine with one, and run it.");
        return Ok(());
    }
    shell::exec(Command::new(program).args(args))
}

/// `cargo xtask bench --device cuda`.
pub(crate) fn bench(flags: Flags) -> Result {
    shell::exec(Command::new(build()?).arg("bench").args(flags.rest()))
}
