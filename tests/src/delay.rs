//! A network device that gives each IP packet back after a while, for kernels that lack `netem`.
//!
//! It works on packets, so TCP's acknowledgements are as late as on a long link. A relay of bytes would answer them early.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A packet that is still to be cut into segments, and the header that says so.
const MAX_PACKET: usize = 66_000;
/// Packets beyond this many are dropped.
const MOST_HELD: usize = 100_000;
const IDLE: Duration = Duration::from_millis(50);

/// The device lasts until this is dropped.
pub(crate) struct Delay {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Delay {
    /// Makes the device `name` in the network namespace of process `pid`.
    pub(crate) fn start(pid: u32, name: &str, delay: Duration) -> Self {
        // A thread of its own, since it stays in that namespace.
        let device = thread::scope(|scope| scope.spawn(|| open(pid, name)).join().expect("it does not panic"));
        let (device, is_stopped) = (device.expect("a delay needs root and /dev/net/tun"), Arc::<AtomicBool>::default());
        let stop = Arc::clone(&is_stopped);
        Self { is_stopped, thread: Some(thread::spawn(move || relay(&device, delay, &stop))) }
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn open(pid: u32, name: &str) -> io::Result<File> {
    let check = |outcome| if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    // SAFETY: it takes no memory, and moves only this thread.
    check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })?;
    let device = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: zeros are a request, which outlives the call that takes it, and the other call takes only a number.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
        check(libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
        // Segment by segment, 1 Gbit/s would take a core.
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
        check(libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads))?;
    }
    Ok(device)
}

fn relay(mut device: &File, delay: Duration, is_stopped: &AtomicBool) {
    let (mut held, mut packet) = (VecDeque::<(Instant, Vec<u8>)>::new(), vec![0; MAX_PACKET]);
    while !is_stopped.load(Relaxed) {
        while let Ok(len) = device.read(&mut packet) {
            if held.len() < MOST_HELD {
                held.push_back((Instant::now() + delay, packet[..len].to_vec()));
            }
        }
        while let Some((_, packet)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            // One that the kernel refuses is lost, as on any network.
            drop(device.write(&packet));
        }
        let wait = held.front().map_or(IDLE, |(due, _)| due.saturating_duration_since(Instant::now())).min(IDLE);
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: wait.subsec_nanos().into() };
        let mut entry = libc::pollfd { fd: device.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the one entry and the timeout outlive the call.
        unsafe { libc::ppoll(&raw mut entry, 1, &raw const timeout, std::ptr::null()) };
    }
}
