//! The training program as users run it, and the memory that its model takes when it is large.

mod memory;
mod program;
