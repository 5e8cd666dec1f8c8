//! Typed functions: their descriptions, and how their arguments and results become bytes.

mod buffer;
pub(crate) mod codec;
pub(crate) mod function;
mod shallow;
mod shape;
#[cfg(test)]
mod tests;

pub use buffer::RpcBuffer;
pub use function::{Function, Method, Procedure};
