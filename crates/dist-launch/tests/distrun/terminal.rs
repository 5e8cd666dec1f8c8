//! `distrun` in the foreground of a terminal.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use rustix::pty::{OpenptFlags, grantpt, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::harness::{DISTRUN, start};

#[test]
fn rank_0_reads_the_keyboard_and_ctrl_c_reaches_it_once() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();

    let script = "trap 'echo heard' INT; read word; echo typed $word; while :; do sleep 0.1; done";
    let mut command = Command::new("setsid");
    let job = start(command.args(["--ctty", DISTRUN, "--grace-period", "1", "sh", "-c", script]).stdin(terminal));
    keyboard.write_all(b"hello\n").unwrap();
    assert_eq!(job.wait_for(1, "typed "), ["hello"]);
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(job.finish().expect(130, &[]).stdout.matches("heard").count(), 1);
}
