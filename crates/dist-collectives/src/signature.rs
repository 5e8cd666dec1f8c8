//! Everything about a call that its ranks must agree on, packed for the engine to compare.
//!
//! | word | bits | field |
//! |---|---|---|
//! | 0 | 0..4, 4..8, 8..12 | operation, form, element type |
//! | 0 | 12..16 | reduction: 0 none, 15 custom, else its index + 1 |
//! | 0 | 16..20, 20 | forced algorithm: 0 none, else its index + 1; reproducible |
//! | 0 | 32..64 | root |
//! | 1 | | elements in the whole buffer, where all ranks know that |
//! | 2 | 0..32, 32..64 | digest of the counts, buffer lengths, axes or type's name; digest of a custom reduction's name |

use dist_engine::Signature;

use crate::kernel::Reducer;
use crate::{Algorithm, ElementType, Operation, ReduceOp};

const CUSTOM: usize = 15;

/// Which of an operation's methods was called.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Plain,
    Many,
    InPlace,
    Uneven,
    Value,
    Split,
    Mesh,
}

impl Form {
    const ALL: &[Self] = &[Self::Plain, Self::Many, Self::InPlace, Self::Uneven, Self::Value, Self::Split, Self::Mesh];
}

/// A call, without its buffers.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) operation: Operation,
    pub(crate) form: Form,
    pub(crate) element: ElementType,
    pub(crate) len: usize,
    pub(crate) root: usize,
    pub(crate) reducer: Option<Reducer<'a>>,
    /// The [`digest`](crate::digest::digest) of a list that the ranks must agree on, or 0.
    pub(crate) shape: u64,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn new(operation: Operation, element: ElementType, len: usize) -> Self {
        Self { operation, form: Form::Plain, element, len, root: 0, reducer: None, shape: 0 }
    }

    #[inline]
    pub(crate) fn by(self, reducer: Reducer<'a>) -> Self {
        Self { reducer: Some(reducer), ..self }
    }

    #[inline]
    pub(crate) fn signature(&self, forced: Option<Algorithm>, reproducible: bool) -> Signature {
        let (reduction, name) = match self.reducer {
            None => (0, 0),
            Some(Reducer::BuiltIn(op)) => (op as u64 + 1, 0),
            Some(Reducer::Custom { name, .. }) => (CUSTOM as u64, name),
        };
        let fields = self.operation as u64
            | (self.form as u64) << 4
            | (self.element as u64) << 8
            | reduction << 12
            | forced.map_or(0, |algorithm| algorithm as u64 + 1) << 16
            | u64::from(reproducible && reduction != 0) << 20
            | (self.root as u64) << 32;
        Signature([fields, self.len as u64, self.shape | name << 32])
    }
}

/// A signature in words. It may come from a peer, so any bits are accepted.
pub(crate) fn describe(Signature([fields, len, digests]): Signature) -> String {
    let field = |shift: u32| (fields >> shift & 15) as usize;
    let (Some(operation), Some(form), Some(element)) =
        (Operation::ALL.get(field(0)), Form::ALL.get(field(4)), ElementType::ALL.get(field(8)))
    else {
        return format!("an unknown call ({fields:#x})");
    };
    let (shape, name) = (digests as u32, digests >> 32);
    let mut text = match form {
        Form::Plain if *operation == Operation::Barrier => operation.to_string(),
        Form::Plain => format!("{operation} of {len} {element}"),
        Form::Many => format!("{operation}_many of {len} {element} (lengths #{shape:08x})"),
        Form::InPlace => format!("{operation}_in_place of {len} {element} (counts #{shape:08x})"),
        Form::Uneven if shape == 0 => format!("{operation}_uneven of {element}"),
        Form::Uneven => format!("{operation}_uneven of {len} {element} (counts #{shape:08x})"),
        Form::Value => format!("{operation} of a serde value (type #{shape:08x})"),
        Form::Split => "split".to_owned(),
        Form::Mesh => format!("mesh (axes #{shape:08x})"),
    };
    if field(12) == CUSTOM {
        text += &format!(" by a custom reduction (name #{name:08x})");
    } else if let Some(op) = ReduceOp::ALL.get(field(12).wrapping_sub(1)) {
        text += &format!(" by {op}");
    }
    if operation.has_root() {
        text += &format!(" with root {}", fields >> 32);
    }
    if let Some(algorithm) = Algorithm::ALL.get(field(16).wrapping_sub(1)) {
        text += &format!(" as {algorithm}");
    }
    if fields >> 20 & 1 == 1 {
        text += " (reproducible)";
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_field_is_described() {
        for &operation in Operation::ALL.iter().filter(|operation| operation.has_root()) {
            for &element in ElementType::ALL {
                for (&op, &algorithm) in ReduceOp::ALL.iter().cycle().zip(Algorithm::ALL) {
                    let request = Request { root: 70_000, ..Request::new(operation, element, 1 << 33) };
                    assert_eq!(
                        describe(request.by(Reducer::BuiltIn(op)).signature(Some(algorithm), true)),
                        format!(
                            "{operation} of 8589934592 {element} by {op} with root 70000 as {algorithm} (reproducible)"
                        )
                    );
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn garbled_signatures_are_described(words: [u64; 3]) {
            prop_assert!(!describe(Signature(words)).is_empty());
        }
    }
}
