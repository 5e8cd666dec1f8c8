//! The functions of `linux.rs`, for other systems.

pub type ThreadNumber = std::thread::ThreadId;

pub fn thread_number() -> ThreadNumber {
    std::thread::current().id()
}

/// macOS never unloads a library that has thread-local variables, as this one does.
pub(crate) fn stay_loaded() {}

pub(super) fn threads_asleep_for_ever(_: &[ThreadNumber]) -> Option<u64> {
    None
}

pub fn change_core() {}
