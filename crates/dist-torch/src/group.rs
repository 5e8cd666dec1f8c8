//! The calls of one process group.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use dist_collectives::{Any, CollectiveError, Communicator, Element, ReduceOp, Result, Source};
use dist_transport::{Backend, Config, SubBackend};
use pyo3::prelude::*;

use crate::blocking::run;
use crate::buffer::{Buffer, Owned, with_element};
use crate::request::Request;

/// By the numbers of PyTorch's `RedOpType`.
const REDUCTIONS: [ReduceOp; 8] = {
    use ReduceOp::*;
    [Sum, Mean, Prod, Min, Max, BitAnd, BitOr, BitXor]
};

#[pyclass(frozen)]
pub(crate) struct Group {
    comm: Communicator,
    /// Carries the parts of the calls on lists of tensors, apart from the program's own messages.
    parts: Communicator,
    /// Each such call has its own tag, so none takes what a failed one has left.
    exchanges: AtomicU32,
    job_timeout: Duration,
}

impl Group {
    fn on(backend: Arc<dyn Backend>, timeout: Duration, job_timeout: Duration) -> Self {
        // The Python side lets one thread in at a time, and makes groups in the same order on all ranks.
        let comm = Communicator::new(backend).with_any_thread(true);
        let comm = if timeout == job_timeout { comm } else { comm.with_timeout(timeout) };
        Self { parts: comm.duplicate(), comm, exchanges: 0.into(), job_timeout }
    }

    /// An empty call of the same kind, through which the ranks compare their calls.
    fn announce<T: Element>(&self, operation: &str, root: usize) -> Result<()> {
        match operation {
            "gather" => self.comm.gather::<T>(&[], &mut [], root).and_then(|()| self.comm.barrier()),
            "scatter" => self.comm.scatter::<T>(&[], &mut [], root).and_then(|()| self.comm.barrier()),
            "all_gather" => self.comm.all_gather::<T>(&[], &mut []),
            _ => self.comm.all_to_all::<T>(&[], &mut []),
        }
    }
}

#[pymethods]
impl Group {
    /// Starts a job of its own. Without a `master`, its ranks share a host.
    #[new]
    fn connect(
        py: Python<'_>,
        place: (usize, usize),
        run_id: String,
        master: Option<(String, u16)>,
        timeout: Duration,
        is_launchers_job: bool,
    ) -> PyResult<Self> {
        let (rank, world_size) = place;
        run(py, || {
            let mut config = Config { rank, world_size, run_id: Some(run_id), timeout, ..Config::settings_from_env()? };
            (config.min_ranks, config.elastic, config.single_host) = (None, false, master.is_none());
            if let Some((host, port)) = master {
                (config.master_addr, config.master_port) = (host, Some(port));
            }
            if !is_launchers_job {
                (config.report_fd, config.exits_fd, config.timeline) = (None, None, None);
            }
            Ok(Self::on(dist_transport::connect(config)?, timeout, timeout))
        })
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, timeout: Duration) -> PyResult<Self> {
        run(py, || {
            let backend = SubBackend::new(Arc::clone(self.comm.backend()), ranks)?;
            Ok(Self::on(Arc::new(backend), timeout, self.job_timeout))
        })
    }

    fn allreduce(&self, py: Python<'_>, mut data: Buffer, op: usize) -> PyResult<()> {
        run(py, || with_element!(data, T => self.comm.allreduce(data.write::<T>(), REDUCTIONS[op])))
    }

    fn reduce(&self, py: Python<'_>, mut data: Buffer, op: usize, root: usize) -> PyResult<()> {
        run(py, || with_element!(data, T => self.comm.reduce(data.write::<T>(), REDUCTIONS[op], root)))
    }

    fn broadcast(&self, py: Python<'_>, mut data: Buffer, root: usize) -> PyResult<()> {
        run(py, || with_element!(data, T => self.comm.broadcast(data.write::<T>(), root)))
    }

    /// The part often lies in the whole already, on some ranks or on all.
    fn all_gather(&self, py: Python<'_>, part: Buffer, mut whole: Buffer) -> PyResult<()> {
        run(py, || {
            with_element!(whole, T => {
                let len = whole.write::<T>().len() / self.comm.world_size();
                whole.place::<T>(len * self.comm.rank(), &part);
                self.comm.all_gather_in_place(whole.write::<T>(), &vec![len; self.comm.world_size()])
            })
        })
    }

    fn reduce_scatter(&self, py: Python<'_>, whole: Buffer, mut part: Buffer, op: usize) -> PyResult<()> {
        run(
            py,
            || with_element!(part, T => self.comm.reduce_scatter(&whole.read::<T>(&[part]), part.write(), REDUCTIONS[op])),
        )
    }

    /// Sends to and receives from the ranks beside the buffers, as a part of the collective call `operation`.
    fn exchange(
        &self,
        py: Python<'_>,
        operation: &str,
        root: usize,
        sends: Vec<(usize, Buffer)>,
        receives: Vec<(usize, Buffer)>,
    ) -> PyResult<()> {
        let (sources, mut outputs): (Vec<_>, Vec<_>) = receives.into_iter().unzip();
        let any = sends.first().map(|(_, buffer)| *buffer).or(outputs.first().copied()).expect("each rank has a part");
        run(py, || {
            if (1..outputs.len()).any(|at| outputs[..at].iter().any(|other| other.overlaps(&outputs[at]))) {
                self.refuse();
                let (rank, reason) = (self.comm.job_rank(), "its output tensors share memory".to_owned());
                return Err(CollectiveError::InvalidArgument { rank, operation: "a call on a list", reason });
            }
            with_element!(any, T => {
                self.announce::<T>(operation, root)?;
                let inputs = Vec::from_iter(sends.iter().map(|(to, data)| (*to, data.read::<T>(&outputs))));
                let batch = self.parts.batch().tag(self.exchanges.fetch_add(1, Ordering::Relaxed));
                let batch = outputs.iter_mut().zip(sources).fold(batch, |it, (data, from)| it.recv(data.write::<T>(), from));
                inputs.iter().fold(batch, |batch, (to, data)| batch.send(data, *to)).run()
            })
        })
    }

    fn barrier(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<()> {
        run(py, || timeout.map_or_else(|| self.comm.barrier(), |timeout| self.comm.with_timeout(timeout).barrier()))
    }

    /// Counts a call that this rank cannot make, so that no peer's is paired with its next.
    fn refuse(&self) {
        drop(self.comm.broadcast::<u8>(&mut [], usize::MAX));
    }

    fn isend(&self, data: Buffer, tensor: Py<PyAny>, to: usize, tag: u32) -> Request {
        with_element!(data, T => Request::new(self.comm.isend(Owned::<T>::new(data, tensor), to, tag)))
    }

    fn irecv(&self, data: Buffer, tensor: Py<PyAny>, from: Option<usize>, tag: u32) -> Request {
        let from = from.map_or(Source::from(Any), Source::from);
        with_element!(data, T => Request::new(self.comm.irecv(Owned::<T>::new(data, tensor), from, tag)))
    }

    fn with_timeout(&self, timeout: Duration) -> Self {
        let [comm, parts] = [&self.comm, &self.parts].map(|comm| comm.with_timeout(timeout));
        Self { comm, parts, exchanges: self.exchanges.load(Ordering::Relaxed).into(), job_timeout: self.job_timeout }
    }

    fn abort(&self, reason: &str) {
        self.comm.backend().abort(reason);
    }

    /// Says goodbye to the whole job.
    fn leave(&self, py: Python<'_>) {
        py.detach(|| self.comm.leave());
    }
}
