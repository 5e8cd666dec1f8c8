//! Keeps a peer's deeply nested value from overflowing the stack of the thread that decodes it.

use std::cell::Cell;

use postcard::de_flavors::{Flavor, Slice};

/// The most stack that decoding may use: a quarter of a thread's default, since the value is also walked and dropped.
const MAX_STACK: usize = 512 << 10;

/// Reads from a slice. Each level of a recursive type reads at least a byte, so checking the stack there bounds it.
pub(super) struct DepthLimit<'a> {
    bytes: Slice<'a>,
    stack_start: usize,
    too_deep: &'a Cell<bool>,
}

impl<'a> DepthLimit<'a> {
    pub(super) fn new(bytes: &'a [u8], too_deep: &'a Cell<bool>) -> Self {
        Self { bytes: Slice::new(bytes), stack_start: stack_position(), too_deep }
    }
}

#[inline(always)]
fn stack_position() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

impl<'a> Flavor<'a> for DepthLimit<'a> {
    type Remainder = &'a [u8];
    type Source = &'a [u8];

    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        if stack_position().abs_diff(self.stack_start) > MAX_STACK {
            self.too_deep.set(true);
            return Err(postcard::Error::DeserializeBadEncoding);
        }
        self.bytes.pop()
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.bytes.size_hint()
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'a [u8]> {
        self.bytes.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'a [u8]> {
        self.bytes.finalize()
    }
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);

    fn is_too_deep(links: usize) -> bool {
        let (bytes, too_deep) = ([vec![1; links], vec![0]].concat(), Cell::new(false));
        let chain = Chain::deserialize(&mut postcard::Deserializer::from_flavor(DepthLimit::new(&bytes, &too_deep)));
        assert_eq!(chain.is_err(), too_deep.get());
        too_deep.get()
    }

    #[test]
    fn a_value_that_would_overflow_the_stack_is_refused() {
        assert!(!is_too_deep(500));
        assert!(is_too_deep(10_000_000));
    }
}
