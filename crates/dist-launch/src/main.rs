//! The `distrun` command.

fn main() -> std::process::ExitCode {
    dist_launch::run(std::env::args_os().skip(1))
}
