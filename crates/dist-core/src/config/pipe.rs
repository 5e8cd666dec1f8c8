//! The pipes that a launcher leaves open for a rank.
//!
//! A program that the rank executes inherits their variables, and may have other files under the same numbers. So the
//! launcher also names each pipe's inode, and the rank keeps its pipes from the programs that it executes.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use super::variables::Variables;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LauncherPipe {
    descriptor: RawFd,
    inode: Option<u64>,
}

/// The variables that tell a rank of `pipe`. `stem` is `DIST_REPORT` or `DIST_EXITS`.
pub fn pipe_variables(stem: &str, pipe: impl AsFd) -> io::Result<[(String, String); 2]> {
    let (descriptor, inode) = (pipe.as_fd().as_raw_fd(), rustix::fs::fstat(&pipe)?.st_ino);
    Ok([(format!("{stem}_FD"), descriptor.to_string()), (format!("{stem}_INODE"), inode.to_string())])
}

impl LauncherPipe {
    pub(super) fn read(variables: &Variables<'_>, stem: &str) -> Result<Option<Self>> {
        let descriptor = variables.number(&format!("{stem}_FD"), 0..=RawFd::MAX as usize)?;
        let inode = variables.parse(&format!("{stem}_INODE"), "a whole number", |text| text.parse().ok())?;
        Ok(descriptor.map(|descriptor| Self { descriptor: descriptor as RawFd, inode }))
    }

    /// Opens it anew, non-blocking, if this process still has it.
    pub fn open(self, options: &mut OpenOptions) -> Option<File> {
        let path = format!("/dev/fd/{}", self.descriptor);
        let about = std::fs::metadata(&path).ok().filter(|about| about.file_type().is_fifo())?;
        if let Some(inode) = self.inode {
            if about.ino() != inode {
                return None;
            }
            // SAFETY: the call touches no memory, and the descriptor is the launcher's, which nothing here owns.
            unsafe { libc::fcntl(self.descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        options.custom_flags(libc::O_NONBLOCK).open(path).ok()
    }
}
