//! From a SIGKILL to the survivors' next finished collective.
//!
//! Each kill takes a fresh job, whose ranks sum a buffer without pause. This process reads the clock and kills one.
//! The survivors regroup, sum again, and read the same clock. The last of them counts.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, SystemTime};

use dist_collectives::{Communicator, ReduceOp};
use dist_transport::{Config, Transport};

use crate::Result;
use crate::options::Options;

const BYTES: usize = 1 << 20;
/// Ranks whose benchmark has gone end after so many calls.
const MAX_CALLS: usize = 100_000;

pub(crate) fn measure(options: &Options, kills: u32) -> Result {
    let (ranks, transport) = (options.ranks as usize, Transport::from(options.transport));
    if ranks < 2 {
        return Err("--kills needs at least 2 ranks".into());
    }
    let times = (0..kills as usize).map(|kill| one_kill(ranks, transport, kill)).collect::<Result<Vec<_>>>()?;
    if !options.json {
        println!(
            "ranks: {ranks}, transport: {transport}; from a SIGKILL to the next finished allreduce of {BYTES} bytes"
        );
        println!("victim    kills  median, ms  worst, ms");
    }
    let of = |victim: usize| (victim.to_string(), Vec::from_iter(times.iter().copied().skip(victim).step_by(ranks)));
    for (victim, mut times) in (0..ranks.min(times.len())).map(of).chain([("any".to_owned(), times.clone())]) {
        times.sort_unstable();
        let kills = times.len();
        let [median, worst] = [kills / 2, kills - 1].map(|place| times[place].as_secs_f64() * 1e3);
        if options.json {
            let work = format!(r#""impl":"dist-{transport}","op":"recovery","ranks":{ranks},"victim":"{victim}""#);
            println!(r#"{{{work},"kills":{kills},"median_ms":{median:.3},"worst_ms":{worst:.3}}}"#);
        } else {
            println!("{victim:<8}{kills:>7}{median:>12.1}{worst:>11.1}");
        }
    }
    Ok(())
}

fn one_kill(ranks: usize, transport: Transport, kill: usize) -> Result<Duration> {
    let run_id = format!("bench-{}-{kill}", std::process::id());
    let mut job = (0..ranks).map(|rank| Rank::start(rank, ranks, transport, &run_id)).collect::<Result<Vec<_>>>()?;
    job.iter_mut().try_for_each(|rank| rank.next_time().map(drop))?;
    // The kills fall on all parts of a call.
    std::thread::sleep(Duration::from_micros(5000 + kill as u64 * 617 % 5000));
    let mut victim = job.remove(kill % ranks);
    let killed = now()?;
    victim.process.kill()?;
    let finished = job.iter_mut().map(Rank::next_time).collect::<Result<Vec<_>>>()?;
    let last = finished.into_iter().max().and_then(|last| last.checked_sub(killed));
    last.ok_or_else(|| "the ranks regrouped before the kill".into())
}

struct Rank {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Rank {
    fn start(rank: usize, ranks: usize, transport: Transport, run_id: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--as-rank", "--kills", "1"]).env("DIST_TRANSPORT", transport.to_string());
        let numbers = [("RANK", rank), ("WORLD_SIZE", ranks), ("LOCAL_WORLD_SIZE", ranks)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string()))).env("DIST_RUN_ID", run_id);
        let mut process = command.env_remove("MASTER_PORT").stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().ok_or("a rank has no output")?).lines();
        Ok(Self { process, output })
    }

    fn next_time(&mut self) -> Result<Duration> {
        Ok(Duration::from_micros(self.output.next().ok_or("a rank ended too soon")??.parse()?))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A rank's part. It prints the time after its first sum, and after the first one without the victim.
pub(crate) fn be_rank() -> Result {
    let comm = Communicator::new(dist_transport::connect(Config::from_env()?)?);
    let mut data = vec![0.0f32; BYTES / 4];
    let mut sum = |comm: &Communicator| {
        data.fill(1.0);
        comm.allreduce(&mut data, ReduceOp::Sum)
    };
    sum(&comm)?;
    println!("{}", now()?.as_micros());
    (0..MAX_CALLS).find_map(|_| sum(&comm).err()).ok_or("no rank was killed")?;
    let survivors = comm.regroup()?;
    sum(&survivors)?;
    let finished = now()?;
    if data.iter().any(|&sum| sum != (comm.world_size() - 1) as f32) {
        return Err("the survivors' sum is wrong".into());
    }
    // No rank ends, and so makes work for the others, before all have read the clock.
    survivors.barrier()?;
    survivors.leave();
    println!("{}", finished.as_micros());
    Ok(())
}

fn now() -> Result<Duration> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?)
}
