//! Checkpoints under kills, full disks and damaged files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use dist_collectives::Communicator;
use dist_ddp::{Buffer, Checkpoints, DdpError, HostBuffer, Options, Parameter, Replica, Sampler, Strategy};
use dist_transport::testing::Processes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::checkpoints::{names_in, sample_of_version_1};
use crate::common::*;

/// Loads a copy of the sample in which `file` has been changed.
fn load_changed(ranks: usize, file: &str, change: impl FnOnce(&Path) -> Result) -> Result<Vec<dist_ddp::Result<()>>> {
    let (folder, before) = (tempfile::tempdir()?, Alone::after(0)?);
    let copy = folder.path().join("000001-step-3");
    fs::create_dir(&copy)?;
    for name in names_in(&sample_of_version_1()) {
        fs::write(copy.join(&name), fs::read(sample_of_version_1().join(&name))?)?;
    }
    change(&copy.join(file))?;
    Ok(on_ranks(ranks, |comm| {
        let mut run = Run::new(comm, under(Strategy::FullShard))?;
        let loaded = run.ddp.load::<Sampler>(&mut Checkpoints::new(comm, folder.path()), &mut run.optimizer);
        if loaded.is_err() {
            assert_close(&run.ddp.weights()?, &before, 0.0, file);
        }
        Ok(loaded.map(|state| assert!(state.is_some())))
    }))
}

fn edit(change: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&Path) -> Result {
    |path| {
        let mut bytes = fs::read(path)?;
        change(&mut bytes);
        Ok(fs::write(path, bytes)?)
    }
}

fn replace(old: &str, new: &str) -> impl FnOnce(&Path) -> Result {
    move |path| Ok(fs::write(path, fs::read_to_string(path)?.replace(old, new))?)
}

#[test]
fn a_cut_altered_or_missing_file_is_refused_by_name_on_every_rank_and_nothing_changes() -> Result {
    let (shard, manifest) = ("rank-1.safetensors", "manifest.json");
    let cases = [
        (load_changed(3, shard, edit(|bytes| bytes.truncate(100)))?, "rank-1.safetensors: it has 100 bytes"),
        (load_changed(3, shard, edit(|bytes| *bytes.last_mut().unwrap() ^= 1))?, "rank-1.safetensors: it was altered"),
        (load_changed(1, shard, edit(|bytes| bytes[3] = 0xff))?, "rank-1.safetensors: it was altered"),
        (load_changed(3, shard, |path| Ok(fs::remove_file(path)?))?, "rank-1.safetensors: No such file"),
        (load_changed(3, manifest, edit(|bytes| bytes.truncate(200)))?, "manifest.json: it was cut off"),
        (load_changed(3, manifest, |path| Ok(fs::remove_file(path)?))?, "manifest.json: No such file"),
        (load_changed(3, manifest, replace(r#""steps": 3"#, r#""steps": 4"#))?, "manifest.json: it was altered"),
        (load_changed(3, manifest, replace(r#""version": 1"#, r#""version": 3"#))?, "has version 3"),
    ];
    for (outcomes, expected) in cases {
        assert!(outcomes.iter().any(|outcome| matches!(outcome, Err(DdpError::BadCheckpoint { .. }))));
        outcomes.into_iter().for_each(|outcome| assert_says(outcome, expected));
    }
    Ok(load_changed(1, manifest, replace("\n", "\r\n"))?.remove(0)?)
}

#[test]
fn a_manifest_with_a_right_checksum_and_wrong_contents_is_refused() -> Result {
    let forge = |change: fn(&mut serde_json::Value)| {
        move |path: &Path| -> Result {
            let mut manifest = serde_json::from_slice::<serde_json::Value>(&fs::read(path)?)?["checkpoint"].take();
            change(&mut manifest);
            let rest = format!("{manifest}}}");
            let first_line = format!(r#"{{"version": 1, "crc32": {}, "checkpoint":"#, crc32fast::hash(rest.as_bytes()));
            Ok(fs::write(path, format!("{first_line}\n{rest}"))?)
        }
    };
    let load = |change| load_changed(1, "manifest.json", forge(change)).map(|mut outcomes| outcomes.remove(0));
    load(|_| ())??;
    assert_says(load(|m| m["shards"][1]["starts"]["model/a.bias"] = 1.into())?, "do not add up to `model/a.bias`");
    assert_says(load(|m| m["shards"][1]["starts"]["model/a.bias"] = u64::MAX.into())?, "does not fit the manifest");
    assert_says(load(|m| m["contents"]["tensors"]["model/a.bias"]["dtype"] = "F64".into())?, "does not fit");
    assert_says(load(|m| m["contents"]["tensors"]["model/a.bias"]["shape"][0] = u64::MAX.into())?, "does not fit");
    let outside = |m: &mut serde_json::Value| {
        m["shards"][1]["boxes"] = serde_json::json!({"model/a.bias": {"offset": [1], "shape": [u64::MAX]}})
    };
    assert_says(load(outside)?, "does not fit the manifest");
    Ok(())
}

/// A model whose every weight is the number of steps taken, so that a torn checkpoint would show.
struct Counter {
    replica: Replica<HostBuffer>,
    weights: HostBuffer,
}

impl Counter {
    const LEN: usize = 50_000;

    fn new(comm: &Communicator) -> Result<Self> {
        let weights = HostBuffer::from(vec![0f32; Self::LEN]);
        let parameters = vec![Parameter::new("w", &[Self::LEN], weights.clone())];
        Ok(Self { replica: Replica::new(comm, parameters, Options::default())?, weights })
    }

    fn step_and_save(&mut self, checkpoints: &mut Checkpoints) -> dist_ddp::Result<()> {
        self.replica.accumulate(vec![Some(vec![self.replica.loss_scale(1) as f32; Self::LEN].into())], 0.0, 1)?;
        self.replica.finish_step(1.0, |_, updates| updates[0].values.add_scaled(1.0, &updates[0].gradient))?;
        self.replica.save(checkpoints, &[], &())
    }

    /// The step of the newest checkpoint, which must be whole.
    fn load(&mut self, checkpoints: &mut Checkpoints) -> Result<u64> {
        self.replica.load::<()>(checkpoints, &mut [])?;
        assert!(self.weights.to_vec::<f32>()?.iter().all(|weight| *weight == self.replica.steps() as f32));
        Ok(self.replica.steps())
    }
}

#[test]
fn after_a_kill_at_any_moment_the_last_complete_checkpoint_loads() -> Result {
    const FOLDER: &str = "SAVE_UNTIL_KILLED";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let deadline = Instant::now() + Duration::from_secs(60);
        on_ranks(2, |comm| {
            let (mut counter, mut checkpoints) = (Counter::new(comm)?, Checkpoints::new(comm, &folder).keep_last(1));
            counter.load(&mut checkpoints)?;
            while Instant::now() < deadline {
                counter.step_and_save(&mut checkpoints)?;
            }
            Ok(())
        });
        return Ok(());
    }

    let (folder, mut newest) = (tempfile::tempdir()?, 0);
    let serial = || names_in(folder.path()).iter().filter(|name| !name.ends_with(".partial")).max().cloned();
    for round in 0..25 {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--exact", std::thread::current().name().unwrap()]).env(FOLDER, folder.path());
        let (before, mut job) = (serial(), command.stdout(Stdio::null()).spawn()?);
        while serial() <= before {
            assert!(job.try_wait()?.is_none(), "the job ended by itself");
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(round * 370));
        job.kill()?;
        job.wait()?;
        let step = on_ranks(3, |comm| Counter::new(comm)?.load(&mut Checkpoints::new(comm, folder.path())))[0];
        assert!(step > newest, "step {step} after step {newest}");
        newest = step;
    }
    on_ranks(1, |comm| Ok(Counter::new(comm)?.step_and_save(&mut Checkpoints::new(comm, folder.path()).keep_last(1))?));
    assert_eq!(names_in(folder.path()).len(), 1, "what the killed jobs left is still there");
    Ok(())
}

#[test]
fn when_one_rank_runs_out_of_room_all_hear_of_it_and_the_last_checkpoint_stays() {
    let run = |comm: &Communicator| -> Result {
        let own = tempfile::tempdir()?;
        let folder = PathBuf::from(&comm.all_gather_values(&own.path().to_str().unwrap().to_owned())?[0]);
        // With this signal handled, a write beyond the limit fails as one to a full disk does.
        signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
        let (mut counter, room) = (Counter::new(comm)?, getrlimit(Resource::Fsize));
        for (in_background, saved) in [(false, 1), (true, 2)] {
            let mut checkpoints = Checkpoints::new(comm, &folder).keep_last(1).in_background(in_background);
            counter.step_and_save(&mut checkpoints).and_then(|()| checkpoints.wait())?;
            if comm.rank() == 1 {
                setrlimit(Resource::Fsize, Rlimit { current: Some(60_000), ..room })?;
            }
            let failed = counter.step_and_save(&mut checkpoints).and_then(|()| checkpoints.wait());
            setrlimit(Resource::Fsize, room)?;
            assert_says(failed, "rank-1.safetensors: File too large");
            assert_eq!(counter.load(&mut checkpoints)?, saved);
            assert_eq!(names_in(&folder), [format!("00000{saved}-step-{saved}")]);
            comm.barrier()?;
        }
        Ok(())
    };
    for outcome in Processes::new(2).run(|backend| format!("{:?}", run(&Communicator::new(backend)))) {
        assert_eq!(outcome.unwrap(), "Ok(())");
    }
}
