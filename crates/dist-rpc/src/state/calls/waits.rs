//! What is known of the calls that others may wait for: those of handlers, and those that have become slow.

use std::time::{Duration, Instant};

use super::{Calls, Entry, NestedCall, Phase, Site};
use crate::link::wire::{Chain, ChainEnd, Hop, Note, Trace};
use crate::state::Effects;

pub(super) struct Label {
    /// The caller and the id of the call whose handler made this one.
    parent: Option<(usize, u64)>,
    function: Box<str>,
    site: Site,
    started: Instant,
    /// What it waits for, as far as its last trace has come.
    chain: Chain,
}

impl Label {
    pub(super) fn nested(NestedCall { parent, function, site, started }: NestedCall<'_>) -> Box<Self> {
        Box::new(Self { parent: Some(parent), function: function.into(), site, started, chain: Chain::default() })
    }

    /// The rank at the end of the handlers that wait for each other, if the call's own handler waits.
    pub(super) fn culprit(&self) -> Option<usize> {
        self.chain.hops.iter().take_while(|hop| hop.by_handler).last().map(|hop| hop.callee)
    }
}

impl Calls {
    /// Asks the callee what a call waits for.
    pub(crate) fn trace(
        &mut self,
        id: u64,
        function: &str,
        site: Site,
        started: Instant,
        now: Instant,
        effects: &mut Effects,
    ) {
        let Some(Entry { callee, label, phase: Phase::Wanted(_), .. }) = self.entries.get_mut(&id) else { return };
        let parent = label.as_ref().and_then(|label| label.parent);
        *label = Some(Box::new(Label { parent, function: function.into(), site, started, chain: Chain::default() }));
        let trace = Trace { origin: self.rank, call: id, id, least_age: (now - started) / 2, hops: Vec::new() };
        effects.note(*callee, Note::Trace(trace));
    }

    /// Takes an answer to that, unless one from further along has overtaken it.
    pub(crate) fn traced(&mut self, id: u64, chain: Chain) {
        let reach = |chain: &Chain| (chain.hops.len(), chain.end != ChainEnd::Silent);
        let is_sound = chain.hops.iter().all(|hop| hop.callee < self.windows.len());
        let label = self.entries.get_mut(&id).and_then(|entry| entry.label.as_mut());
        if let Some(label) = label.filter(|label| is_sound && reach(&chain) >= reach(&label.chain)) {
            label.chain = chain;
        }
    }

    /// What a traced call waits for, if it still does.
    pub(crate) fn chain(&self, id: u64) -> Option<Chain> {
        let entry = self.entries.get(&id).filter(|entry| entry.is_live())?;
        entry.label.as_ref().map(|label| label.chain.clone())
    }

    /// The oldest call of `least_age` or more that the handler of `parent` waits for, or else that any thread does.
    pub(crate) fn awaited(&self, now: Instant, least_age: Duration, parent: (usize, u64)) -> Option<(u64, Hop)> {
        let wanted = self.entries.iter().filter(|(_, entry)| matches!(entry.phase, Phase::Wanted(_)));
        let labelled = wanted.filter_map(|(&id, entry)| Some((id, entry.callee, entry.label.as_deref()?)));
        let old = labelled.filter(|(.., label)| now - label.started >= least_age);
        let (id, callee, label) = old.min_by_key(|(.., label)| (label.parent != Some(parent), label.started))?;
        let (by_handler, function) = (label.parent == Some(parent), label.function.to_string());
        Some((id, Hop { caller: self.rank, callee, by_handler, function, site: label.site.to_string() }))
    }
}
