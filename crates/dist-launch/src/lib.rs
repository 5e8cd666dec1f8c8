//! `distrun` starts the ranks of a job, watches them, and says why the job failed.
//!
//! ```sh
//! distrun -n 4 PROGRAM ARGS...
//! ```
//!
//! `distrun --help` lists the flags. A program that starts its own ranks calls [`run`]:
//!
//! ```
//! use std::process::ExitCode;
//!
//! assert_eq!(dist_launch::run(["-n", "2", "sh", "-c", "test $WORLD_SIZE = 2"]), ExitCode::SUCCESS);
//! ```

mod attempt;
mod check;
mod console;
mod environment;
mod error;
mod event;
mod gpus;
mod job;
mod job_result;
mod job_state;
mod launch;
#[cfg(target_os = "linux")]
mod linux;
mod messages;
mod nodes;
mod options;
mod output;
mod rank;
mod rank_exit;
mod reports;
mod slot;
mod unix;
mod watchdog;
mod worker_group;

use std::ffi::OsString;
use std::process::ExitCode;

use options::Options;

/// Runs a job as `distrun ARGS...` does, and gives the status to exit with.
///
/// This takes over the process's signals and waits for all of its children, so call it once, as the last thing that
/// `main` does. `--check` is for the `distrun` program only, since it starts copies of the running program.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> ExitCode {
    let options = match Options::from_args(args.into_iter().map(Into::into)) {
        Ok(options) => options,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(usage.exit_code() as u8);
        }
    };
    if options.check_rank {
        return check::run().inspect_err(|error| console::say(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    ExitCode::from(launch::run(options).unwrap_or_else(|error| {
        console::say(&error);
        error.status()
    }))
}
