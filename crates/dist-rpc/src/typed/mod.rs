//! Typed functions: their descriptions, and how their arguments and results become bytes.

mod buffer;
pub(crate) mod codec;
mod decoder;
mod depth_limit;
pub(crate) mod function;
mod numbers;
mod shape;
#[cfg(test)]
mod tests;

pub use buffer::RpcBuffer;
pub use function::{Function, Method, Procedure};
