//! Standard input, output and error may be closed. A socket must not take their numbers, or it gets what is printed.

use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{Mode, OFlags};

/// Opens `/dev/null` as each of descriptors 0 to 2 that is closed. To be called before a descriptor is made.
pub fn fill_standard_descriptors() {
    while let Ok(null) = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty()) {
        if null.as_raw_fd() > 2 {
            return;
        }
        let _ = null.into_raw_fd();
    }
}
