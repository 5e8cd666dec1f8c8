//! Checks and times `dist-nccl` on this machine's GPUs. It starts its own ranks.

mod bench;
mod direct;
mod faults;
mod job;
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use dist_transport::{Config, connect};

#[derive(Parser)]
#[command(
    about = "Checks and times dist's GPU collectives on this machine. With no command, it does both. It ends within ten minutes."
)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Runs on the test doubles in this shared library, and not on GPUs
    #[arg(long, global = true, value_name = "FILE")]
    double: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Runs every operation and failure that this machine's GPUs allow
    Suite {
        /// Only the cases that have this in their name
        #[arg(default_value = "")]
        filter: String,
    },
    /// Times allreduce beside direct NCCL calls, and the host round trip beside its bare copies
    Bench(bench::Options),
    #[command(hide = true)]
    RankOfCase { name: String },
    #[command(hide = true)]
    RankOfBench { part: bench::Part, most_bytes: usize, rounds: usize },
}

fn main() -> ExitCode {
    // The program that a case runs, and that starts its ranks as this one again.
    #[cfg(feature = "cuda")]
    if std::env::args_os().nth(1).is_some_and(|word| word == "finetune") {
        return dist_llama::run(std::env::args_os());
    }
    let Args { command, double } = Args::parse();
    let join = || Config::from_env().and_then(connect).expect("cannot join the job");
    let machine = || job::Machine::find(double);
    let outcome = match command {
        Some(Command::Suite { filter }) => machine().and_then(|machine| suite::run(&machine, &filter)),
        Some(Command::Bench(options)) => machine().and_then(|machine| bench::run(&machine, &options)),
        None => machine().and_then(|machine| {
            suite::run(&machine, "").and(bench::run(&machine, &bench::Options::parse_from(["bench"])))
        }),
        Some(Command::RankOfCase { name }) => suite::be_rank(&name, join()),
        Some(Command::RankOfBench { part, most_bytes, rounds }) => {
            bench::be_rank(join(), part, most_bytes, rounds).map_err(|error| error.to_string())
        }
    };
    outcome.map_err(|reason| eprintln!("dist-gpu-check: {reason}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
