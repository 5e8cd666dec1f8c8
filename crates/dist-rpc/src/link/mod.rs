//! Messages of any size over a lane of bounded pieces. Nothing here does I/O.

mod borrowed_arguments;
mod inbox;
#[cfg(target_os = "linux")]
mod linux;
mod outbox;
mod payload;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

pub(crate) use borrowed_arguments::lend;
pub(crate) use inbox::{Event, Inbox, Refusal};
pub(crate) use outbox::Outbox;
pub(crate) use payload::{Body, Outgoing, Payload, Spare, Words};
