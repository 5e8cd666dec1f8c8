//! The kinds of data traffic between two ranks.

use serde::{Deserialize, Serialize};

/// Each lane has links of its own, so that RPC and bulk data never queue behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Lane {
    Bulk,
    Rpc,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Bulk, Self::Rpc];
}

/// How many connections two ranks can have: one for control messages, and one for each lane.
pub const PIPES: usize = 1 + Lane::ALL.len();
