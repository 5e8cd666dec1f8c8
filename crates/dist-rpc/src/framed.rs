//! Messages whose length the receiver does not know beforehand.

use std::fmt;
use std::sync::Arc;

use dist_engine::{Group, Messages, Transfer};
use dist_transport::{Backend, TransportError};
use parking_lot::Mutex;

use crate::{Result, RpcError, RpcOptions};

/// Sends whole messages of any length up to a limit, such as those of [`encode_request`](crate::RpcAgent::encode_request).
///
/// It works over every backend, on a channel of its own. Several on one backend pair up by the order of their creation.
pub struct TcpRpcBackend {
    group: Group,
    messages: Messages,
    max_message_bytes: usize,
    /// A message is its length and then its bytes, which another thread must not come between.
    sending: Box<[Mutex<()>]>,
    /// For each rank, the length of its next message if that is already read.
    announced: Box<[Mutex<Option<usize>>]>,
}

impl TcpRpcBackend {
    /// Wraps a backend, with the limit of 1 GiB.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let group = backend.group().clone();
        Self {
            messages: group.framed_messages(),
            max_message_bytes: RpcOptions::default().max_message_bytes,
            sending: (0..group.size()).map(|_| Mutex::default()).collect(),
            announced: (0..group.size()).map(|_| Mutex::default()).collect(),
            group,
        }
    }

    /// Sets the limit. A message that `recv` refused stays queued, and can be received under a higher one.
    #[must_use]
    pub fn with_max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message_bytes: bytes, ..self }
    }

    /// This rank, in the backend's group.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks in the backend's group.
    pub fn world_size(&self) -> usize {
        self.group.size()
    }

    /// Sends one message. As with [`Backend::send`], a large one waits for its receiver.
    pub fn send(&self, data: &[u8], dst_rank: usize) -> Result<()> {
        self.check_size(data.len())?;
        let _turn = self.slot(&self.sending, dst_rank)?.lock();
        let len = (data.len() as u64).to_le_bytes();
        self.exchange(&mut [Transfer::send(dst_rank, &len), Transfer::send(dst_rank, data)])
    }

    /// Receives the next message from a rank.
    pub fn recv(&self, src_rank: usize) -> Result<Vec<u8>> {
        let mut announced = self.slot(&self.announced, src_rank)?.lock();
        if announced.is_none() {
            let mut len = [0; 8];
            self.exchange(&mut [Transfer::recv(src_rank, &mut len)])?;
            *announced = Some(u64::from_le_bytes(len).try_into().unwrap_or(usize::MAX));
        }
        let len = announced.unwrap_or_default();
        self.check_size(len)?;
        let mut data = vec![0; len];
        self.exchange(&mut [Transfer::recv(src_rank, &mut data)])?;
        *announced = None;
        Ok(data)
    }

    fn exchange(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.messages.exchange(transfers, None).map_err(|error| match error {
            TransportError::SizeMismatch { rank, .. } => RpcError::InvalidMessage { rank, reason: error.to_string() },
            other => RpcError::from_link(other),
        })
    }

    fn slot<'a, T>(&self, slots: &'a [T], rank: usize) -> Result<&'a T> {
        slots.get(rank).ok_or(TransportError::InvalidRank { rank, world_size: self.world_size() }.into())
    }

    fn check_size(&self, size: usize) -> Result<()> {
        let (rank, limit) = (self.group.job_rank(self.rank()), self.max_message_bytes);
        if size <= limit { Ok(()) } else { Err(RpcError::MessageTooLarge { rank, size, limit }) }
    }
}

impl fmt::Debug for TcpRpcBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpRpcBackend").field("rank", &self.rank()).field("world_size", &self.world_size()).finish()
    }
}
