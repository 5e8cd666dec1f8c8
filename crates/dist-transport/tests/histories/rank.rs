//! The program that every process runs.

use std::sync::Arc;

use dist_transport::{Backend, Result, TransportError};

/// How many barriers in a row a group must pass.
const BARRIERS: usize = 3;

#[derive(Debug, Default)]
pub(crate) struct Life {
    pub(crate) job_rank: usize,
    /// Each generation that it was given, with the members.
    pub(crate) groups: Vec<(u64, Vec<usize>)>,
    /// The errors of its calls, in order.
    pub(crate) errors: Vec<TransportError>,
    /// Its last group passed the barriers.
    pub(crate) finished: bool,
    /// It sent its last words to that group's first rank, and was told of no failure as it sent them or as it left.
    pub(crate) was_told_nothing: bool,
    /// On that first rank, for each other member: what came of the wait for its last words.
    pub(crate) heard: Vec<(usize, Result<()>)>,
}

pub(crate) fn live(mut backend: Arc<dyn Backend>) -> Life {
    let mut life = Life { job_rank: backend.job_rank(), ..Life::default() };
    loop {
        life.groups.push((backend.membership().generation, backend.membership().ranks.clone()));
        let mut passes = (0..BARRIERS).map(|_| backend.barrier());
        let Some(error) = passes.find_map(Result::err) else { break };
        life.errors.push(error);
        match backend.regroup() {
            Ok(next) => backend = next,
            Err(error) => {
                life.errors.push(error);
                return life;
            }
        }
    }
    life.finished = true;
    // A mailbox fails only with its peer, and gives what has come even then.
    let mailbox = backend.group().mailbox();
    if backend.rank() > 0 {
        let sent =
            mailbox.wait(None, || mailbox.try_send(0, 0, &[b"last words"]).map(|sent| sent.then_some(())).transpose());
        life.was_told_nothing = matches!(sent, Some(Ok(()))) && backend.try_leave().is_ok();
        return life;
    }
    let mut awaited = Vec::from_iter(1..backend.world_size());
    let take = |_, words: &[u8]| assert_eq!(words, b"last words");
    mailbox.wait(None, || {
        awaited.retain(|&rank| {
            let heard = mailbox.try_recv(rank, take).map(|got| got.then_some(())).transpose();
            heard.map(|heard| life.heard.push((backend.membership().ranks[rank], heard))).is_none()
        });
        // After a failure, a member whose last barrier failed is regrouping, and waits for this rank to come or leave.
        let has_failed = life.heard.iter().any(|(_, heard)| heard.is_err()) || backend.group().check().is_err();
        (awaited.is_empty() || has_failed).then_some(())
    });
    life
}
