//! Checkpoints touch only what is theirs, and never pass for what they are not.

use std::fs;
use std::os::unix::fs::symlink;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use candle_core::Device;
use dist_collectives::Communicator;
use dist_ddp::{Checkpoints, DdpError, Options, export_weights};
use dist_transport::testing::{Processes, RankFailure};
use rustix::process::{Pid, Signal, kill_process};

use crate::checkpoints::names_in;
use crate::common::*;

fn save_once(folder: &Path) -> dist_ddp::Result<()> {
    on_ranks(2, |comm| Ok(Run::new(comm, Options::default())?.save(&mut Checkpoints::new(comm, folder)))).remove(0)
}

#[test]
fn only_what_was_saved_here_is_deleted_or_resumed_from() -> Result {
    let (folder, elsewhere) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let at = |name: &str| folder.path().join(name);
    let theirs = ["20261225-step-500", "261225-step-5", "000001-step-9.partial", "000002-step-1.notes.partial"];
    for name in theirs {
        fs::create_dir(at(name))?;
        fs::write(at(name).join("notes.txt"), "mine")?;
    }
    save_once(elsewhere.path())?;
    on_ranks(2, |comm| {
        let (mut run, mut checkpoints) =
            (Run::new(comm, Options::default())?, Checkpoints::new(comm, folder.path()).keep_last(1));
        assert_eq!(run.load(folder.path())?, None);
        for step in 1..=3 {
            run.train_to(step)?;
            run.save(&mut checkpoints)?;
            if (step, comm.rank()) == (1, 0) {
                fs::write(at("000001-step-1/model.safetensors"), "exported")?;
                fs::rename(elsewhere.path().join("000001-step-0"), at("20270101-step-0"))?;
                symlink(at("20270101-step-0"), at("000000-step-0"))?;
            }
        }
        run.load(folder.path())?.unwrap();
        assert_eq!(run.ddp.steps(), 3);
        Ok(())
    });
    theirs.iter().for_each(|name| assert_eq!(names_in(&at(name)), ["notes.txt"]));
    assert_eq!(names_in(&at("000001-step-1")), ["model.safetensors"]);
    assert_eq!(names_in(&at("000000-step-0")).len(), 3);
    assert!(!at("000002-step-2").exists() && at("000003-step-3").exists());
    Ok(())
}

#[test]
fn a_path_that_cannot_be_a_new_folder_is_never_nothing_to_resume() -> Result {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    symlink(at("unmounted"), at("link"))?;
    fs::write(at("file"), "")?;
    fs::create_dir(at("linked"))?;
    symlink(at("unmounted"), at("linked/000004-step-40"))?;
    save_once(&at("renamed"))?;
    fs::rename(at("renamed/000001-step-0"), at("renamed/best"))?;
    let cases = [
        (at("link"), "link: it is a link to something that does not exist"),
        (at("link/"), "link: it is a link"),
        (at("link/run/1"), "link: it is a link"),
        ("".into(), "is empty"),
        (at("file"), "Not a directory"),
        (at("linked"), "000004-step-40/manifest.json"),
        (at("renamed"), "`best` has been renamed"),
    ];
    on_ranks(2, |comm| {
        let mut run = Run::new(comm, Options::default())?;
        cases.iter().for_each(|(path, expected)| assert_says(run.load(path), expected));
        cases[..5]
            .iter()
            .for_each(|(path, expected)| assert_says(run.save(&mut Checkpoints::new(comm, path)), expected));
        Ok(())
    });
    Ok(())
}

#[test]
fn an_export_waits_for_the_save_in_the_background_and_says_what_it_is() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(2, |comm| {
        let (mut run, file) = (Run::new(comm, Options::default())?, folder.path().join("model.safetensors"));
        let mut checkpoints = Checkpoints::new(comm, folder.path().join("run")).in_background(true);
        for step in 1..=3 {
            run.train_to(step)?;
            let weights = run.ddp.weights()?;
            run.save(&mut checkpoints)?;
            export_weights(folder.path().join("./run/"), &file)?;
            assert_close(&candle_core::safetensors::load(&file, &Device::Cpu)?, &weights, 0.0, step);
        }
        assert!(String::from_utf8_lossy(&fs::read(&file)?).contains(r#""__metadata__":{"format":"pt"}"#));
        Ok(checkpoints.wait()?)
    });
    Ok(())
}

#[test]
fn a_last_save_that_fails_in_the_background_fails_the_export_and_the_process() -> Result {
    let folder = tempfile::NamedTempFile::new()?;
    on_ranks(2, |comm| {
        let (mut run, mut checkpoints) =
            (Run::new(comm, Options::default())?, Checkpoints::new(comm, folder.path()).in_background(true));
        run.save(&mut checkpoints)?;
        assert_says(export_weights(folder.path(), "nowhere"), "its last save has failed");
        let panic = catch_unwind(AssertUnwindSafe(|| drop(checkpoints))).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("lost its last checkpoint"));
        Ok(())
    });
    Ok(())
}

struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_second_job_is_refused_but_not_by_one_that_is_dead_or_frozen() -> Result {
    const FOLDER: &str = "SAVE_AND_STAY";
    if let Some(folder) = std::env::var_os(FOLDER) {
        on_ranks(1, |comm| {
            let mut run = Run::new(comm, Options::default())?;
            run.save(&mut Checkpoints::new(comm, &folder))?;
            std::thread::sleep(Duration::from_secs(120));
            Ok(())
        });
        return Ok(());
    }
    for signal in [Signal::KILL, Signal::STOP] {
        let (folder, deadline) = (tempfile::tempdir()?, Instant::now() + Duration::from_secs(60));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--exact", std::thread::current().name().unwrap()]).env(FOLDER, folder.path());
        let first = Job(command.stdout(Stdio::null()).spawn()?);
        while !folder.path().join("000001-step-0").exists() {
            assert!(Instant::now() < deadline, "the first job has not saved");
            std::thread::sleep(Duration::from_millis(5));
        }
        assert!(matches!(save_once(folder.path()), Err(DdpError::FolderInUse { .. })));
        assert!(on_ranks(1, |comm| Ok(Run::new(comm, Options::default())?.load(folder.path())?.is_some()))[0]);
        kill_process(Pid::from_child(&first.0), signal)?;
        save_once(folder.path())?;
        assert_eq!(fs::read_dir(folder.path())?.count(), 2, "only the checkpoints stay");
    }
    Ok(())
}

#[test]
fn two_models_of_a_job_share_a_folder_and_two_of_its_groups_do_not() -> Result {
    let folder = tempfile::tempdir()?;
    let refusals = on_ranks(2, |comm| {
        let [mut first, mut second] = [Run::new(comm, Options::default())?, Run::new(comm, Options::default())?];
        let mut both = [(); 2].map(|()| Checkpoints::new(comm, folder.path()).in_background(true));
        for _ in 0..5 {
            first.save(&mut both[0])?;
            second.save(&mut both[1])?;
        }
        both.iter_mut().try_for_each(Checkpoints::wait)?;
        drop(second);
        let alone = comm.split(comm.rank(), 0)?;
        let saved = Run::new(&alone, Options::default())?.save(&mut Checkpoints::new(&alone, folder.path()));
        comm.barrier()?;
        Ok(saved.map_err(|error| matches!(error, DdpError::FolderInUse { .. })))
    });
    assert_eq!((refusals, fs::read_dir(folder.path())?.count()), (vec![Ok(()), Err(true)], 11));
    Ok(())
}

/// Each rank calls `process::exit(0)` just after it has begun a save. Gives how they ended.
fn exit_while_saving(place: &Path) -> Vec<Option<i32>> {
    let ranks = Processes::new(2).env("PLACE", place).run(|backend| {
        let comm = Communicator::new(backend);
        let mut checkpoints = Checkpoints::new(&comm, std::env::var_os("PLACE").unwrap()).in_background(true);
        let mut run = Run::new(&comm, Options::default()).unwrap();
        run.save(&mut checkpoints).unwrap();
        std::process::exit(0)
    });
    let status = |rank| if let Err(RankFailure::Exited(status)) = rank { status.code() } else { None };
    ranks.into_iter().map(status).collect()
}

#[test]
fn an_exit_waits_for_the_save_in_the_background() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("exit-{}", std::process::id()));
    assert_eq!(exit_while_saving(&folder), [Some(0); 2]);
    assert!(on_ranks(1, |comm| Ok(Run::new(comm, Options::default())?.load(&folder)?.is_some()))[0]);
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn an_exit_fails_if_that_save_does() {
    assert_eq!(exit_while_saving("/dev/null/checkpoints".as_ref()), [Some(1); 2]);
}
