//! Graphs whose gradient need not be the slope of their result, though nothing is cut.

use std::collections::HashSet;

use candle_core::{DType, Result, Tensor};

/// Half precision rounds small steps away. And candle's gradient of `max_pool2d` is too small by the window's area.
pub(super) fn is_nonsmooth(nodes: &[&Tensor]) -> Result<bool> {
    if nodes.iter().any(|node| !matches!(node.dtype(), DType::F32 | DType::F64)) {
        return Ok(true);
    }
    let images: HashSet<_> = nodes.iter().filter_map(|node| node.dims4().ok()).collect();
    let window = |input: (usize, usize, usize, usize), (n, c, h, w)| {
        let window = input.2.checked_div(h).zip(input.3.checked_div(w))?;
        ((input.0, input.1) == (n, c) && window.0 * window.1 > 1).then_some(window)
    };
    // A softmax's maximum has the values of a pooling, but is spread over its one axis again.
    let is_spread = |node: &&&Tensor| matches!(*node.stride(), [_, _, rows, columns] if (rows == 0) != (columns == 0));
    let spread: HashSet<_> = nodes.iter().filter(is_spread).filter_map(|it| operand(it).map(Tensor::id)).collect();
    for node in nodes.iter().filter(|node| node.is_contiguous() && !spread.contains(&node.id())) {
        let Some(shape) = node.dims4().ok().filter(|it| images.iter().any(|other| window(*other, *it).is_some()))
        else {
            continue;
        };
        let Some(input) = operand(node) else { continue };
        if let Some(window) = input.dims4().ok().and_then(|it| window(it, shape))
            && let Ok(same) = input.detach().max_pool2d(window)?.eq(&node.detach())
            && same.min_all()?.to_scalar::<u8>()? == 1
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A node with one operand comes just before it.
fn operand(node: &Tensor) -> Option<&Tensor> {
    node.sorted_nodes().get(1).copied()
}
