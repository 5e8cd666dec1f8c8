//! `dist_torch._native`: a communicator's blocking calls, on the memory of tensors. The Python package does the rest.
#![cfg(feature = "python")]

mod blocking;
mod buffer;
mod group;
mod request;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{group::Group, request::Request};
}
