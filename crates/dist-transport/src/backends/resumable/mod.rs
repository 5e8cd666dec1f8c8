//! TCP links as pipes. One that leaves the host is dialled again when it breaks, and the engine sees only a delay.
//! If it carries much, it is also spread over several streams, each of which is proven, encrypted and resumed by itself.

mod stream;
mod striped;

use std::collections::HashMap;
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use dist_core::error::Result;
use dist_core::process::clock;
use dist_engine::carrier::pipe::{Pipe, Readiness};
use dist_engine::carrier::reactor::{Reactor, Registered};
use dist_rendezvous::{CONTROL_LANE, LinkSocket, Redialler, TcpLink};
use parking_lot::Mutex;

use self::stream::{MAX_PAYLOAD, Resumable, Socket};
use self::striped::{MAX_SEGMENT, STREAMS, Stream, Striped};

const _: () = assert!(MAX_SEGMENT <= MAX_PAYLOAD);
/// To the link service each stream is a lane: its link's own, and this much for each stream before it.
const LANE_STEP: u8 = 16;
/// The most links of a rank that have several streams. A rank with more busy links has enough streams as it is.
const MOST_WIDE: usize = 8;

/// A connection whose bytes go unanswered for this long is replaced. The kernel's own tries grow ever rarer, and so would
/// make an outage up to twice as long.
#[cfg(target_os = "linux")]
const UNANSWERED: Duration = Duration::from_secs(2);

impl Socket for Registered<TcpStream> {
    fn tcp(&self) -> &TcpStream {
        self.socket()
    }
}

/// How many bytes the kernel has yet to send for the first time, or 0 where it does not say.
#[cfg_attr(not(target_os = "linux"), allow(unused))]
fn unsent(socket: &TcpStream) -> usize {
    let mut count: libc::c_int = 0;
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    // SAFETY: this request writes one `int`.
    unsafe {
        libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(socket), libc::SIOCOUTQNSD as _, &raw mut count);
    }
    count as usize
}

/// A rank's TCP links.
pub(super) struct TcpPipes {
    reactor: Arc<Reactor>,
    redialler: Redialler,
    /// How long a link may be without a connection.
    patience: Duration,
    /// By peer and lane.
    resumable: Mutex<HashMap<(usize, u8), Weak<Shared>>>,
    striped: Mutex<StripedLinks>,
}

/// By peer and lane.
#[derive(Default)]
struct StripedLinks {
    all: HashMap<(usize, u8), Weak<Striped<ResumablePipe>>>,
    /// Those that may have several streams.
    wide: Vec<(usize, u8)>,
}

impl TcpPipes {
    pub(super) fn new(reactor: &Arc<Reactor>, redialler: Redialler, patience: Duration) -> Arc<Self> {
        let (resumable, striped) = Default::default();
        Arc::new(Self { reactor: Arc::clone(reactor), redialler, patience, resumable, striped })
    }

    pub(super) fn open(self: &Arc<Self>, peer: usize, lane: u8, link: TcpLink) -> io::Result<Box<dyn Pipe>> {
        if !link.is_resumable {
            assert!(!link.encryption.is_on(), "an encrypted link is resumable");
            return Ok(Box::new(self.reactor.register(link.socket)?));
        }
        let first = ResumablePipe(self.new_stream(peer, lane));
        first.0.connect(link)?;
        if lane == CONTROL_LANE {
            return Ok(Box::new(first));
        }
        let pipes = Arc::clone(self);
        let striped = Arc::new(Striped::new(first, Box::new(move || pipes.widen(peer, lane))));
        self.striped.lock().all.insert((peer, lane), Arc::downgrade(&striped));
        Ok(Box::new(StripedPipe(striped)))
    }

    fn new_stream(self: &Arc<Self>, peer: usize, lane: u8) -> Arc<Shared> {
        let shared = Arc::new_cyclic(|own| Shared {
            pipes: Arc::clone(self),
            link: (peer, lane),
            waker: Arc::new(OnEvent(Weak::clone(own))).into(),
            state: Mutex::default(),
        });
        self.resumable.lock().insert((peer, lane), Arc::downgrade(&shared));
        shared
    }

    /// Gives a link that is open, if it may have several streams.
    fn claim_wide(&self, link: (usize, u8)) -> Option<Arc<Striped<ResumablePipe>>> {
        let StripedLinks { all, wide } = &mut *self.striped.lock();
        wide.retain(|other| *other != link && all[other].strong_count() > 0);
        let striped = all.get(&link).filter(|_| wide.len() < MOST_WIDE)?.upgrade()?;
        wide.push(link);
        Some(striped)
    }

    /// Dials the streams that a link lacks.
    fn widen(&self, peer: usize, lane: u8) {
        let Some(striped) = self.claim_wide((peer, lane)) else { return };
        for index in (1..STREAMS).filter(|&index| !striped.has(index)) {
            self.redialler.redial(peer, lane + LANE_STEP * index as u8, clock::after(self.patience));
        }
    }

    /// Takes a further stream of a link, whichever end has dialled it.
    fn add_stream(self: &Arc<Self>, peer: usize, lane: u8, link: TcpLink) {
        let index = usize::from(lane / LANE_STEP);
        let striped = (index < STREAMS && link.is_resumable).then(|| self.claim_wide((peer, lane % LANE_STEP)));
        let Some(striped) = striped.flatten() else { return stream::refuse(link) };
        let shared = self.new_stream(peer, lane);
        striped.add(index, ResumablePipe(Arc::clone(&shared)));
        shared.connect_or_fail(link);
    }

    /// Takes what the link service delivers if it is for a link that has been open, and otherwise gives it back.
    pub(super) fn resume(
        self: &Arc<Self>,
        peer: usize,
        lane: u8,
        link: Result<LinkSocket>,
    ) -> Option<Result<LinkSocket>> {
        let Some(shared) = self.resumable.lock().get(&(peer, lane)).map(Weak::upgrade) else {
            match link {
                _ if lane < LANE_STEP => return Some(link),
                Ok(LinkSocket::Tcp(link)) => self.add_stream(peer, lane, link),
                // The link does without this stream.
                _ => {}
            }
            return None;
        };
        match (shared.filter(|shared| shared.state.lock().stream.failure().is_none()), link) {
            (None, Ok(LinkSocket::Tcp(link))) => stream::refuse(link),
            (None, _) => {}
            (Some(shared), Ok(LinkSocket::Tcp(link))) => shared.connect_or_fail(link),
            // Nobody listens there any more, or nobody has answered in time.
            (Some(shared), _) => shared.change(true, |state| {
                if std::mem::take(&mut state.is_dialling) && state.stream.needs_connection() {
                    state.stream.fail(ErrorKind::UnexpectedEof);
                }
            }),
        }
        None
    }
}

struct Shared {
    pipes: Arc<TcpPipes>,
    link: (usize, u8),
    /// For the reactor, on whose thread all is done that no caller is there to do.
    waker: Waker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stream: Resumable<Registered<TcpStream>>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// What the reactor has been asked for.
    watched: Option<[bool; 2]>,
    /// The last read found nothing, so more can only come from the socket.
    is_drained: bool,
    is_dialling: bool,
    /// When to give up, unless a connection works by then.
    deadline: Option<Instant>,
}

impl Shared {
    fn connect(&self, TcpLink { socket, encryption, .. }: TcpLink) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(UNANSWERED))?;
        let socket = self.pipes.reactor.register(socket)?;
        self.change(true, |state| {
            state.stream.connect(socket, encryption);
            (state.is_dialling, state.watched) = (false, None);
        });
        Ok(())
    }

    fn connect_or_fail(&self, link: TcpLink) {
        if let Err(error) = self.connect(link) {
            self.change(true, |state| state.stream.fail(error.kind()));
        }
    }

    /// Runs `act`, and then sees to whatever the link lacks. After `news` that no reader has had, all look again.
    fn change<R>(&self, news: bool, act: impl FnOnce(&mut State) -> R) -> R {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let had_connection = state.stream.socket().is_some();
        let result = act(state);
        let news = news || had_connection && state.stream.socket().is_none();
        state.is_drained &= !news;

        let [greeting, writable] = state.stream.interest();
        let interest = [greeting || state.reader.is_some() && state.is_drained, writable];
        if let Some(socket) = state.stream.socket() {
            state.deadline = state.deadline.filter(|_| greeting);
            let is_watched = state.watched.is_some_and(|watched| (0..2).all(|at| watched[at] || !interest[at]));
            if !is_watched {
                state.watched = Some(interest);
                socket.watch(interest, &self.waker).unwrap_or_else(|error| state.stream.fail(error.kind()));
            }
        } else if state.stream.needs_connection() && !std::mem::replace(&mut state.is_dialling, true) {
            let deadline = *state.deadline.get_or_insert_with(|| clock::after(self.pipes.patience));
            if clock::now() >= deadline || !self.pipes.redialler.redial(self.link.0, self.link.1, deadline) {
                state.stream.fail(ErrorKind::UnexpectedEof);
            }
        }
        let has_failed = state.stream.failure().is_some();
        let reader = state.reader.take_if(|_| has_failed || !state.is_drained);
        let writer = state.writer.take_if(|_| has_failed || state.stream.can_write());
        drop(guard);
        reader.into_iter().chain(writer).for_each(Waker::wake);
        result
    }
}

struct OnEvent(Weak<Shared>);

impl Wake for OnEvent {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        shared.change(true, |state| {
            state.watched = None;
            // A socket that has been reset no longer knows its peer.
            if state.stream.socket().is_some_and(|socket| socket.tcp().peer_addr().is_err()) {
                state.stream.disconnect();
            }
            state.stream.advance();
        });
    }
}

struct ResumablePipe(Arc<Shared>);

impl Pipe for ResumablePipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.change(false, |state| {
            // Reading the peer's first count may bring what lies behind it.
            state.is_drained &= !state.stream.interest()[0];
            state.stream.write(parts)
        })
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.change(false, |state| {
            let result = state.stream.read(buffer);
            state.is_drained = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            result
        })
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        self.0.change(false, |state| match ready {
            Readiness::Readable => state.reader.replace(waker.clone()),
            Readiness::Writable => state.writer.replace(waker.clone()),
        });
    }

    fn close(&self) {
        self.0.change(false, |state| state.stream.close());
    }
}

impl Stream for ResumablePipe {
    fn backlog(&self) -> Option<usize> {
        let stream = &self.0.state.lock().stream;
        stream.socket().filter(|_| !stream.interest()[0]).map(|socket| unsent(socket.tcp()))
    }

    fn failure(&self) -> Option<ErrorKind> {
        self.0.state.lock().stream.failure()
    }

    fn read_counts(&self) {
        self.0.change(false, |state| {
            state.is_drained &= state.stream.find_payload().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        });
    }
}

/// Without an end, the peer would dial again.
impl Drop for ResumablePipe {
    fn drop(&mut self) {
        self.0.state.lock().stream.close();
    }
}

struct StripedPipe(Arc<Striped<ResumablePipe>>);

impl Pipe for StripedPipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(parts)
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        self.0.wake_when(ready, waker);
    }

    fn close(&self) {
        self.0.close();
    }
}
