//! Attention whose memory is linear in the length.
//!
//! A task is one head of one sequence. It goes through the queries a block at a time, with the scores of only that
//! block and the keys that it may see. The backward pass computes those again.

use std::ops::Range;

use super::{Matrix, Product, matmul_here, parallel, vector, vectorized};

const BLOCK: usize = 96;

/// Queries, keys and values have a row for each token, with the heads side by side.
pub(crate) struct Problem<'a> {
    pub(crate) operands: [Matrix<'a>; 3],
    pub(crate) head_width: usize,
    /// How many heads of queries share one of keys, and how many of the first group's are missing.
    pub(crate) groups: (usize, usize),
    pub(crate) scale: f32,
    /// Each one's queries, and its keys.
    pub(crate) sequences: &'a [(Range<usize>, Range<usize>)],
    pub(crate) is_causal: bool,
    pub(crate) window: Option<usize>,
    /// What is added to the scores, with its strides for the sequence, the head, the query and the key.
    pub(crate) bias: Option<(&'a [f32], [usize; 4])>,
}

/// One head of one sequence.
struct Head<'a> {
    problem: &'a Problem<'a>,
    sequence: usize,
    index: usize,
    /// Its rows and columns of the queries, the keys and the values.
    places: [(Range<usize>, Range<usize>); 3],
    operands: [Matrix<'a>; 3],
}

impl Problem<'_> {
    /// The heads of the queries, and those of the keys and values.
    fn head_counts(&self) -> (usize, usize) {
        (self.operands[0].size.1 / self.head_width, self.operands[1].size.1 / self.head_width)
    }

    fn value_width(&self) -> usize {
        self.operands[2].size.1 / self.head_counts().1
    }

    fn heads(&self) -> impl Iterator<Item = Head<'_>> {
        let (heads, (group, missing)) = (self.head_counts().0, self.groups);
        (0..self.sequences.len() * heads).map(move |task| {
            let (sequence, index) = (task / heads, task % heads);
            let ((queries, keys), shared) = (self.sequences[sequence].clone(), (missing + index) / group);
            let columns = |head: usize, width: usize| head * width..(head + 1) * width;
            let places = [
                (queries, columns(index, self.head_width)),
                (keys.clone(), columns(shared, self.head_width)),
                (keys, columns(shared, self.value_width())),
            ];
            let operands =
                [0, 1, 2].map(|at| self.operands[at].rows(places[at].0.clone()).columns(places[at].1.clone()));
            Head { problem: self, sequence, index, places, operands }
        })
    }

    /// Runs `work` for all heads, a few for each thread at a time, and gives each result to `take`.
    fn for_each_head<R: Send>(&self, work: impl Fn(&Head) -> R + Sync, mut take: impl FnMut(&Head, R)) {
        let (heads, at_once) = (self.heads().collect::<Vec<_>>(), 4 * rayon::current_num_threads() - 3);
        for heads in heads.chunks(at_once) {
            heads.iter().zip(parallel(heads, &work)).for_each(|(head, result)| take(head, result));
        }
    }

    pub(crate) fn forward(&self) -> Vec<f32> {
        let (width, all) = (self.value_width(), self.head_counts().0 * self.value_width());
        let mut out = vec![0.0; self.operands[0].size.0 * all];
        self.for_each_head(
            |head| head.forward(),
            |head, own| {
                add_into(
                    &mut out,
                    all,
                    &(head.places[0].0.clone(), head.index * width..(head.index + 1) * width),
                    &own,
                );
            },
        );
        out
    }

    /// The gradients of the three operands.
    pub(crate) fn backward(&self, of_out: Matrix) -> [Vec<f32>; 3] {
        let (mut sums, width) = (self.operands.map(|it| vec![0.0; it.size.0 * it.size.1]), self.value_width());
        let work = |head: &Head| {
            head.backward(of_out.rows(head.places[0].0.clone()).columns(head.index * width..(head.index + 1) * width))
        };
        self.for_each_head(work, |head, own| {
            (0..3).for_each(|at| add_into(&mut sums[at], self.operands[at].size.1, &head.places[at], &own[at]));
        });
        sums
    }
}

fn add_into(all: &mut [f32], width: usize, (rows, columns): &(Range<usize>, Range<usize>), part: &[f32]) {
    vectorized(
        #[inline(always)]
        || {
            for (row, part) in rows.clone().zip(part.chunks_exact(columns.len())) {
                vector::add(&mut all[row * width..][columns.clone()], part);
            }
        },
    );
}

impl Head<'_> {
    /// The keys that a query may see. The last query is at the last key.
    fn visible(&self, query: usize) -> Range<usize> {
        let (queries, keys) = (self.operands[0].size.0, self.operands[1].size.0);
        let end = if self.problem.is_causal { (query + 1 + keys).saturating_sub(queries) } else { keys };
        self.problem.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// Each block of queries, with the keys that any of them may see.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let queries = self.operands[0].size.0;
        let size = queries.div_ceil(queries.div_ceil(BLOCK).max(1)).next_multiple_of(6).max(1);
        let blocks = (0..queries).step_by(size).map(move |first| first..queries.min(first + size));
        let with_keys =
            blocks.map(|block| (block.clone(), self.visible(block.start).start..self.visible(block.end - 1).end));
        with_keys.filter(|(_, keys)| !keys.is_empty())
    }

    /// Fills `weights` with how much each of some queries attends to each of some keys.
    fn attend<'w>(&self, weights: &'w mut Vec<f32>, queries: Range<usize>, keys: Range<usize>) -> &'w [f32] {
        let [q, k, _] = self.operands;
        weights.resize(queries.len() * keys.len(), 0.0);
        matmul_here(weights, Product::of(q.rows(queries.clone()), k.rows(keys.clone()).t()).times(self.problem.scale));
        vectorized(
            #[inline(always)]
            || {
                for (query, row) in queries.zip(weights.chunks_exact_mut(keys.len())) {
                    let visible = self.visible(query);
                    row[..visible.start - keys.start].fill(f32::NEG_INFINITY);
                    row[visible.end - keys.start..].fill(f32::NEG_INFINITY);
                    if let Some((bias, [sequences, heads, queries, stride])) = self.problem.bias {
                        let bias = &bias
                            [self.sequence * sequences + self.index * heads + query * queries + keys.start * stride..];
                        if stride == 1 {
                            vector::add(row, bias)
                        } else {
                            row.iter_mut().enumerate().for_each(|(at, it)| *it += bias[at * stride])
                        }
                    }
                    vector::softmax(row, 1.0);
                }
            },
        );
        weights
    }

    fn forward(&self) -> Vec<f32> {
        let [q, _, v] = self.operands;
        let (mut out, mut weights) = (vec![0.0; q.size.0 * v.size.1], Vec::new());
        for (queries, keys) in self.blocks() {
            let weights =
                Matrix::new(self.attend(&mut weights, queries.clone(), keys.clone()), queries.len(), keys.len());
            matmul_here(&mut out[queries.start * v.size.1..], Product::of(weights, v.rows(keys)));
        }
        out
    }

    fn backward(&self, of_out: Matrix) -> [Vec<f32>; 3] {
        let [q, k, v] = self.operands;
        let [mut of_q, mut of_k, mut of_v] = self.operands.map(|it| vec![0.0; it.size.0 * it.size.1]);
        let (mut weights, mut of_scores) = (Vec::new(), Vec::new());
        for (queries, keys) in self.blocks() {
            let (weights, of_out) =
                (self.attend(&mut weights, queries.clone(), keys.clone()), of_out.rows(queries.clone()));
            let (rows, columns) = (queries.len(), keys.len());
            matmul_here(
                &mut of_v[keys.start * v.size.1..],
                Product::of(Matrix::new(weights, rows, columns).t(), of_out).added(true),
            );
            of_scores.resize(weights.len(), 0.0);
            matmul_here(&mut of_scores, Product::of(of_out, v.rows(keys.clone()).t()));
            vectorized(
                #[inline(always)]
                || {
                    for (row, weights) in of_scores.chunks_exact_mut(columns).zip(weights.chunks_exact(columns)) {
                        vector::softmax_backward(row, weights, self.problem.scale);
                    }
                },
            );
            let of_scores = Matrix::new(&of_scores, rows, columns);
            matmul_here(&mut of_q[queries.start * q.size.1..], Product::of(of_scores, k.rows(keys.clone())));
            matmul_here(&mut of_k[keys.start * k.size.1..], Product::of(of_scores.t(), q.rows(queries)).added(true));
        }
        [of_q, of_k, of_v]
    }
}
