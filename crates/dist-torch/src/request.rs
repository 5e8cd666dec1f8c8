//! A send or a receive that has begun.

use std::sync::Mutex;

use dist_collectives::Result;
use pyo3::prelude::*;

use crate::blocking;

/// A request on elements of any type.
trait Transfer: Send {
    fn test(&mut self) -> bool;
    fn wait(self: Box<Self>) -> Result<usize>;
}

impl<B: Send + 'static> Transfer for dist_collectives::Request<B> {
    fn test(&mut self) -> bool {
        Self::test(self)
    }

    fn wait(self: Box<Self>) -> Result<usize> {
        Self::wait(*self).map(|(_, status)| status.rank)
    }
}

#[pyclass(frozen)]
pub(crate) struct Request(Mutex<Option<Box<dyn Transfer>>>);

impl Request {
    pub(crate) fn new<B: Send + 'static>(request: dist_collectives::Request<B>) -> Self {
        Self(Mutex::new(Some(Box::new(request))))
    }

    fn transfer(&self) -> std::sync::MutexGuard<'_, Option<Box<dyn Transfer>>> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

#[pymethods]
impl Request {
    fn test(&self) -> bool {
        self.transfer().as_mut().is_none_or(|transfer| transfer.test())
    }

    /// Gives the rank at the other end. It is called once.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let transfer = self.transfer().take();
        blocking::run(py, || transfer.map(Transfer::wait).transpose())
    }
}
