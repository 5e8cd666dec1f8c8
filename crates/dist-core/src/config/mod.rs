//! A rank's settings, and the one place that reads them from the environment.

mod host;
mod hostlist;
mod launcher;
mod pipe;
mod process;
mod slurm;
#[cfg(test)]
mod tests;
mod threads;
mod variables;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub use self::host::{is_loopback, join_address, parse_address, split_address};
pub use self::launcher::DEFAULT_PORT;
pub use self::pipe::{LauncherPipe, pipe_variables};
pub use self::threads::unsized_thread_pools;
pub use self::variables::{Variables, clean};
use crate::error::{Result, TransportError};

/// The most ranks that a job can have.
pub const MAX_RANKS: usize = 65_536;

/// Heartbeats in one heartbeat timeout.
pub const BEATS: u32 = 8;

/// The longest timeout, about 31 years. Adding it to the clock cannot overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(1_000_000_000);

/// The most bytes in a host name or a run id.
const MAX_NAME: usize = 1024;

/// What carries data between ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory between ranks that can have it, TCP between the others.
    #[default]
    Auto,
    /// Shared memory between all ranks. Start-up fails where that cannot be had.
    Shm,
    /// TCP between all ranks, also within a host.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        })
    }
}

/// Who this rank is, how it finds the others, and how long it waits for them.
///
/// Start from [`Config::from_env`], or from [`Config::default`], which is a world of one, and set fields:
///
/// ```
/// # use dist_core::config as dist_transport;
/// let mut config = dist_transport::Config::default();
/// (config.rank, config.world_size) = (1, 4);
/// (config.master_addr, config.master_port) = ("node0".into(), Some(29500));
/// assert!(config.validate().is_ok());
/// ```
///
/// All ranks must have the same `world_size`, `run_id`, `secret`, `encrypt`, `transport`, `heartbeat_timeout`,
/// `reproducible`, `min_ranks` and `elastic`, and either all or none a `timeline`. Start-up checks that.
#[derive(Clone, PartialEq, Eq)]
pub struct Config {
    /// This rank's number, from 0 (`RANK`).
    pub rank: usize,
    /// How many ranks the job has, at most 65,536 (`WORLD_SIZE`).
    pub world_size: usize,
    /// The name or IP address of rank 0's host (`MASTER_ADDR`). The default is `localhost`.
    pub master_addr: String,
    /// The port on which rank 0 waits for the others (`MASTER_PORT`). With `None`, the ranks must share a host,
    /// where they find each other by `run_id`.
    pub master_port: Option<u16>,
    /// The master's address and port are those of torchrun's key-value store, through which the ranks find rank 0
    /// (`TORCHELASTIC_USE_AGENT_STORE`).
    #[doc(hidden)]
    pub torchrun_store: bool,
    /// All ranks are on this host, so they listen on loopback only, whatever `master_addr` is. Set when the
    /// launcher's count of local ranks is the world size.
    #[doc(hidden)]
    pub single_host: bool,
    /// Names this attempt of this job (`DIST_RUN_ID`, and the launcher's own id). A rank with another one is refused.
    pub run_id: Option<String>,
    /// What carries data (`DIST_TRANSPORT`).
    pub transport: Transport,
    /// How long start-up or one call may take (`DIST_TIMEOUT`). The default is 30 minutes.
    pub timeout: Duration,
    /// How long a rank may be silent before it counts as lost (`DIST_HEARTBEAT_TIMEOUT`). The default is 30 seconds.
    pub heartbeat_timeout: Duration,
    /// A secret that every connection must prove it knows (`DIST_SECRET`). It is never sent, and `Debug` hides it. With
    /// `None`, a process gets in if it runs on a rank's host as the same user, or has the same `~/.dist-secret`.
    pub secret: Option<String>,
    /// Whether TCP connections are encrypted always, or never (`DIST_ENCRYPT`). By default, those that leave a host are.
    pub encrypt: Option<bool>,
    /// The network interface, by name or by one of its addresses, on which other ranks reach this one
    /// (`DIST_INTERFACE`). The default is the one that reaches the master.
    pub interface: Option<String>,
    /// The file to which the job writes a timeline of its calls (`DIST_TIMELINE`).
    pub timeline: Option<PathBuf>,
    /// Reductions give the same bits whatever the hosts and transports are (`DIST_REPRODUCIBLE`).
    pub reproducible: bool,
    /// Whether large pieces travel by reference within a host wherever they can, or never (`DIST_SINGLE_COPY`). By
    /// default a rank times both ways, and takes the faster.
    pub single_copy: Option<bool>,
    /// The fewest ranks that `regroup` gives (`DIST_MIN_RANKS`). A launcher sets it for a
    /// job that is meant to survive the loss of ranks. With this or `elastic`, a world of one that has a `master_port`
    /// listens there for processes that want to join.
    pub min_ranks: Option<usize>,
    /// Lost ranks are replaced, so with too few left, `regroup` waits for new ones (`DIST_ELASTIC`).
    pub elastic: bool,
    /// Joins the running job that is at one of these addresses, each `host:port` (`DIST_JOIN`, with commas between).
    /// `rank` and `world_size` are then ignored.
    pub join: Vec<String>,
    /// The pipe on which the launcher wants to hear whom this rank blames for a failure (`DIST_REPORT_FD`).
    #[doc(hidden)]
    pub report_fd: Option<LauncherPipe>,
    /// The pipe on which the launcher says which ranks have ended (`DIST_EXITS_FD`).
    #[doc(hidden)]
    pub exits_fd: Option<LauncherPipe>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rank: 0,
            world_size: 1,
            master_addr: "localhost".to_owned(),
            master_port: None,
            torchrun_store: false,
            single_host: false,
            run_id: None,
            transport: Transport::Auto,
            timeout: Duration::from_secs(1800),
            heartbeat_timeout: Duration::from_secs(30),
            secret: None,
            encrypt: None,
            interface: None,
            timeline: None,
            reproducible: false,
            single_copy: None,
            min_ranks: None,
            elastic: false,
            join: Vec::new(),
            report_fd: None,
            exits_fd: None,
        }
    }
}

impl Config {
    /// Reads the variables of `distrun`, `torchrun`, `mpirun`, `mpiexec`, `srun` or a Kubernetes indexed job, and
    /// the `DIST_` settings. With no launcher's variables, the result is a world of one.
    ///
    /// # Errors
    ///
    /// [`TransportError::InvalidSetting`] names a variable that is malformed, or missing beside those that are set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&Variables::of_process())
    }

    /// Reads only the `DIST_` settings, for a launcher, which is not a rank of whatever started it.
    #[doc(hidden)]
    pub fn settings_from_env() -> Result<Self> {
        Self::settings(&Variables::of_process())
    }

    fn from_variables(variables: &Variables<'_>) -> Result<Self> {
        let mut config = Self::settings(variables)?;
        let addresses = variables.text("DIST_JOIN")?;
        config.join = addresses.iter().flat_map(|list| list.split(',')).map(|one| clean(one).to_owned()).collect();
        config.join.retain(|address| !address.is_empty());
        launcher::read(variables, &mut config)?;
        config.validate().map(|()| config)
    }

    fn settings(variables: &Variables<'_>) -> Result<Self> {
        let defaults = Self::default();
        let config = Self {
            transport: variables.transport("DIST_TRANSPORT")?.unwrap_or(defaults.transport),
            timeout: variables.seconds("DIST_TIMEOUT")?.unwrap_or(defaults.timeout),
            heartbeat_timeout: variables.seconds("DIST_HEARTBEAT_TIMEOUT")?.unwrap_or(defaults.heartbeat_timeout),
            secret: variables.value("DIST_SECRET")?,
            encrypt: variables.switch("DIST_ENCRYPT")?,
            interface: variables.text("DIST_INTERFACE")?,
            timeline: variables.file("DIST_TIMELINE")?,
            reproducible: variables.switch("DIST_REPRODUCIBLE")?.unwrap_or(defaults.reproducible),
            single_copy: variables.switch("DIST_SINGLE_COPY")?,
            report_fd: LauncherPipe::read(variables, "DIST_REPORT")?,
            exits_fd: LauncherPipe::read(variables, "DIST_EXITS")?,
            min_ranks: variables.number("DIST_MIN_RANKS", 1..=MAX_RANKS)?,
            elastic: variables.switch("DIST_ELASTIC")?.unwrap_or(defaults.elastic),
            ..defaults
        };
        config.validate().map(|()| config)
    }

    /// Checks what can be checked without the other ranks. Starting a job does this first.
    ///
    /// # Errors
    ///
    /// [`TransportError::InvalidWorldSize`], [`TransportError::InvalidRank`], or [`TransportError::InvalidSetting`]
    /// with the name of the field's variable.
    pub fn validate(&self) -> Result<()> {
        self.validate_local()?;
        self.join.iter().try_for_each(|address| split_address("DIST_JOIN", address).map(drop))?;
        if self.stays_alone() || !self.join.is_empty() { Ok(()) } else { self.validate_master() }
    }

    /// Whether this is a world of one that no process can join, and so needs no socket.
    #[doc(hidden)]
    pub fn stays_alone(&self) -> bool {
        self.world_size == 1 && self.join.is_empty() && !(self.is_meant_to_change() && self.master_port.is_some())
    }

    fn is_meant_to_change(&self) -> bool {
        self.min_ranks.is_some() || self.elastic
    }

    /// Checks all but how to find the master.
    #[doc(hidden)]
    pub fn validate_local(&self) -> Result<()> {
        let Self { rank, world_size, .. } = *self;
        if !(1..=MAX_RANKS).contains(&world_size) {
            return Err(TransportError::InvalidWorldSize { world_size, max: MAX_RANKS });
        }
        if rank >= world_size {
            return Err(TransportError::InvalidRank { rank, world_size });
        }
        for (name, timeout) in [("DIST_TIMEOUT", self.timeout), ("DIST_HEARTBEAT_TIMEOUT", self.heartbeat_timeout)] {
            if timeout.is_zero() || timeout > MAX_TIMEOUT {
                let most = MAX_TIMEOUT.as_secs();
                return Err(invalid(name, format!("must be above 0 and at most {most} seconds, not {timeout:?}")));
            }
        }
        if let Some(least) = self.min_ranks.filter(|least| !(1..=MAX_RANKS).contains(least)) {
            return Err(invalid("DIST_MIN_RANKS", format!("must be from 1 to {MAX_RANKS}, not {least}")));
        }
        if self.secret.as_deref() == Some("") {
            return Err(invalid("DIST_SECRET", "is empty; give it a value, or unset it to use the key file"));
        }
        if self.run_id.as_ref().is_some_and(|id| id.len() > MAX_NAME) {
            return Err(invalid("DIST_RUN_ID", format!("is longer than {MAX_NAME} bytes")));
        }
        Ok(())
    }

    fn validate_master(&self) -> Result<()> {
        if !host::is_valid(self.master_host()) {
            let reason = format!("expected a host name or an IP address, without a port, not {:?}", self.master_addr);
            return Err(invalid("MASTER_ADDR", reason));
        }
        match self.master_port {
            Some(0) => Err(invalid("MASTER_PORT", "must be from 1 to 65535, not 0")),
            None if self.run_id.is_none() || self.torchrun_store => Err(invalid(
                "MASTER_PORT",
                "is not set; give all ranks the same port, one that is free on rank 0's host",
            )),
            _ => Ok(()),
        }
    }

    /// Sets the master's address and port from `host:port`, or `[ipv6]:port`.
    #[doc(hidden)]
    pub fn set_master(&mut self, address: &str) -> Result<()> {
        let (host, port) = split_address("master_addr", address)?;
        (self.master_addr, self.master_port) = (host.to_owned(), Some(port));
        Ok(())
    }

    /// The master's name or address, in its usual spelling.
    #[doc(hidden)]
    pub fn master_host(&self) -> &str {
        host::canonical(&self.master_addr)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .field("master_addr", &self.master_addr)
            .field("master_port", &self.master_port)
            .field("torchrun_store", &self.torchrun_store)
            .field("single_host", &self.single_host)
            .field("run_id", &self.run_id)
            .field("transport", &self.transport)
            .field("timeout", &self.timeout)
            .field("heartbeat_timeout", &self.heartbeat_timeout)
            .field("secret", &self.secret.as_ref().map(|_| "hidden"))
            .field("encrypt", &self.encrypt)
            .field("interface", &self.interface)
            .field("timeline", &self.timeline)
            .field("reproducible", &self.reproducible)
            .field("single_copy", &self.single_copy)
            .field("min_ranks", &self.min_ranks)
            .field("elastic", &self.elastic)
            .field("join", &self.join)
            .finish()
    }
}

/// The error for a setting that cannot be used.
pub fn invalid(name: &str, reason: impl Into<String>) -> TransportError {
    TransportError::InvalidSetting { name: name.to_owned(), reason: reason.into() }
}
