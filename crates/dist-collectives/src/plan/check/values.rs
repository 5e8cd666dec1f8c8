//! Symbolic elements.

use std::collections::HashMap;

use super::FlawKind;

/// An expression over the ranks' elements. Below the number of ranks, it is that rank's element as it was passed in.
/// Equal expressions have equal numbers.
pub(super) type Expression = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) expression: Expression,
    /// Where the elements in the expression lay in their ranks' buffers.
    pub(super) position: u32,
    pub(super) is_finished: bool,
}

impl Value {
    pub(super) const UNWRITTEN: Self = Self { expression: u32::MAX, position: 0, is_finished: false };

    pub(super) fn original(rank: usize, position: usize) -> Self {
        Self { expression: rank as u32, position: position as u32, is_finished: false }
    }
}

/// Every fold so far.
pub(super) struct Expressions {
    ranks: u32,
    operands: Vec<(Expression, Expression)>,
    numbers: HashMap<(Expression, Expression), Expression>,
    /// For each expression, the fold that last had it on the left, which spares most look-ups.
    last_use: Vec<Option<(Expression, Expression)>>,
}

impl Expressions {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks: ranks as u32, operands: Vec::new(), numbers: HashMap::new(), last_use: vec![None; ranks] }
    }

    pub(super) fn fold(&mut self, left: Value, right: Value) -> Result<Value, FlawKind> {
        if left.is_finished || right.is_finished {
            return Err(FlawKind::RoundedTwice);
        }
        if left.position != right.position {
            return Err(FlawKind::Misaligned);
        }
        let operands = (left.expression, right.expression);
        let expression = match self.last_use[left.expression as usize] {
            Some((other, expression)) if other == right.expression => expression,
            _ => *self.numbers.entry(operands).or_insert_with(|| {
                self.operands.push(operands);
                self.last_use.push(None);
                self.last_use.len() as u32 - 1
            }),
        };
        self.last_use[left.expression as usize] = Some((right.expression, expression));
        Ok(Value { expression, ..left })
    }

    /// The ranks in `expression` from left to right, and whether it is nested as `((a op b) op c) ...`.
    pub(super) fn flatten(&self, expression: Expression) -> (Vec<usize>, bool) {
        let (mut ranks, mut leans_left, mut rest) = (Vec::new(), true, vec![expression]);
        while let Some(expression) = rest.pop() {
            match expression.checked_sub(self.ranks).map(|fold| self.operands[fold as usize]) {
                None => ranks.push(expression as usize),
                Some((left, right)) => {
                    leans_left &= right < self.ranks;
                    rest.extend([right, left]);
                }
            }
        }
        (ranks, leans_left)
    }
}
