//! Whom `distrun` names when a rank that is still there has failed a call, and who may speak for a rank.

use std::process::Command;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use dist::ddp::{Checkpoints, HostBuffer, Options, Parameter, Replica};
use dist::{Communicator, RpcAgent};

use crate::process::{distrun, ranks_run};

fn summary_names(rank: usize, of: usize, seen: &str) {
    let output = distrun(&[], &format!("-n {of} --grace-period 1"), "").finish(false);
    let summary = output.split_once("distrun: ").unwrap().1;
    assert!(
        summary.starts_with(&format!("the job failed because of rank {rank} ")) && summary.contains(seen),
        "{output}"
    );
}

#[test]
fn the_only_rank_that_cannot_write_its_checkpoint_is_named_though_it_exits_last() {
    ranks_run(|backend| {
        let (comm, run) = (Communicator::new(backend), std::env::var("DIST_RUN_ID").unwrap());
        let parameters = vec![Parameter::new("weight", &[64], HostBuffer::from(vec![0f32; 64]))];
        let mut replica = Replica::new(&comm, parameters, Options::default())?;
        let own = format!("{}/checkpoints-{run}", env!("CARGO_TARGET_TMPDIR"));
        let folder = if comm.rank() == 2 { "/dev/null/checkpoints" } else { &own };
        let saved = replica.save(&mut Checkpoints::new(&comm, folder), &[], &0);
        let _ = std::fs::remove_dir_all(own);
        sleep(Duration::from_millis(if comm.rank() == 2 { 500 } else { 0 }));
        Ok(saved?)
    });
    summary_names(2, 4, "what the job saw: rank 2 failed: cannot");
}

#[test]
fn an_rpc_timeout_is_laid_to_the_rank_at_the_end_of_the_handlers_that_wait() {
    ranks_run(|backend| {
        let agent = RpcAgent::new(Arc::clone(&backend));
        let last = agent.to(2);
        agent.register("relay", move |_| last.call("stuck", b"").map_err(|error| error.to_string()));
        agent.register("stuck", |_| {
            sleep(Duration::from_secs(600));
            Ok(Vec::new())
        });
        backend.barrier()?;
        if agent.rank() == 0 {
            agent.to(1).with_timeout(Duration::from_secs(4)).call("relay", b"")?;
        }
        Ok(agent.shutdown()?)
    });
    summary_names(2, 3, "waiting for rank 2");
}

#[test]
fn an_rpc_timeout_that_a_rank_got_over_is_not_the_cause_of_its_failure() {
    ranks_run(|backend| {
        let agent = RpcAgent::new(backend);
        agent.register("echo", |args| Ok(args.to_vec()));
        if agent.rank() == 0 {
            agent.to(1).with_timeout(Duration::ZERO).call("echo", b"").unwrap_err();
            agent.rpc_sync(1, "echo", b"")?;
            agent.rpc_sync(1, "typo", b"")?;
        }
        Ok(agent.shutdown()?)
    });
    summary_names(0, 2, "no function `typo`");
}

#[test]
fn a_program_that_a_rank_executes_neither_has_its_pipes_nor_takes_its_own_for_them() {
    ranks_run(|backend| {
        let [report, exits] = ["DIST_REPORT_FD", "DIST_EXITS_FD"].map(|name| std::env::var(name).unwrap());
        // The child is a job of its own that fails, with the pipe of its output under the same numbers.
        let script = format!(
            "[ -e /dev/fd/{report} -o -e /dev/fd/{exits} ] && echo inherited
             DIST_TIMEOUT=0.1 MASTER_PORT= DIST_RUN_ID=$DIST_RUN_ID-$RANK RANK=1 \"$0\" {report}>&1 {exits}>&1"
        );
        let child = Command::new("bash").args(["-c", &script, env!("CARGO_BIN_EXE_hello")]).output().unwrap();
        assert!(String::from_utf8_lossy(&child.stderr).contains("timed out"), "{child:?}");
        assert_eq!(String::from_utf8_lossy(&child.stdout), "");
        Ok(backend.barrier()?)
    });
    distrun(&[], "-n 2", "").finish(true);
}
