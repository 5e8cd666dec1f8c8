//! The cases, each a job of its own. A rank fails its case by panicking.

mod failures;
#[cfg(feature = "cuda")]
mod finetune;
mod host;
mod operations;
mod ordering;
mod start;
#[cfg(feature = "cuda")]
mod training;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use dist_collectives::{bf16, f16};
use dist_nccl::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use dist_nccl::{F8E4M3, F8E5M2, NcclBackend, NcclCommunicator, NcclElement, NcclError};
use dist_transport::Backend;

use crate::faults::{self, Fault};
use crate::job::{Machine, Setting, VISIBLE, judge};

type Host = Arc<dyn Backend>;

const CASE_LIMIT: Duration = Duration::from_secs(120);
const SHORT_TIMEOUT: Setting = (None, "DIST_TIMEOUT", "{short}");
const ON_ONE_GPU: Setting = (None, VISIBLE, "{0}");
const OLD_NCCL: Setting = (None, faults::VERSION, "22304");
/// So that a case cannot pass by going through the host.
const ONLY_NCCL: Setting = (None, "DIST_NCCL", "1");

/// What a case needs of the machine.
#[derive(Clone, Copy)]
enum Needs {
    /// Up to three ranks, with a GPU each.
    AnyGpus,
    /// The same, but at least two.
    TwoGpus,
    /// One rank.
    Alone,
    /// Three ranks, which may share.
    OneGpu,
    /// Three ranks on the doubles, since it takes another driver or other files than the machine has.
    Double,
}

struct Case {
    name: &'static str,
    needs: Needs,
    rank: fn(Host),
    settings: &'static [Setting],
    /// The rank that ends by a signal.
    dies: Option<usize>,
    /// What some rank must print.
    says: &'static str,
}

const fn case(name: &'static str, needs: Needs, rank: fn(Host)) -> Case {
    Case { name, needs, rank, settings: &[], dies: None, says: "" }
}

impl Case {
    const fn with(self, settings: &'static [Setting]) -> Self {
        Self { settings, ..self }
    }

    const fn killing(self, rank: usize) -> Self {
        Self { dies: Some(rank), ..self }
    }

    const fn saying(self, says: &'static str) -> Self {
        Self { says, ..self }
    }
}

fn cases() -> impl Iterator<Item = &'static Case> {
    let all = [
        start::CASES,
        operations::CASES,
        ordering::CASES,
        host::CASES,
        failures::CASES,
        #[cfg(feature = "cuda")]
        training::CASES,
        #[cfg(feature = "cuda")]
        finetune::CASES,
    ];
    all.into_iter().flatten()
}

pub(crate) fn run(machine: &Machine, filter: &str) -> Result<(), String> {
    let [mut passed, mut skipped, mut failed] = [0; 3];
    for Case { name, needs, settings, dies, says, .. } in cases().filter(|case| case.name.contains(filter)) {
        let ranks = match needs {
            Needs::TwoGpus if machine.gpus < 2 => Err("two GPUs"),
            Needs::Double if !machine.is_double() => Err("the test doubles"),
            Needs::AnyGpus | Needs::TwoGpus => Ok(machine.gpus.min(3)),
            Needs::Alone => Ok(1),
            Needs::OneGpu | Needs::Double => Ok(3),
        };
        let run = |ranks| {
            let endings = machine.run(ranks, &["rank-of-case", name], settings, Some(CASE_LIMIT))?;
            Ok::<_, String>((ranks, judge(&endings, *dies, says)))
        };
        let (count, verdict) = match ranks.map(run) {
            Err(needs) => (&mut skipped, format!("skipped: needs {needs}")),
            Ok(outcome) => match outcome? {
                (ranks, Ok(())) => (&mut passed, format!("passed in a world of {ranks}")),
                (_, Err(logs)) => (&mut failed, format!("FAILED\n{logs}")),
            },
        };
        *count += 1;
        println!("{name:<36}{verdict}");
    }
    if !cfg!(feature = "cuda") && filter.is_empty() {
        println!("The cases that train are left out: this program was built without the feature `cuda`");
    }
    let on = if machine.is_double() { "the test doubles".to_owned() } else { format!("{} real GPUs", machine.gpus) };
    println!("{passed} passed, {failed} failed and {skipped} skipped, on {on}");
    match (passed, failed) {
        (0, 0) => Err(format!("no case that can run here has `{filter}` in its name")),
        (_, 0) => Ok(()),
        _ => Err(format!("{failed} cases failed")),
    }
}

pub(crate) fn be_rank(name: &str, host: Host) -> Result<(), String> {
    if std::env::var_os(faults::VERSION).is_some() {
        faults::interpose();
    }
    cases().find(|case| case.name == name).map(|case| (case.rank)(host)).ok_or_else(|| format!("no case {name}"))
}

/// The rank that a fault hits: 1, unless there is only one.
fn victim(host: &Host) -> usize {
    usize::from(host.world_size() > 1)
}

fn stage(host: &Host, fault: Fault) {
    if host.rank() == victim(host) {
        fault.stage();
    }
}

fn nccl(host: Host) -> NcclCommunicator {
    NcclBackend::new(host).unwrap().communicator().clone()
}

/// An element that tests can make from a small number.
trait Number: NcclElement + PartialOrd + Debug {
    fn of(value: f64) -> Self;
}

macro_rules! numbers {
    ($($type:ty),* => $of:expr) => {$(
        impl Number for $type {
            fn of(value: f64) -> Self {
                $of(value)
            }
        }
    )*};
}
numbers!(u8, i8, i32, u32, i64, u64, f32, f64 => |value| value as Self);
numbers!(f16, bf16, F8E4M3, F8E5M2 => Self::from_f64);

fn upload<T: Number>(stream: &Arc<CudaStream>, values: impl IntoIterator<Item = T>) -> CudaSlice<T> {
    stream.clone_htod(&values.into_iter().collect::<Vec<_>>()).unwrap()
}

/// Reads a buffer on its own stream, with no other wait.
fn download<T: Number>(buffer: &impl DevicePtr<T>) -> Vec<T> {
    let values = buffer.stream().clone_dtoh(buffer).unwrap();
    buffer.stream().synchronize().unwrap();
    values
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T, NcclError>, rank: Option<usize>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(error.rank() == rank && words.iter().all(|word| error.to_string().contains(word)), "{error}\n{error:?}");
}
