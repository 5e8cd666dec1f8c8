//! The multi-process benchmark behind `cargo xtask bench`.

fn main() -> std::process::ExitCode {
    eprintln!("dist-bench: there is no operation to measure yet");
    std::process::ExitCode::FAILURE
}
