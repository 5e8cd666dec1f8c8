//! The command line.

use std::fmt;

use clap::{Parser, ValueEnum, value_parser};

/// Times operations on several processes. With --peers, `cargo xtask bench` times MPI and PyTorch beside them.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub(crate) struct Options {
    /// What carries the bytes
    #[arg(long, default_value = "shm")]
    pub(crate) transport: Transport,

    /// Processes to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..))]
    pub(crate) ranks: u32,

    /// Operations to time
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "allreduce")]
    pub(crate) ops: Vec<Op>,

    /// Sizes of the whole buffer; K, M and G stand for powers of 1024
    #[arg(long, value_name = "X,Y", value_delimiter = ',', default_value = "64,4K,64K,1M,16M,128M", value_parser = size)]
    pub(crate) bytes: Vec<usize>,

    /// As a program would, write the input before each collective and read the output after it
    #[arg(long)]
    pub(crate) touch: bool,

    /// Where the buffers of collectives and grad_sync come from
    #[arg(long, default_value = "plain")]
    pub(crate) buffers: Buffers,

    /// Use this algorithm for the collectives, whatever the size
    #[arg(long, value_name = "NAME")]
    pub(crate) algorithm: Option<dist_collectives::Algorithm>,

    /// In place of operations, kill a rank N times, each in turn, and time how long the others take to carry on
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = ["ops", "bytes", "algorithm", "touch", "buffers"])]
    pub(crate) kills: Option<u32>,

    /// Print a JSON line a measurement in place of the table
    #[arg(long)]
    pub(crate) json: bool,

    /// Be a rank even in a world of one.
    #[arg(long, hide = true)]
    pub(crate) as_rank: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Transport {
    Shm,
    Tcp,
    Auto,
}

impl From<Transport> for dist_transport::Transport {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Shm => Self::Shm,
            Transport::Tcp => Self::Tcp,
            Transport::Auto => Self::Auto,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Buffers {
    /// A `Vec`
    Plain,
    /// `Communicator::alloc`
    Shared,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Op {
    Allreduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Barrier,
    PingPong,
    Window,
    Unmatched,
    Threads,
    OneThread,
    RpcSync,
    RpcAsync,
    RpcVec,
    RpcBuffer,
    GradSync,
}

impl Op {
    /// Whether `--bytes` applies.
    pub(crate) fn has_sizes(self) -> bool {
        !matches!(self, Self::Barrier | Self::GradSync)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

fn size(text: &str) -> Result<usize, String> {
    let suffixed = [('K', 10), ('M', 20), ('G', 30)].map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = suffixed.into_iter().flatten().next().unwrap_or((text, 0));
    let size = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    size.ok_or_else(|| "expected a whole number of bytes, such as 4096 or 16M".to_owned())
}
