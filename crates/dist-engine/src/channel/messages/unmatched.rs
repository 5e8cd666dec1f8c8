//! One sender's messages that a receive had to pass over. Finding one takes the same time however many there are.

use std::collections::VecDeque;

use super::transfer::Envelope;
use crate::link::flow::ByChannel;

/// What a message counts as beside its bytes.
const OVERHEAD: usize = 128;

pub(super) struct Message {
    pub envelope: Envelope,
    pub bytes: Vec<u8>,
}

/// What a message of `len` bytes counts towards the limit.
pub(super) fn cost(len: usize) -> usize {
    len.saturating_add(OVERHEAD)
}

#[derive(Default)]
pub(super) struct Unmatched {
    /// Each with its serial number.
    by_tag: ByChannel<VecDeque<(u64, Message)>>,
    /// Serial numbers and tags in the order of arrival. Those that were taken by their tag stay for a while.
    order: VecDeque<(u64, u32)>,
    serial: u64,
    len: usize,
}

/// The map does not hash its keys.
fn key(tag: u32) -> u64 {
    u64::from(tag).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
}

fn is_present(by_tag: &ByChannel<VecDeque<(u64, Message)>>, (serial, tag): (u64, u32)) -> bool {
    by_tag.get(&key(tag)).and_then(VecDeque::front).is_some_and(|(oldest, _)| *oldest <= serial)
}

impl Unmatched {
    pub(super) fn push(&mut self, message: Message) {
        if self.order.len() > 2 * self.len + 32 {
            self.order.retain(|&entry| is_present(&self.by_tag, entry));
        }
        (self.serial, self.len) = (self.serial + 1, self.len + 1);
        self.order.push_back((self.serial, message.envelope.tag));
        let same_tag = self.by_tag.entry(key(message.envelope.tag)).or_insert_with(|| VecDeque::with_capacity(1));
        same_tag.push_back((self.serial, message));
    }

    /// The oldest with this tag, or with any.
    #[inline]
    pub(super) fn first(&mut self, tag: Option<u32>) -> Option<Envelope> {
        if self.len == 0 {
            return None;
        }
        while tag.is_none() && self.order.pop_front_if(|entry| !is_present(&self.by_tag, *entry)).is_some() {}
        let tag = tag.or_else(|| Some(self.order.front()?.1))?;
        Some(self.by_tag.get(&key(tag))?.front()?.1.envelope)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes out the oldest with this tag.
    pub(super) fn take(&mut self, tag: u32) -> Option<Message> {
        let same_tag = self.by_tag.get_mut(&key(tag))?;
        let (_, message) = same_tag.pop_front()?;
        if same_tag.is_empty() {
            self.by_tag.remove(&key(tag));
        }
        self.len -= 1;
        Some(message)
    }

    /// Drops all, and gives their cost.
    pub(super) fn clear(&mut self) -> usize {
        std::mem::take(self).by_tag.values().flatten().map(|(_, message)| cost(message.envelope.len)).sum()
    }
}
