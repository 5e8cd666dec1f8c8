//! Calls that wait: without the GIL, open to Ctrl-C, and with their errors as PyTorch's.

use std::cell::{Cell, RefCell};

use dist_collectives::CollectiveError;
use pyo3::prelude::*;

pyo3::import_exception!(torch.distributed, DistBackendError);

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    /// What a signal's handler has raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub(crate) fn run<R: Send>(py: Python<'_>, call: impl FnOnce() -> Result<R, CollectiveError> + Send) -> PyResult<R> {
    dist_engine::set_interrupt_check(is_interrupted);
    let outer = IS_IN_CALL.replace(true);
    let result = py.detach(call);
    IS_IN_CALL.set(outer);
    if let Some(raised) = RAISED.take() {
        return Err(raised);
    }
    result.map_err(|error| {
        let exception = DistBackendError::new_err(error.to_string());
        exception.value(py).setattr("rank", error.rank()).err().unwrap_or(exception)
    })
}

fn is_interrupted() -> bool {
    let raised = IS_IN_CALL.get().then(|| Python::try_attach(|py| py.check_signals().err())).flatten().flatten();
    raised.map(|raised| RAISED.set(Some(raised))).is_some()
}
