//! The frames that follow a slow call from rank to rank.

use std::time::Duration;

use super::{MAX_HOPS, MAX_NAME, Malformed, Note, Reader, TRACE, TRACED};

/// Asks a callee what the sender's call `id` waits for, on behalf of the `call` that the rank `origin` made.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Trace {
    pub(crate) origin: usize,
    pub(crate) call: u64,
    pub(crate) id: u64,
    /// A call that is younger is not what holds this one up.
    pub(crate) least_age: Duration,
    pub(crate) hops: Vec<Hop>,
}

/// A call that the one before it in a chain waits for.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Hop {
    pub(crate) caller: usize,
    pub(crate) callee: usize,
    /// The handler of the call before made it, and not just some thread of that rank.
    pub(crate) by_handler: bool,
    pub(crate) function: String,
    /// Where in the program it was made.
    pub(crate) site: String,
}

/// What a call waits for.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Chain {
    pub(crate) hops: Vec<Hop>,
    pub(crate) end: ChainEnd,
}

/// What the callee of a chain's last call says of it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum ChainEnd {
    #[default]
    Silent,
    Queued,
    Started,
}

pub(super) fn put_trace(out: &mut Vec<u8>, trace: &Trace) {
    out.push(TRACE);
    out.extend((trace.origin as u32).to_le_bytes());
    out.extend([trace.call, trace.id, trace.least_age.as_nanos() as u64].into_iter().flat_map(u64::to_le_bytes));
    put_hops(out, &trace.hops);
}

pub(super) fn put_traced(out: &mut Vec<u8>, call: u64, chain: &Chain) {
    out.push(TRACED);
    out.extend(call.to_le_bytes());
    put_hops(out, &chain.hops);
    out.push(chain.end as u8);
}

fn put_hops(out: &mut Vec<u8>, hops: &[Hop]) {
    out.extend((hops.len() as u16).to_le_bytes());
    for hop in hops {
        out.extend([hop.caller as u32, hop.callee as u32].into_iter().flat_map(u32::to_le_bytes));
        out.push(u8::from(hop.by_handler));
        for text in [&hop.function, &hop.site] {
            // The end of a long path says the most.
            let text = &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_NAME))..];
            out.extend((text.len() as u16).to_le_bytes());
            out.extend_from_slice(text.as_bytes());
        }
    }
}

impl Reader<'_> {
    pub(super) fn trace(&mut self) -> Result<Note, Malformed> {
        let (origin, call, id, least_age) = (self.u32()?, self.u64()?, self.u64()?, Duration::from_nanos(self.u64()?));
        Ok(Note::Trace(Trace { origin, call, id, least_age, hops: self.hops()? }))
    }

    pub(super) fn traced(&mut self) -> Result<Note, Malformed> {
        let (call, hops) = (self.u64()?, self.hops()?);
        let end = self.one_of(&[ChainEnd::Silent, ChainEnd::Queued, ChainEnd::Started], "an unknown end of a chain")?;
        Ok(Note::Traced { call, chain: Chain { hops, end } })
    }

    fn hops(&mut self) -> Result<Vec<Hop>, Malformed> {
        let count = self.count(MAX_HOPS, "too long a chain")?;
        let hop = |_| {
            let (caller, callee, by_handler) = (self.u32()?, self.u32()?, self.flag()?);
            Ok(Hop { caller, callee, by_handler, function: self.name()?, site: self.name()? })
        };
        (0..count).map(hop).collect()
    }
}
