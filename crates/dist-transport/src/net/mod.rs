//! Start-up: how ranks find each other, prove who they are, and open links.

mod linux;

pub(crate) use self::linux::ancestor_without;
