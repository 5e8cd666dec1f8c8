//! Living in the program's process, which may fork, wait for signals, close descriptors, be suspended, or
//! unload the library that holds this crate.

pub mod clock;
mod descriptors;
mod exit;
mod fork;
mod queue;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;
mod threads;

pub use descriptors::fill_standard_descriptors;
pub use exit::{AtExit, at_exit};
pub use fork::{PerProcess, Process, close_in_children, process_token};
pub use queue::WriteQueue;
pub use system::{ThreadNumber, change_core, thread_number};
pub use threads::{is_service_thread, program_at_rest, spawn, spawn_service};
