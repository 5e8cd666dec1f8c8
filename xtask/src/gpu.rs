//! The checks of the GPU code that need NVIDIA's files, and the program for real hardware.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use crate::shell::{self, cargo};
use crate::{Flags, Result, ci};

/// The oldest NCCL that is accepted, the first with 8-bit floats, and the newest that has been checked.
const NCCL_VERSIONS: [&str; 3] = ["2.17.1", "2.24.3", "2.32.7"];
const TOOLKIT: &str =
    "cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev libcublas-dev libcurand-dev cuda-nvrtc-dev";
const NO_TOOLKIT: &str =
    "candle needs the CUDA toolkit: put its `nvcc` on the PATH, or `micromamba`, which installs one";

/// Takes out `--device`, and tells whether it is `cuda`.
pub(crate) fn is_chosen(flags: &mut Flags) -> Result<bool> {
    match flags.value::<String>("--device")?.as_deref() {
        None | Some("cpu") => Ok(false),
        Some("cuda") => Ok(true),
        Some(other) => Err(format!("there is no device `{other}`: choose cpu or cuda")),
    }
}

/// Holds our declarations against the header and the library in NVIDIA's wheels. Also runs the doubles' slow cases.
pub(crate) fn nccl() -> Result {
    shell::run(&mut ci::test("--test gpu -- --ignored --skip real_nccl::"))?;
    NCCL_VERSIONS.into_iter().try_for_each(|version| {
        let folder = shell::target_dir().join(format!("nccl-{version}"));
        let wheel = folder.join("nvidia/nccl");
        if !wheel.exists() {
            let install = format!("-m pip install -q --no-deps nvidia-nccl-cu12=={version} --target");
            shell::run(shell::command("python3", &install).arg(&folder))?;
        }
        shell::run(ci::test("--test gpu -- --ignored real_nccl::").env("NCCL_WHEEL", wheel))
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

/// What points a build, and then its program, to a CUDA toolkit: the machine's own, or else conda-forge's.
fn toolkit() -> Result<Vec<(&'static str, OsString)>> {
    let mut variables = Vec::new();
    if !has_driver() && env::var_os("CUDA_COMPUTE_CAP").is_none() {
        // Newer GPUs compile this one's kernels for themselves.
        variables.push(("CUDA_COMPUTE_CAP", "80".into()));
    }
    if is_installed("nvcc") {
        return Ok(variables);
    }
    let home = shell::target_dir().join("cuda");
    if !home.join("bin/nvcc").exists() {
        if !is_installed("micromamba") {
            return Err(NO_TOOLKIT.into());
        }
        shell::run(shell::command("micromamba", &format!("create -y -q -c conda-forge {TOOLKIT} -p")).arg(&home))?;
    }
    let before = |name, folder: PathBuf| {
        let others = env::var_os(name).map(|others| Vec::from_iter(env::split_paths(&others))).unwrap_or_default();
        env::join_paths([folder].into_iter().chain(others)).map(|list| (name, list)).map_err(|error| error.to_string())
    };
    let files = home.join(format!("targets/{}-linux", if cfg!(target_arch = "aarch64") { "sbsa" } else { "x86_64" }));
    variables.extend([before("PATH", home.join("bin"))?, before("LD_LIBRARY_PATH", files.join("lib"))?]);
    variables.extend([("CUDA_PATH", files.into()), ("CUDA_HOME", home.into())]);
    Ok(variables)
}

fn is_installed(program: &str) -> bool {
    shell::command(program, "--version").output().is_ok()
}

fn has_driver() -> bool {
    is_installed("nvidia-smi")
}

/// Builds the program of `package`, with its feature `cuda` if that is wanted. Gives the command that runs it.
pub(crate) fn build(package: &str, profile: &str, with_cuda: bool) -> Result<Command> {
    let variables = if with_cuda { toolkit()? } else { Vec::new() };
    let features = if with_cuda { "--features cuda" } else { "" };
    shell::run(cargo(&format!("build --profile {profile} --package {package} {features}")).envs(variables.clone()))?;
    let mut program = Command::new(shell::target_dir().join(profile).join(package));
    program.envs(variables);
    Ok(program)
}

/// `cargo xtask gpu`: builds the program for real hardware, and runs it if there is an NVIDIA driver here.
pub(crate) fn run(mut flags: Flags) -> Result {
    let mut program = build("dist-gpu-check", "release", !flags.switch("--no-training"))?;
    let (path, args) = (PathBuf::from(program.get_program()), flags.rest());
    let bytes = path.metadata().map_err(|error| format!("{}: {error}", path.display()))?.len();
    eprintln!("{}: {:.1} MiB", path.display(), bytes as f64 / f64::from(1 << 20));
    if args.is_empty() && !has_driver() {
        eprintln!("There is no NVIDIA driver here. Copy that file to a machine with one, and run it.");
        return Ok(());
    }
    shell::exec(program.args(args))
}

/// `cargo xtask bench --device cuda`.
pub(crate) fn bench(flags: Flags) -> Result {
    shell::exec(build("dist-gpu-check", "release", false)?.arg("bench").args(flags.rest()))
}
