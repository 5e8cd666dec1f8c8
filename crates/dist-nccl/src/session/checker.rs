//! The thread that compares each call with the other ranks', over the host, while the GPU gets on with it.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use dist_engine::{Messages, Sequence, Signature, Transfer};
use dist_transport::{Result, TransportError};

use super::Shared;
use crate::call::{Call, Kind, describe};

const SHORT_SLEEP: Duration = Duration::from_millis(1);
const SHORT_SLEEPS: u32 = 1000;

pub(super) enum Check {
    Collective(Signature),
    Refused,
    /// A sender tells the receiver what it sends, because NCCL does not compare the two ends.
    Transfer(Call),
}

impl Check {
    /// Adds the checks of one group. Its sends come before its receives, so that none waits for another.
    pub(super) fn list(calls: &[Call], checks: &mut VecDeque<Self>) {
        let of_kind = |kind| calls.iter().filter(move |call| call.kind == kind && !call.implied).copied();
        let collectives = calls.iter().filter(|call| !call.is_transfer()).enumerate();
        checks.extend(of_kind(Kind::Send).map(Self::Transfer));
        checks.extend(collectives.map(|(place, call)| Self::Collective(call.signature(place))));
        checks.extend(of_kind(Kind::Recv).map(Self::Transfer));
    }
}

pub(super) fn run(shared: &Shared, mut sequence: Sequence, messages: &Messages) {
    let mut short_sleeps = 0;
    loop {
        let mut state = shared.state.lock();
        if state.closing {
            return;
        }
        let Some(check) = state.unchecked.pop_front() else {
            // The watchdog may be blocked in the driver, so while there is work this thread looks for failures too.
            short_sleeps = if state.in_flight.is_empty() { short_sleeps + 1 } else { 0 };
            state.checker_asleep = short_sleeps > SHORT_SLEEPS;
            drop(state);
            if shared.check().is_err() {
                return shared.abort();
            }
            if short_sleeps > SHORT_SLEEPS {
                thread::park()
            } else {
                thread::park_timeout(SHORT_SLEEP)
            }
            continue;
        };
        let number = state.passed + 1;
        drop(state);
        short_sleeps = 0;
        let outcome = match check {
            Check::Collective(signature) => compare(&mut sequence, signature),
            Check::Transfer(call) => compare_ends(shared, messages, &call, number),
            Check::Refused => {
                sequence.refuse();
                Ok(())
            }
        };
        if let Err(error) = outcome {
            shared.fail(error.into());
            return shared.abort();
        }
        shared.state.lock().passed = number;
    }
}

/// Every piece carries the signatures so far, so a barrier proves that all ranks agree.
fn compare(sequence: &mut Sequence, signature: Signature) -> Result<()> {
    let mut call = sequence.begin(signature, None)?;
    call.barrier()?;
    call.finish();
    Ok(())
}

fn compare_ends(shared: &Shared, messages: &Messages, call: &Call, number: u64) -> Result<()> {
    let own = [call.element as u64, call.count as u64].map(u64::to_le_bytes);
    if call.kind == Kind::Send {
        return messages.exchange(&mut [Transfer::send(call.rank, own.as_flattened())], None);
    }
    let mut sent = [[0; 8]; 2];
    messages.exchange(&mut [Transfer::recv(call.rank, sent.as_flattened_mut())], None)?;
    if sent == own {
        return Ok(());
    }
    let [element, count] = sent.map(u64::from_le_bytes);
    let send = Call { element: element as _, count: count as usize, ..Call::new(Kind::Send) };
    Err(TransportError::CallMismatch {
        number,
        rank: shared.group.job_rank(call.rank),
        call: describe(send.signature(0)),
        other_rank: shared.job_rank(),
        other_call: describe(call.signature(0)),
    })
}
