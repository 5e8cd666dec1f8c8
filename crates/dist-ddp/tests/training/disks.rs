//! Hosts that share no folder.

use std::path::{Path, PathBuf};

use dist_collectives::Communicator;
use dist_ddp::{Checkpoints, Strategy};
use dist_transport::testing::Simulation;

use crate::checkpoints::names_in;
use crate::common::*;

/// Runs a rank for each of `hosts`, with the folder that `disks` gives its host.
fn on_hosts<T: Send>(hosts: &[usize], disks: &[&PathBuf], rank: impl Fn(&mut Run, &Path) -> T + Sync) -> Vec<T> {
    Simulation::new(hosts.len()).hosts(hosts).run(|backend| {
        let comm = Communicator::new(backend);
        rank(&mut Run::new(&comm, under(Strategy::FullShard)).unwrap(), disks[hosts[comm.rank()]])
    })
}

fn save_at(step: u64) -> impl Fn(&mut Run, &Path) + Sync {
    move |run, folder| {
        run.load(folder).unwrap();
        run.train_to(step).unwrap();
        run.save(&mut Checkpoints::new(&run.comm, folder).keep_last(1)).unwrap();
    }
}

#[test]
fn training_resumes_with_a_host_and_its_disk_gone() -> Result {
    let parent = tempfile::tempdir()?;
    let [a, b, c, new] = ["a", "b", "c", "new"].map(|name| parent.path().join(name));
    // The second host and the fourth share a disk.
    on_hosts(&[0, 0, 1, 2, 3], &[&a, &b, &c, &b], save_at(2));
    assert!([&a, &b, &c].iter().all(|disk| names_in(disk) == ["000001-step-2"]));
    on_hosts(&[0, 1], &[&a, &b], save_at(3));
    std::fs::remove_dir_all(&a)?;
    // Rank 0 has an empty disk, and rank 1 an old checkpoint.
    let resumed = on_hosts(&[0, 1, 2, 2], &[&new, &c, &b], |run, folder| {
        run.load(folder).unwrap().unwrap();
        assert_eq!(run.ddp.steps(), 3);
        run.train_to(5).unwrap();
        run.save(&mut Checkpoints::new(&run.comm, folder).keep_last(1)).unwrap();
        run.ddp.weights().unwrap()
    });
    assert!([&new, &b, &c].iter().all(|disk| names_in(disk) == ["000003-step-5"]));
    let unbroken = on_hosts(&[0], &[&a], |run, _| run.train_to(5).map(|_| run.ddp.weights().unwrap()).unwrap());
    assert_close(&resumed[0], &unbroken[0], 1e-5, "resumed");
    Ok(())
}

#[test]
fn a_copy_that_is_damaged_on_one_disk_is_refused() -> Result {
    let parent = tempfile::tempdir()?;
    let [a, b] = ["a", "b"].map(|name| parent.path().join(name));
    on_hosts(&[0, 1], &[&a, &b], save_at(1));
    let file = b.join("000001-step-1/rank-0.safetensors");
    let mut bytes = std::fs::read(&file)?;
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&file, bytes)?;
    for error in on_hosts(&[0, 1], &[&a, &b], |run, folder| run.load(folder).unwrap_err().to_string()) {
        assert!(error.contains("b/000001-step-1/rank-0.safetensors: it was altered"), "{error}");
    }
    Ok(())
}

#[test]
fn an_address_is_not_taken_for_a_folder() {
    let error = on_hosts(&[0], &[&"gs://bucket/run".into()], |run, folder| run.load(folder).unwrap_err().to_string());
    assert!(error[0].contains("gs://bucket/run is neither a folder nor"), "{error:?}");
}
