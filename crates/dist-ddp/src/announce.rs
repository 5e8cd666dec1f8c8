//! Before each collective call of training, the ranks tell each other which call it is.
//!
//! That lets a rank in `join` follow whatever the others do, and turns ranks that are in different calls into an error
//! in place of a wait. A few numbers travel along, which is all that the small calls need.

use dist_collectives::Communicator;

use crate::agree::check_equal;
use crate::{DdpError, Result};

macro_rules! calls {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Call {
            $($variant),*
        }

        impl Call {
            const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }
        }
    };
}

calls! {
    Step "a step",
    Join "`join`",
    Barrier "`barrier`",
    ShouldStop "`should_stop`",
    WeightedMean "`weighted_mean`",
    RankZeroFirst "`rank_zero_first`",
    CheckReplicas "`check_replicas`",
    CheckGradients "`check_gradients`",
    Weights "`weights`",
    Export "`export`",
    Save "`save`",
    Load "`load`",
    TrainerStep "`Trainer::step`",
    Stop "Next::Stop",
}

impl Call {
    /// Whether a rank in `join` can take part, which has none of the arguments.
    fn admits_joined(self) -> bool {
        !matches!(self, Self::RankZeroFirst | Self::CheckGradients | Self::Export | Self::Load)
    }
}

/// What a rank sends along with its call.
pub(crate) type Numbers = [u64; 2];

pub(crate) struct Announced {
    /// The call of the ranks that have not joined, or `Join` once all have.
    pub(crate) call: Call,
    /// By rank. Those in `join` have none.
    pub(crate) numbers: Vec<Option<Numbers>>,
}

impl Announced {
    /// The ranks that are in the call itself.
    pub(crate) fn active(&self) -> impl Iterator<Item = usize> {
        self.numbers.iter().enumerate().filter(|(_, numbers)| numbers.is_some()).map(|(rank, _)| rank)
    }

    pub(crate) fn any_joined(&self) -> bool {
        self.numbers.contains(&None)
    }
}

/// `evaluators` is the number of ranks among which this one has last shared out an evaluation, or 0. Collective.
pub(crate) fn announce(comm: &Communicator, call: Call, numbers: Numbers, evaluators: usize) -> Result<Announced> {
    let mut all = vec![[0; 4]; comm.world_size()];
    comm.all_gather(&[call as u64, numbers[0], numbers[1], evaluators as u64], all.as_flattened_mut())?;
    let known = |[code, ..]: &[u64; 4]| Call::ALL.get(*code as usize).copied();
    let calls: Option<Vec<_>> = all.iter().map(known).collect();
    let calls = calls.ok_or_else(|| DdpError::invalid("another rank is in a call that is no part of training"))?;

    let active = || calls.iter().copied().enumerate().filter(|(_, call)| *call != Call::Join);
    check_equal("the next call, which all must make", active().map(|(rank, call)| (rank, call.name())))?;
    let call = active().next().map_or(Call::Join, |(_, call)| call);
    if let Some(rank) = calls.iter().position(|call| *call == Call::Join) {
        let refuse = |what: &str| Err(DdpError::invalid(format!("rank {rank} is in `join`, {what}")));
        if !call.admits_joined() {
            return refuse(&format!(
                "and cannot take part in {}: call that before the loop or after `join`",
                call.name()
            ));
        }
        if call == Call::WeightedMean && all.iter().any(|[.., evaluators]| *evaluators > active().count() as u64) {
            return refuse("and has left out its share of the evaluation: evaluate after each step, not before it");
        }
    }
    let numbers = all.iter().zip(&calls).map(|([_, a, b, _], call)| (*call != Call::Join).then_some([*a, *b]));
    Ok(Announced { call, numbers: numbers.collect() })
}
