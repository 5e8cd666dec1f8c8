use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use dist_engine::Mailbox;
use dist_rpc::{RpcAgent, RpcOptions};
use dist_transport::{Backend, SimulatedBackend};

/// Long enough for a busy machine; a test that waits this long has failed.
pub(crate) const LONG: Duration = Duration::from_secs(60);
pub(crate) const SHORT: Duration = Duration::from_millis(50);

pub(crate) fn options() -> RpcOptions {
    RpcOptions::default().timeout(LONG)
}

pub(crate) fn backends<const N: usize>() -> [Arc<dyn Backend>; N] {
    let mut backends = SimulatedBackend::create_group(N).unwrap().into_iter();
    std::array::from_fn(|_| Arc::new(backends.next().unwrap()) as Arc<dyn Backend>)
}

pub(crate) fn echoing(backend: Arc<dyn Backend>, options: RpcOptions) -> RpcAgent {
    let agent = RpcAgent::with_options(backend, options);
    agent.register("echo", |args| Ok(args.to_vec()));
    agent
}

/// The agents of a simulated group, each of which serves `echo`.
pub(crate) fn agents<const N: usize>(options: RpcOptions) -> [RpcAgent; N] {
    backends().map(|backend| echoing(backend, options.clone()))
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..len.min(65_521)).map(|index| (index * 31 + (index >> 8) + len) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Sends one piece as an agent would.
pub(crate) fn send_piece(mailbox: &Mailbox, to: usize, piece: &[u8]) {
    let tag = u64::from_le_bytes(*b"distrpc\x03");
    assert!(
        mailbox
            .wait(Some(Instant::now() + LONG), || mailbox.try_send(to, tag, &[piece]).unwrap().then_some(()))
            .is_some()
    );
}

#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < LONG, "it never came to hold");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Holds up those who pass it until it is opened, and counts them.
#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<(Mutex<bool>, Condvar, AtomicUsize)>);

impl Gate {
    /// A gate, behind which `agent` serves an echo of this name.
    pub(crate) fn on(agent: &RpcAgent, name: &str) -> Self {
        let gate = Self::default();
        let inner = gate.clone();
        agent.register(name, move |args| {
            inner.pass();
            Ok(args.to_vec())
        });
        gate
    }

    pub(crate) fn pass(&self) {
        let (open, opened, arrivals) = &*self.0;
        arrivals.fetch_add(1, Ordering::SeqCst);
        assert!(*opened.wait_timeout_while(open.lock().unwrap(), LONG, |open| !*open).unwrap().0);
    }

    pub(crate) fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub(crate) fn arrivals(&self) -> usize {
        self.0.2.load(Ordering::SeqCst)
    }

    #[track_caller]
    pub(crate) fn await_arrivals(&self, count: usize) {
        eventually(|| self.arrivals() >= count);
    }
}

/// Asserts that a result is an error of this form, and gives the error.
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let Err(error) = $result else { panic!("`{}` did not fail", stringify!($result)) };
        assert!(matches!(&error, $pattern $(if $guard)?), "{error:?}");
        error
    }};
}
pub(crate) use assert_fails;
