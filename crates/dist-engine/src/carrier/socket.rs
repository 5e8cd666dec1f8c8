//! A TCP connection as a pipe.

use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, TcpStream};
use std::task::Waker;

use socket2::SockRef;

use super::pipe::{Pipe, Readiness};
use super::reactor::Registered;

impl Pipe for Registered<TcpStream> {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = SockRef::from(self.socket());
        // A dead peer must give an error even in a program that has turned SIGPIPE back on.
        match parts {
            [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
            _ => socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL),
        }
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket().read(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        Registered::wake_when(self, ready, waker);
    }

    fn close(&self) {
        let _ = self.socket().shutdown(Shutdown::Write);
    }
}
