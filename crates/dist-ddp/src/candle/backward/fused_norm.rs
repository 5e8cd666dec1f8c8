//! Finding, in a finished graph, a fused norm that has cut a gradient.
//!
//! Such a norm leaves no node. Its result enters the graph as a constant, usually to be multiplied by a matrix, while its
//! input is still there, on the residual path. A backward pass from one element of that product gives a row of the
//! constant. If three such rows are, feature by feature, a scaled and shifted copy of the normalised rows of a node that
//! depends on a trained parameter, then that parameter's gradient is cut. This needs neither the norm's weights nor
//! any names, and is no guess: a frozen encoder's norms have no trained parameter before them.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId};

use super::leaves::Meaning;
use super::seed::backward_from;

/// Cuts repeat in each layer, so the last few products are enough.
const MOST_PRODUCTS: usize = 16;
/// Bounds the search in a graph of very many parameters.
const MOST_VISITS: usize = 2_000_000;
const FEATURES: std::ops::RangeInclusive<usize> = 4..=64;
const EPSILONS: [f64; 6] = [0.0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3];

/// The first, a middle and the last row of a tensor.
type Rows = [Vec<f64>; 3];

/// A constant that a matrix in the graph is multiplied by.
struct Constant {
    matrix: TensorId,
    /// How many rows it has, and how long they are.
    size: (usize, usize),
    rows: Rows,
}

/// Takes a leaf's gradient out, after a backward pass.
type TakeGradient<'a> = dyn Fn(&Tensor, &mut GradStore) -> Option<Tensor> + 'a;

/// The name of what a fused norm in the graph of `nodes` cuts a gradient of. `name` gives that of each trained leaf.
pub(in crate::candle) fn find_fused_norm(
    nodes: &[&Tensor],
    name: &dyn Fn(&Tensor) -> Option<String>,
    is_leaf: &dyn Fn(&Tensor) -> bool,
    take_gradient: &TakeGradient,
) -> Result<Option<String>> {
    let mut by_size = HashMap::<_, Vec<&Tensor>>::new();
    for &node in nodes.iter().filter(|node| node.is_contiguous() && !is_leaf(node)) {
        by_size.entry(size(node)).or_default().push(node);
    }
    let mut constants = Vec::new();
    for (matrix, product) in products_with_constants(nodes, is_leaf) {
        let is_matched = |width: &usize| by_size.contains_key(&(size(product).0, *width));
        if constants.len() < MOST_PRODUCTS && matrix.dims().iter().any(is_matched) {
            constants.extend(recover(matrix, product, take_gradient)?);
        }
    }

    let sizes: HashSet<_> = constants.iter().map(|constant| constant.size).collect();
    let candidates = sizes.iter().filter_map(|size| by_size.get(size)).flatten();
    let candidates = candidates.map(|&node| Ok((node, rows_of(node)?))).collect::<Result<Vec<_>>>()?;
    let is_copy = |constant: &Constant, (node, rows): &(&Tensor, Rows)| {
        constant.size == size(node) && follows(&constant.rows, rows, 2.0 * tolerance(node))
    };
    // What is a copy of some node even without normalising may have been detached on purpose.
    let is_detached: Vec<_> = constants.iter().map(|it| candidates.iter().any(|node| is_copy(it, node))).collect();
    for candidate @ (node, rows) in &candidates {
        let normalised: Vec<_> =
            EPSILONS.iter().flat_map(|&eps| [false, true].map(|centre| normalise(rows, centre, eps))).collect();
        let is_norm = |constant: &Constant| {
            constant.size == size(node) && normalised.iter().any(|rows| follows(&constant.rows, rows, tolerance(node)))
        };
        if !constants.iter().zip(&is_detached).any(|(constant, is_detached)| !is_detached && is_norm(constant)) {
            continue;
        }
        // A node that comes after the norm can equal its input, where an adapter that starts at zero has been added.
        let consumers: HashSet<_> =
            constants.iter().filter(|it| is_norm(it) || is_copy(it, candidate)).map(|it| it.matrix).collect();
        let before = node.sorted_nodes();
        // So can a constant that has only been scaled and shifted, on its way round the norm.
        let trained: Vec<_> = before.iter().filter(|node| name(node).is_some()).collect();
        let is_vector =
            |it: &Tensor| it.dims().iter().filter(|len| **len > 1).count() <= 1 && Meaning::of(it).is_none();
        if trained.len() <= 2 && trained.iter().all(|it| is_vector(it)) {
            continue;
        }
        if let Some(name) = before.iter().find_map(|node| name(node))
            && !before.iter().any(|node| consumers.contains(&node.id()))
        {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

fn size(tensor: &Tensor) -> (usize, usize) {
    let width = tensor.dims().last().copied().unwrap_or(1);
    (tensor.elem_count().checked_div(width).unwrap_or(0), width)
}

fn tolerance(node: &Tensor) -> f64 {
    if matches!(node.dtype(), DType::F32 | DType::F64) { 1e-3 } else { 0.03 }
}

/// Each matrix that has a node of another shape made from it alone, with that node. The latest come first.
///
/// In candle's order such a node stands just before the views of the matrix that it was made from.
fn products_with_constants<'a>(
    nodes: &[&'a Tensor],
    is_leaf: &dyn Fn(&Tensor) -> bool,
) -> impl Iterator<Item = (&'a Tensor, &'a Tensor)> {
    let mut visits = 0;
    let matrices = nodes.iter().enumerate().filter(move |(_, node)| node.rank() == 2 && is_leaf(node));
    matrices.filter_map(move |(at, &matrix)| {
        let (rows, columns) = matrix.dims2().ok()?;
        let is_view =
            |node: &Tensor| matches!(node.dims(), [.., a, b] if [(rows, columns), (columns, rows)].contains(&(*a, *b)));
        let (own, mut product) = (matrix.sorted_nodes().len(), None);
        for (views, &node) in
            nodes[..at].iter().rev().take(4).enumerate().take_while(|_| visits < MOST_VISITS).collect::<Vec<_>>()
        {
            let depends_on = node.sorted_nodes();
            visits += depends_on.len();
            if depends_on.len() != own + views + 1 || !depends_on.iter().any(|it| it.id() == matrix.id()) {
                break;
            }
            product = Some(node);
            if !is_view(node) {
                break;
            }
        }
        product.filter(|product| size(product).0 >= 3).map(|product| (matrix, product))
    })
}

fn three_of(rows: usize) -> [usize; 3] {
    [0, rows / 2, rows - 1]
}

fn rows_of(node: &Tensor) -> Result<Rows> {
    let all = node.detach().reshape(size(node))?;
    let [a, b, c] = three_of(size(node).0).map(|row| all.get(row)?.to_dtype(DType::F64)?.to_vec1());
    Ok([a?, b?, c?])
}

/// The constant in `product`, once for each way round in which the matrix may have been used.
fn recover(matrix: &Tensor, product: &Tensor, take_gradient: &TakeGradient) -> Result<Vec<Constant>> {
    let ((rows, width), mut gradients) = (size(product), Vec::new());
    for row in three_of(rows) {
        let mut one = vec![0u8; rows * width];
        one[row * width] = 1;
        let seed = Tensor::from_vec(one, product.shape(), product.device())?.to_dtype(product.dtype())?;
        let Some(gradient) = take_gradient(matrix, &mut backward_from(&[(product.clone(), seed)])?) else {
            return Ok(Vec::new());
        };
        gradients.push(gradient.detach());
    }
    let along = |axis: usize| {
        let [a, b, c] = [0, 1, 2].map(|at| gradients[at].get_on_dim(axis, 0)?.to_dtype(DType::F64)?.to_vec1());
        Ok(Constant { matrix: matrix.id(), size: (rows, matrix.dim(1 - axis)?), rows: [a?, b?, c?] })
    };
    (0..2).filter(|&axis| matrix.dims()[axis] == width).map(along).collect()
}

fn normalise(rows: &Rows, centre: bool, epsilon: f64) -> Rows {
    rows.each_ref().map(|row| {
        let mean = if centre { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
        let spread = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64 + epsilon).sqrt();
        row.iter().map(|x| (x - mean) / spread).collect()
    })
}

/// Whether each feature of `y` is a straight line's value at that of `x`, but for those that dropout has removed.
fn follows([y0, y1, y2]: &Rows, [x0, x1, x2]: &Rows, tolerance: f64) -> bool {
    let kept = (0..y0.len()).filter(|&j| y0[j] != 0.0 && y1[j] != 0.0 && y2[j] != 0.0).take(*FEATURES.end());
    let (mut features, mut miss, mut size) = (0, 0.0, 0.0);
    for j in kept {
        let [dy1, dy2, dx1, dx2] = [y1[j] - y0[j], y2[j] - y0[j], x1[j] - x0[j], x2[j] - x0[j]];
        // Where two rows are equal, any line fits.
        features += usize::from(dy1 != 0.0 && dy2 != 0.0 && dy1 != dy2);
        (miss, size) = (miss + (dy1 * dx2 - dy2 * dx1).powi(2), size + (dy1 * dx2).powi(2) + (dy2 * dx1).powi(2));
    }
    FEATURES.contains(&features) && miss < tolerance * tolerance * size
}
