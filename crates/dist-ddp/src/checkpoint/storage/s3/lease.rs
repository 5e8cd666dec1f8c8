//! One job at a time saves under a prefix: the one that `.dist-lock` names. It keeps rewriting that object, and another
//! job may replace one that has stopped changing.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use dist_core::process::{clock, spawn_service};
use object_store::PutMode;

use super::super::Owner;
use super::super::lock::SILENCE;
use super::client::Client;
use crate::random::unpredictable;

const KEY: &str = ".dist-lock";
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Dropping it frees the prefix.
#[derive(Debug)]
pub(super) struct Lease(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

fn holder(text: &str) -> Option<Owner> {
    Owner::parse(text.split_inclusive('\n').next()?)
}

/// Gives `false` if another has been first.
fn write(client: &Client, Owner { job, generation, rank }: Owner, mode: PutMode) -> io::Result<bool> {
    let written = client.put(KEY, format!("{job} {generation} {rank}\n{}\n", unpredictable()).into(), mode);
    written
        .map(|()| true)
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(false) } else { Err(error) })
}

/// Takes the prefix, or makes sure that `owner` still has it. Gives `false` if it is another's.
pub(super) fn take(client: &Client, owner: Owner) -> io::Result<bool> {
    let (deadline, mut first_seen) = (clock::now() + SILENCE, None);
    loop {
        let Some((text, version)) = client.get(KEY)? else { return write(client, owner, PutMode::Create) };
        let is_free = match holder(&text) {
            Some(holder) if holder == owner => return Ok(true),
            Some(holder) if holder.job == owner.job && holder.generation > owner.generation => return Ok(false),
            Some(holder) if holder.job == owner.job && holder.generation < owner.generation => true,
            _ if *first_seen.get_or_insert_with(|| text.clone()) != text => return Ok(false),
            _ => clock::now() >= deadline,
        };
        if is_free && write(client, owner, PutMode::Update(version))? {
            return Ok(true);
        }
        if clock::now() >= deadline + SILENCE {
            return Ok(false);
        }
        std::thread::sleep(HEARTBEAT / 8);
    }
}

impl Lease {
    pub(super) fn keep(client: Client, owner: Owner) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let own_version = move |client: &Client| client.get(KEY).ok()?.filter(|(text, _)| holder(text) == Some(owner));
        let thread = spawn_service("dist-lease", move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                own_version(&client).map(|(_, version)| write(&client, owner, PutMode::Update(version)));
            }
            own_version(&client).map(|_| client.delete(KEY));
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
