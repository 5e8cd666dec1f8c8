//! Starting this program again as the ranks of a job, on GPUs or on the doubles.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

const DOUBLE_GPUS: usize = 3;
/// For all jobs together, so that the program ends within ten minutes.
const TIME_LIMIT: Duration = Duration::from_secs(590);
pub(crate) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

pub(crate) struct Machine {
    pub gpus: usize,
    double: Option<PathBuf>,
    deadline: Instant,
}

/// A variable for one rank, or with `None` for all. See [`Machine::fill_in`] for what its value may hold.
pub(crate) type Setting = (Option<usize>, &'static str, &'static str);

/// How a rank ended, if it did in time, and what it printed.
pub(crate) type Ending = (Option<ExitStatus>, String);

impl Machine {
    pub(crate) fn find(double: Option<PathBuf>) -> Result<Self, String> {
        let deadline = Instant::now() + TIME_LIMIT;
        let Some(double) = double else {
            return Ok(Self { gpus: dist_nccl::gpu_count().map_err(|error| error.to_string())?, double, deadline });
        };
        let double = double.canonicalize().map_err(|error| format!("{}: {error}", double.display()))?;
        Ok(Self { gpus: DOUBLE_GPUS, double: Some(double), deadline })
    }

    pub(crate) fn is_double(&self) -> bool {
        self.double.is_some()
    }

    /// The ranks are killed after `limit`, or when the program's time is up.
    pub(crate) fn run(
        &self,
        ranks: usize,
        args: &[&str],
        settings: &[Setting],
        limit: Option<Duration>,
    ) -> Result<Vec<Ending>, String> {
        if Instant::now() >= self.deadline {
            return Err("the ten minutes are over: run the rest by `suite FILTER`, or `bench`".into());
        }
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("dist-gpu-check-{}-{}", process::id(), JOBS.fetch_add(1, Relaxed));
        let folder = env::temp_dir().join(&name);
        fs::create_dir(&folder).map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
        let run = || {
            self.install_double(&folder)?;
            let start = |rank| {
                let log = File::create(folder.join(format!("rank-{rank}.log")))?;
                let mut command = self.command(&folder)?;
                command.args(args).stdout(log.try_clone()?).stderr(log).env("DIST_RUN_ID", &name);
                let numbers =
                    [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks), ("LOCAL_WORLD_SIZE", ranks)];
                command.envs(numbers.map(|(name, number)| (name, number.to_string())));
                for (_, name, value) in settings.iter().filter(|setting| setting.0.is_none_or(|only| only == rank)) {
                    command.env(name, self.fill_in(value, &folder));
                }
                command.spawn().map(Rank)
            };
            let (began, started) = (Instant::now(), (0..ranks).map(start).collect::<io::Result<Vec<_>>>()?);
            let deadline = limit.map_or(self.deadline, |limit| self.deadline.min(began + limit));
            let end = |(rank, mut running): (usize, Rank)| {
                while running.0.try_wait()?.is_none() && Instant::now() < deadline {
                    thread::sleep(Duration::from_millis(5));
                }
                let printed = fs::read(folder.join(format!("rank-{rank}.log")))?;
                Ok((running.0.try_wait()?, String::from_utf8_lossy(&printed).into_owned()))
            };
            started.into_iter().enumerate().map(end).collect::<io::Result<_>>()
        };
        let endings = run().map_err(|error| format!("cannot run a job: {error}"));
        let _ = fs::remove_dir_all(folder);
        endings
    }

    /// `{}` is the job's folder, `{gpus}` the number of GPUs, and `{0}` to `{2}` are their names. `{short}` is few seconds,
    /// but enough to start a job and NCCL on a busy machine.
    fn fill_in(&self, value: &str, folder: &Path) -> String {
        let visible = env::var(VISIBLE).ok().filter(|_| !self.is_double()).unwrap_or_else(|| "0,1,2".into());
        let value = value.replace("{short}", if self.is_double() { "8" } else { "30" });
        let value = value.replace("{gpus}", &self.gpus.to_string()).replace("{}", &folder.to_string_lossy());
        visible.split(',').enumerate().fold(value, |value, (at, name)| value.replace(&format!("{{{at}}}"), name))
    }

    /// Lays the folder out as a system with both libraries, a Python with NCCL's wheel, and a system with only a driver.
    fn install_double(&self, folder: &Path) -> io::Result<()> {
        let Some(double) = &self.double else { return Ok(()) };
        let wheel = "python/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2";
        // With candle, the program is linked to the runtime too.
        ["libcuda.so", "libcudart.so", "libnccl.so.2", "driver/libcuda.so.1", wheel].into_iter().try_for_each(|name| {
            let link = folder.join(name);
            fs::create_dir_all(link.parent().unwrap_or(folder)).and_then(|()| symlink(double, link))
        })
    }

    fn command(&self, folder: &Path) -> io::Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        if self.is_double() {
            // Nothing of this machine's may stand in for a library that a case takes away.
            command.env_clear().env("LD_LIBRARY_PATH", folder).env("DOUBLE_FOLDER", folder);
        }
        command.env_remove("MASTER_ADDR").env_remove("MASTER_PORT").env_remove("DIST_NCCL").env("DIST_TIMEOUT", "120");
        Ok(command)
    }
}

struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Fails with what all ranks printed, unless all but the one that `dies` succeeded, and one printed `words`.
pub(crate) fn judge(endings: &[Ending], dies: Option<usize>, words: &str) -> Result<(), String> {
    let as_planned = |(rank, (status, _)): (usize, &Ending)| {
        status.is_some_and(|status| if dies == Some(rank) { status.code().is_none() } else { status.success() })
    };
    if endings.iter().enumerate().all(as_planned) && endings.iter().any(|(_, printed)| printed.contains(words)) {
        return Ok(());
    }
    let tell = |(rank, (status, printed)): (usize, &Ending)| {
        format!("rank {rank}: {}\n{printed}", status.map_or("still ran at the deadline".into(), |s| s.to_string()))
    };
    Err(endings.iter().enumerate().map(tell).collect())
}
