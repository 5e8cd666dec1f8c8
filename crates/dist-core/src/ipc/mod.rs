//! What the kernel offers to two processes of one machine: memory without a name, passing descriptors, and reading
//! each other's memory.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;

pub use system::{
    cannot_shrink, free_pages, grow_memory, growable_memory, hide_from_children, peer_credentials, read_process,
    receive_with_descriptor, send_with_descriptor, shared_memory, survives_reading, why_unreadable,
};

/// Who is at the other end of a Unix socket.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// `None` for a process that this one's PID namespace does not show.
    pub process: Option<i32>,
    pub user: u32,
}
