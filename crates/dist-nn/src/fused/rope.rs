//! Rotary position embedding. Its backward pass is the rotation the other way.

use candle_core::{D, Result, Tensor, bail};

use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::{in_rows, vectorized};
use crate::storage::{Locked, have_kernels, plain, tensor_like};

/// Rotates each element of a head's first half together with that of its second.
///
/// `xs` is `(batch, heads, tokens, width)`. `cos` and `sin` are `(tokens, width / 2)` or longer, or have a batch too.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch, heads, tokens, width) = xs.dims4()?;
    Rope { batch, heads: (heads, 1), tokens, width, is_interleaved: false }.apply(xs, cos, sin)
}

/// As [`rope`], but it rotates neighbouring elements together.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch, heads, tokens, width) = xs.dims4()?;
    Rope { batch, heads: (heads, 1), tokens, width, is_interleaved: true }.apply(xs, cos, sin)
}

/// As [`rope`], for `(batch, tokens, heads, width)`, or for `(batch, tokens, heads * width)` as a linear layer gives it.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let width = 2 * cos.dim(D::Minus1)?;
    let (batch, tokens, heads, width) = match *xs.dims() {
        [batch, tokens, all] if width > 0 && all.is_multiple_of(width) => (batch, tokens, all / width, width),
        _ => xs.dims4()?,
    };
    Rope { batch, heads: (1, heads), tokens, width, is_interleaved: false }.apply(xs, cos, sin)
}

#[derive(Clone, Copy)]
struct Rope {
    batch: usize,
    /// Those before the dimension of the tokens, and those after it.
    heads: (usize, usize),
    tokens: usize,
    width: usize,
    is_interleaved: bool,
}

impl Rope {
    fn apply(self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let table = |table: &Tensor| match *table.dims() {
            [ref batch @ .., tokens, half]
                if (batch.is_empty() || batch == [self.batch]) && tokens >= self.tokens && 2 * half == self.width =>
            {
                table.narrow(D::Minus2, 0, self.tokens)
            }
            _ => bail!("a rotary embedding of {:?} cannot have angles of shape {:?}", xs.dims(), table.dims()),
        };
        let (cos, sin) = (table(cos)?, table(sin)?);
        if !have_kernels([xs, &cos, &sin]) || needs_gradient(&cos) || needs_gradient(&sin) || xs.elem_count() == 0 {
            return self.with_tensors(xs, &cos, &sin);
        }
        let (cos, sin) = (plain(&cos)?, plain(&sin)?);
        let output = self.rotate(xs, &cos, &sin, 1.0)?;
        unary_function(&[xs], Output::Owned(output), move |Gradient { gradient, .. }| {
            Ok(vec![Some(self.rotate(&gradient, &cos, &sin, -1.0)?)])
        })
    }

    fn rotate(self, xs: &Tensor, cos: &Tensor, sin: &Tensor, direction: f32) -> Result<Tensor> {
        let (x, half) = (plain(xs)?, self.width / 2);
        let (x, cos, sin) = (Locked::new(&x)?, Locked::new(cos)?, Locked::new(sin)?);
        let (x, cos, sin) = (x.floats(), cos.floats(), sin.floats());
        let mut out = vec![0.0; x.len()];
        in_rows(&mut out, self.width, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    let rows = out.chunks_exact_mut(self.width).zip(x[first * self.width..].chunks_exact(self.width));
                    for (row, (out, x)) in (first..).zip(rows) {
                        let (outer, token) = (row / self.heads.1 / self.tokens, row / self.heads.1 % self.tokens);
                        // Angles without a batch are those of every sequence.
                        let start = (outer / self.heads.0 * self.tokens + token) * half;
                        let angles = cos[start % cos.len()..][..half].iter().zip(&sin[start % sin.len()..][..half]);
                        let turn = |a: f32, b: f32, (cos, sin): (&f32, &f32)| {
                            [a * cos - b * sin * direction, b * cos + a * sin * direction]
                        };
                        if self.is_interleaved {
                            let pairs = out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0);
                            pairs.zip(angles).for_each(|((out, &[a, b]), angle)| *out = turn(a, b, angle));
                        } else {
                            let ((first, second), (a, b)) = (out.split_at_mut(half), x.split_at(half));
                            for ((first, second), ((a, b), angle)) in
                                first.iter_mut().zip(second).zip(a.iter().zip(b).zip(angles))
                            {
                                [*first, *second] = turn(*a, *b, angle);
                            }
                        }
                    }
                },
            )
        });
        tensor_like(out, xs)
    }

    fn with_tensors(self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (half, axis) = (self.width / 2, if self.is_interleaved { 5 } else { 4 });
        let pair = if self.is_interleaved { [half, 2] } else { [2, half] };
        let x = xs.reshape(&[self.batch, self.heads.0, self.tokens, self.heads.1, pair[0], pair[1]])?;
        let (a, b) = (x.get_on_dim(axis, 0)?, x.get_on_dim(axis, 1)?);
        let spread = |it: &Tensor| {
            it.to_dtype(xs.dtype())?.reshape((if it.rank() == 3 { self.batch } else { 1 }, 1, self.tokens, 1, half))
        };
        let (cos, sin) = (spread(cos)?, spread(sin)?);
        let turned =
            [(a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?, (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?];
        Tensor::stack(&turned, axis)?.reshape(xs.shape())
    }
}
