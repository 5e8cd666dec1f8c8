//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, value_parser};
use dist_core::config::{Variables, parse_address};
use dist_transport::Config;

use crate::error::Error;
use crate::gpus;

/// The most ranks on one node.
pub(crate) const MAX_RANKS: u32 = 4096;

/// Starts the ranks of a job, watches them, and says why the job failed.
#[derive(Debug, Parser)]
#[command(name = "distrun", version, no_binary_name = true, arg_required_else_help = true)]
pub(crate) struct Options {
    /// Ranks to start on this node: a number, or one for each `cpu` or `gpu`; `auto` is `gpu` if there is one
    #[arg(short = 'n', long, aliases = ["nproc_per_node", "np"], value_name = "N", default_value = "1")]
    #[arg(value_parser = rank_count)]
    pub(crate) nproc_per_node: u32,

    /// Times to start all ranks again after one fails
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    pub(crate) max_restarts: u32,

    /// Keep the job running after losses, while this many ranks are left
    #[arg(long, value_name = "M", value_parser = value_parser!(u32).range(1..), help_heading = "Losing ranks")]
    pub(crate) min_ranks: Option<u32>,

    /// Also start a replacement for each lost rank; --min-ranks is then 1 unless given
    #[arg(long, help_heading = "Losing ranks")]
    pub(crate) elastic: bool,

    /// Replacements in a row for one rank, none of which stayed in the job for a minute
    #[arg(long, value_name = "N", default_value_t = 10, requires = "elastic", help_heading = "Losing ranks")]
    pub(crate) max_replacements: u32,

    /// Time between asking ranks to stop and killing them
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub(crate) grace_period: Duration,

    /// Pin each rank to its own share of the cores (Linux)
    #[arg(long)]
    pub(crate) bind_cores: bool,

    /// In place of running a program, test who reaches whom, over what and how fast
    #[arg(long, conflicts_with_all = ["command", "min_ranks", "elastic"])]
    pub(crate) check: bool,

    /// Be one of the ranks that `--check` starts.
    #[arg(long, hide = true, exclusive = true)]
    pub(crate) check_rank: bool,

    /// Run on this node alone, as without --nnodes
    #[arg(long, help_heading = "Several nodes")]
    standalone: bool,

    /// torchrun needs this to start what is not a Python script.
    #[arg(long, alias = "no_python", hide = true)]
    no_python: bool,

    /// Nodes in the job; run distrun on each
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Several nodes")]
    #[arg(value_parser = value_parser!(u32).range(1..=65536))]
    pub(crate) nnodes: u32,

    /// This node's number, from 0
    #[arg(long, alias = "node_rank", value_name = "N", default_value_t = 0, help_heading = "Several nodes")]
    pub(crate) node_rank: u32,

    /// Name or address of node 0, with or without :PORT [default: MASTER_ADDR, or 127.0.0.1]
    #[arg(long, alias = "master_addr", value_name = "HOST", help_heading = "Several nodes")]
    pub(crate) master_addr: Option<String>,

    /// Port on node 0 [default: MASTER_PORT or 29500; a free one in a job of one node]
    #[arg(long, alias = "master_port", value_name = "PORT", help_heading = "Several nodes")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub(crate) master_port: Option<u16>,

    /// Also append each rank's output to DIR/rank-N.log
    #[arg(long, alias = "log_dir", value_name = "DIR", help_heading = "Output")]
    pub(crate) log_dir: Option<PathBuf>,

    /// Show the output of these ranks only
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Output")]
    pub(crate) show_ranks: Option<Vec<u32>>,

    /// Let ranks write straight to distrun's own output: no tags, and a terminal stays a terminal
    #[arg(long, conflicts_with_all = ["log_dir", "show_ranks"], help_heading = "Output")]
    pub(crate) raw: bool,

    /// Print no summary when the cause is a rank that exited with an error of its own
    #[arg(short, long, help_heading = "Output")]
    pub(crate) quiet: bool,

    /// The program that each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["check", "check_rank"])]
    pub(crate) command: Vec<OsString>,
}

impl Options {
    pub(crate) fn from_args(args: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut args = Vec::from_iter(args);
        // mpirun's `-np` reads as `-n p`. It may also be the program's own, and then nothing is wrong with the line.
        let mut options = Self::try_parse_from(&args).or_else(|error| {
            *args.iter_mut().find(|arg| *arg == "-np").ok_or(error)? = "-n".into();
            Self::try_parse_from(&args)
        })?;
        if options.standalone && options.nnodes > 1 {
            let reason = format!("--standalone is for one node, not for --nnodes {}", options.nnodes);
            return Err(Self::command().error(ErrorKind::ArgumentConflict, reason));
        }
        if options.node_rank >= options.nnodes {
            let reason = format!("--node-rank {} must be below --nnodes {}", options.node_rank, options.nnodes);
            return Err(Self::command().error(ErrorKind::ValueValidation, reason));
        }
        if options.check {
            options.command = vec![std::env::current_exe()?.into(), "--check-rank".into()];
            options.raw = options.log_dir.is_none() && options.show_ranks.is_none();
            // One rank alone has no link to test.
            if options.nnodes == 1 {
                options.nproc_per_node = options.nproc_per_node.max(2);
            }
        }
        Ok(options)
    }

    /// Fills in the flags that have variables, so that the launcher and its ranks expect the same.
    pub(crate) fn with_defaults(mut self, settings: &Config) -> Result<Self, Error> {
        self.elastic |= settings.elastic;
        let from_settings = settings.min_ranks.map(|min_ranks| min_ranks as u32);
        self.min_ranks = self.min_ranks.or(from_settings).or(self.elastic.then_some(1));

        // One node needs no master, and may have those variables from a launcher around it.
        let variables = (self.nnodes > 1).then(Variables::of_process);
        if let Some(address) = self.master_addr.take() {
            self.set_master("--master-addr", &address)?;
        } else if let Some(address) = variables.as_ref().map_or(Ok(None), |variables| variables.text("MASTER_ADDR"))? {
            self.set_master("MASTER_ADDR", &address)?;
        }
        if let (None, Some(variables)) = (self.master_port, variables) {
            self.master_port = variables.port("MASTER_PORT")?;
        }
        Ok(self)
    }

    /// `name` is the flag or variable that holds `address`.
    fn set_master(&mut self, name: &str, address: &str) -> Result<(), Error> {
        let malformed = || Error::Setting(format!("{name}: expected HOST or HOST:PORT, not {address:?}"));
        let (host, port) = parse_address(address.trim()).ok_or_else(malformed)?;
        if let Some((port, other)) = port.zip(self.master_port).filter(|(port, other)| port != other) {
            return Err(Error::Setting(format!("{name} has port {port}, but --master-port is {other}")));
        }
        (self.master_addr, self.master_port) = (Some(host.to_owned()), port.or(self.master_port));
        Ok(())
    }

    /// Whether the job is to go on when it loses a rank.
    pub(crate) fn survives(&self) -> bool {
        self.min_ranks.is_some()
    }
}

/// Reads a number of ranks, or one of torchrun's words for it.
fn rank_count(text: &str) -> Result<u32, String> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let count = match &*text.trim().to_ascii_lowercase() {
        "cpu" => cores(),
        "gpu" => Some(gpus::count()).filter(|&gpus| gpus > 0).ok_or("this node shows no NVIDIA GPU")?,
        "auto" => Some(gpus::count()).filter(|&gpus| gpus > 0).unwrap_or_else(cores),
        number => number.parse().unwrap_or(0),
    };
    let count = u32::try_from(count).ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_RANKS}, or auto, cpu or gpu"))
}

/// Reads a time in seconds, of a year at most, so that adding it to the clock cannot overflow.
fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=365.0 * 86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a number of seconds, from 0 to a year".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options, clap::Error> {
        Options::from_args(line.split(' ').map(OsString::from))
    }

    #[test]
    fn everything_after_the_program_belongs_to_it() {
        let options = parse("-n 3 train -n 5 --help --raw -- -q").unwrap();
        assert_eq!((options.nproc_per_node, options.raw), (3, false));
        assert_eq!(options.command, ["train", "-n", "5", "--help", "--raw", "--", "-q"]);
    }

    #[test]
    fn both_of_torchruns_spellings_work() {
        let dashes = "--nnodes=2 --node-rank=1 --nproc-per-node=8 --master-addr=a --master-port=9 --max-restarts=3 x";
        let underscores =
            "--nnodes 2 --node_rank 1 --nproc_per_node 8 --master_addr a --master_port 9 --max_restarts 3 x";
        for o in [parse(dashes).unwrap(), parse(underscores).unwrap()] {
            assert_eq!((o.nnodes, o.node_rank, o.nproc_per_node, o.max_restarts), (2, 1, 8, 3));
            assert_eq!((o.master_addr.as_deref(), o.master_port), (Some("a"), Some(9)));
        }
    }

    #[test]
    fn bad_values_are_refused_by_name() {
        for (line, name) in [
            ("-n 0 x", "--nproc-per-node"),
            ("--nnodes 2 --node-rank 2 x", "--node-rank"),
            ("--grace-period nan x", "--grace-period"),
            ("--grace-period 1e30 x", "--grace-period"),
            ("--master-port 0 x", "--master-port"),
            ("--raw --log-dir d x", "--log-dir"),
            ("--check x", "--check"),
            ("--min-ranks 0 x", "--min-ranks"),
            ("--max-replacements 3 x", "--elastic"),
            ("--standalone --nnodes 2 x", "--standalone"),
            ("-np many x", "--nproc-per-node"),
            ("--typo x", "--typo"),
            ("-n 2", "PROGRAM"),
        ] {
            let message = parse(line).unwrap_err().to_string();
            assert!(message.contains(name), "{line}: {message}");
        }
    }
}
