//! Making a communicator. Ranks first tell each other what they have, so that all fail or all go on.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread;

use cudarc::driver::{CudaContext, CudaStream};
use dist_collectives::Communicator;
use dist_core::config::Variables;
use dist_core::log::warn;
use dist_transport::TransportError;
use parking_lot::Mutex;

use super::join::{NAME, join};
use super::{Session, Shared, checker, watchdog};
use crate::call::describe;
use crate::handle::unique_id;
use crate::library::{Library, name_version};
use crate::sys::ncclUniqueId;
use crate::{NcclError, Result};

/// What a rank that is ready tells the others: its GPU's UUID and its NCCL's version.
pub(crate) struct Ready {
    pub library: &'static Library,
    uuid: [u8; 16],
}

/// This rank's part, which does not communicate.
pub(crate) fn prepare(context: &CudaContext, library: Option<&Path>) -> Result<Ready> {
    if Variables::of_process().text("NCCL_COMM_BLOCKING")?.is_some_and(|value| value == "1") {
        warn("NCCL_COMM_BLOCKING=1 makes NCCL block, so a lost rank can hang this one: unset it");
    }
    Ok(Ready { library: Library::load(library)?, uuid: context.uuid()?.bytes.map(|byte| byte as u8) })
}

/// Fails on every rank unless all are ready, with one version of NCCL and a GPU each. Collective.
pub(crate) fn agree(host: &Communicator, own: Result<&Ready, &NcclError>) -> Result<()> {
    let told = own.map(|ready| [&ready.uuid[..], &ready.library.version.to_le_bytes()].concat());
    let all = exchange(host, told.map_err(Clone::clone))?;
    let job_rank = |rank| host.backend().group().job_rank(rank);
    let version = |told: &[u8]| name_version(told.last_chunk().copied().map_or(0, i32::from_le_bytes));
    let mut owners = HashMap::new();
    for (rank, told) in all.iter().enumerate() {
        let (rank, found, expected) = (job_rank(rank), version(told), version(&all[0]));
        if found != expected {
            return Err(NcclError::VersionMismatch { rank, found, other_rank: job_rank(0), expected });
        }
        let uuid: String = told.iter().take(16).map(|byte| format!("{byte:02x}")).collect();
        if let Some(other_rank) = owners.insert(uuid.clone(), rank) {
            return Err(NcclError::SharedDevice { rank, other_rank, uuid });
        }
    }
    Ok(())
}

/// Gives all ranks' bytes, or fails on all ranks if one has an error in their place.
pub(crate) fn exchange(host: &Communicator, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    let message = match &own {
        Ok(bytes) => [&[1], &bytes[..]].concat(),
        Err(error) => [&[0], error.to_string().as_bytes()].concat(),
    };
    let mut all = Vec::new();
    let counts = host.all_gather_uneven(&message, &mut all);
    own?;
    let mut rest = &all[..];
    let read = |(rank, count)| match rest.split_off(..count).unwrap_or_default() {
        [1, bytes @ ..] => Ok(bytes.to_vec()),
        failed => Err(NcclError::OtherRank {
            rank: host.backend().group().job_rank(rank),
            reason: String::from_utf8_lossy(failed.get(1..).unwrap_or_default()).into_owned(),
        }),
    };
    counts?.into_iter().enumerate().map(read).collect()
}

impl Session {
    /// Joins the ranks of `host`, which have agreed that they are ready. Collective.
    ///
    /// If NCCL does not start, all ranks get an error, and `host` stays usable.
    pub(crate) fn start(
        host: &Communicator,
        library: &'static Library,
        stream: &Arc<CudaStream>,
        parent: Option<&Self>,
    ) -> Result<Self> {
        let group = host.backend().group().clone();
        let (sequence, messages) = (group.sequence(describe), group.messages());
        let (handle, failure, state) = Default::default();
        let ancestors = parent.iter().flat_map(|parent| parent.shared.ancestors.iter().chain([&parent.shared.group]));
        let shared = Arc::new(Shared {
            group,
            ancestors: ancestors.cloned().collect(),
            library,
            context: stream.context().clone(),
            handle,
            failure,
            state,
            reaping: Default::default(),
            aborting: Default::default(),
        });

        // Each rank tells its GPU's generation, and rank 0 the unique id after that.
        let own = || {
            admit(&shared)?;
            shared.context.bind_to_thread()?;
            let id = (host.rank() == 0).then(|| unique_id(library)).transpose();
            let id = id.map_err(|code| shared.nccl_error(NAME.into(), code))?;
            let generation = shared.context.compute_capability()?.0 as u8;
            Ok([generation].into_iter().chain(id.into_iter().flat_map(|id| id.internal)).collect())
        };
        let told = exchange(host, own())?;
        let id = told[0].get(1..).unwrap_or_default();
        let gpu_of = |(rank, told): (usize, &Vec<u8>)| Some((*told.first()?, shared.group.job_rank(rank)));
        let oldest_gpu = told.iter().enumerate().filter_map(gpu_of).min().unwrap_or_default();
        let no_id = |_| NcclError::OtherRank { rank: shared.group.job_rank(0), reason: "it sent no unique id".into() };
        let id = id.try_into().map(|internal| ncclUniqueId { internal }).map_err(no_id);
        // A rank that is lost is the cause of whatever NCCL has reported.
        let verdict = exchange(host, join(&shared, host, id, stream).map(|()| Vec::new()));
        verdict.map_err(|error| shared.group.check().map_or_else(Into::into, |()| error))?;

        let mut session =
            Self { shared: shared.clone(), oldest_gpu, checker: None, watchdog: None, turn: Default::default() };
        let watch = |session: &mut Self| {
            session.watchdog = Some(spawn("dist-nccl-watch", &shared, watchdog::run)?);
            session.checker = Some(spawn("dist-nccl-check", &shared, move |s| checker::run(s, sequence, &messages))?);
            Ok(())
        };
        watch(&mut session).map_err(|error| shared.fail(error))?;
        Ok(session)
    }
}

/// Fails if this process has another communicator in use, and its NCCL cannot be trusted with two.
fn admit(shared: &Arc<Shared>) -> Result<()> {
    static ADMITTED: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
    let Err(too_old) = shared.library.allow_several() else { return Ok(()) };
    let mut admitted = ADMITTED.lock();
    for other in admitted.iter().filter_map(Weak::upgrade) {
        if other.check().is_ok() {
            return Err(too_old);
        }
        // It is the one from before a regroup, whose watchdog may not have come to this yet.
        other.abort();
    }
    *admitted = vec![Arc::downgrade(shared)];
    Ok(())
}

fn spawn(
    name: &str,
    shared: &Arc<Shared>,
    run: impl FnOnce(&Shared) + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    let shared = shared.clone();
    let thread = dist_core::process::spawn(thread::Builder::new().name(name.into()), move || run(&shared));
    Ok(thread.map_err(|error| TransportError::Io { action: "start a thread".into(), source: Arc::new(error) })?)
}
