//! Starting the ranks, and killing those that `--kill` names.
//!
//! A doomed rank tells the launcher its process id when its step begins. The launcher sends it SIGKILL, which strikes
//! wherever the rank has got to by then.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use dist::ddp::candle::Ddp;
use rustix::process::{Pid, Signal, kill_process};

use crate::args::{Args, Kill};

/// Runs this program on `ranks` processes, under the code of `distrun`.
pub(crate) fn launch(ranks: usize, args: &Args) -> Result<ExitCode> {
    for Kill { rank, step } in &args.kill {
        ensure!(*rank < ranks, "--kill {rank}@{step}: there is no rank {rank} among {ranks}");
        ensure!(*step <= args.steps, "--kill {rank}@{step}: the training ends after {} steps", args.steps);
    }
    let mut line = ["--raw", "--quiet", "-n", &ranks.to_string()].map(OsString::from).to_vec();
    if args.elastic || !args.kill.is_empty() {
        line.extend(["--min-ranks", "1"].into_iter().chain(args.elastic.then_some("--elastic")).map(Into::into));
    }
    line.extend([std::env::current_exe()?.into(), "--as-rank".into()]);

    // Only this user can reach a socket in that folder.
    let folder = (!args.kill.is_empty()).then(tempfile::tempdir).transpose()?;
    if let Some(socket) = folder.as_ref().map(|folder| folder.path().join("killer")) {
        let listener = UnixListener::bind(&socket).context("cannot listen for the ranks to kill")?;
        std::thread::spawn(move || {
            for mut victim in listener.incoming().flatten() {
                kill(&mut victim).unwrap_or_else(|error| eprintln!("error: cannot kill a rank: {error}"));
                // It must not take the end of this stream for a pardon before the signal has struck.
                let _ = victim.read(&mut [0]);
            }
        });
        line.extend(["--killer".into(), socket.into()]);
    }
    Ok(dist_launch::run(line.into_iter().chain(std::env::args_os().skip(1))))
}

fn kill(victim: &mut UnixStream) -> Result<()> {
    let mut id = [0; 4];
    victim.read_exact(&mut id)?;
    Ok(kill_process(Pid::from_raw(i32::from_le_bytes(id)).context("it sent no process id")?, Signal::KILL)?)
}

/// This rank's part in `--kill`, during one step.
pub(crate) struct Fate(Option<UnixStream>);

impl Fate {
    pub(crate) fn at_start_of_step(ddp: &mut Ddp, args: &Args) -> Result<Self> {
        let steps = ddp.steps();
        let victims: Vec<_> = args.kill.iter().filter(|kill| kill.step == steps).map(|kill| kill.rank).collect();
        let Some(killer) = args.killer.as_ref().filter(|_| !victims.is_empty()) else { return Ok(Self(None)) };
        // A slower rank may not have begun to train yet, and could not survive a loss before that.
        ddp.barrier()?;
        let mut stream = victims.contains(&ddp.comm().job_rank()).then(|| UnixStream::connect(killer)).transpose()?;
        stream.iter_mut().try_for_each(|stream| stream.write_all(&std::process::id().to_le_bytes()))?;
        Ok(Self(stream))
    }

    /// Keeps a doomed rank from outliving its step on a busy machine.
    pub(crate) fn meet(self) -> Result<()> {
        let Some(mut stream) = self.0 else { return Ok(()) };
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60)))?;
        let _ = stream.read(&mut [0]);
        bail!("the launcher has not killed this rank")
    }
}
