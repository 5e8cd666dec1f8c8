//! Finding out that this is a second rank 0, on another host than the master's. Nobody would ever come here.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_core::config::Config;
use dist_core::error::StartError;
use dist_core::process::clock;

use crate::master_client;
use crate::messages::RankInfo;
use crate::secret::Secret;

/// How long a master is alone before it looks, and between looks.
const INTERVAL: Duration = Duration::from_secs(1);

/// Dials the master's address from a thread of its own, since the master must stay free to answer itself.
pub(super) struct DuplicateCheck {
    secret: Secret,
    out: Option<JoinHandle<Option<StartError>>>,
    next: Instant,
}

impl DuplicateCheck {
    pub(super) fn new(secret: Secret) -> Self {
        Self { secret, out: None, next: clock::now() + INTERVAL }
    }

    /// Fails if the last look found a rival, and starts the next when it is due. It never waits.
    pub(super) fn check(&mut self, config: &Config, started: Instant, join: &RankInfo) -> Result<(), StartError> {
        if let Some(Ok(Some(error))) = self.out.take_if(|thread| thread.is_finished()).map(JoinHandle::join) {
            return Err(error);
        }
        if self.out.is_none() && clock::now() >= self.next {
            self.next = clock::now() + INTERVAL;
            let (config, secret, join) = (config.clone(), self.secret.clone(), join.clone());
            self.out = dist_core::process::spawn_service("dist-duplicate", move || {
                master_client::find_duplicate(&config, &secret, started, join)
            })
            .ok();
        }
        Ok(())
    }
}
