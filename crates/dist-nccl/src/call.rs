//! Calls as plain data: what NCCL is given, and what the ranks compare.

use std::ffi::c_int;

use dist_collectives::ReduceOp;
use dist_engine::Signature;

use crate::element::{is_float8, type_name};
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Allreduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    /// NCCL sees only the sends and receives that follow this and the next.
    AllToAll,
    AllToAllUneven,
    Barrier,
    Send,
    Recv,
}

const NAMES: [&str; 10] = [
    "allreduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "all_to_all_uneven",
    "barrier",
    "send",
    "recv",
];

const REDUCTIONS: [(ReduceOp, c_int); 5] = [
    (ReduceOp::Sum, sys::ncclSum),
    (ReduceOp::Mean, sys::ncclAvg),
    (ReduceOp::Prod, sys::ncclProd),
    (ReduceOp::Min, sys::ncclMin),
    (ReduceOp::Max, sys::ncclMax),
];

pub(crate) fn reduction_code(op: ReduceOp) -> Option<c_int> {
    REDUCTIONS.iter().find(|pair| pair.0 == op).map(|pair| pair.1)
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

/// One call, in NCCL's numbers. What a kind does not have is zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub kind: Kind,
    pub element: c_int,
    pub op: c_int,
    /// Elements; where ranks have shares, in one share.
    pub count: usize,
    /// The root, or the other end.
    pub rank: usize,
    /// Device addresses.
    pub input: u64,
    pub output: u64,
    /// It is one of the transfers of an even all_to_all, whose own signature covers it.
    pub implied: bool,
}

impl Call {
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind, element: 0, op: 0, count: 0, rank: 0, input: 0, output: 0, implied: false }
    }

    pub(crate) fn is_transfer(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::Recv)
    }

    /// The type that NCCL is told. 8-bit floats that are only moved go as bytes, which every version and GPU takes.
    pub(crate) fn carried_as(&self) -> c_int {
        let reduces = matches!(self.kind, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter);
        if is_float8(self.element) && !reduces { sys::ncclUint8 } else { self.element }
    }

    /// Whether NCCL has anything to do for it.
    pub(crate) fn moves_data(&self) -> bool {
        self.count > 0 && !matches!(self.kind, Kind::AllToAll | Kind::AllToAllUneven | Kind::Barrier)
    }

    /// `place` is the number of collectives before it in its batch: NCCL needs all ranks to group their calls alike.
    pub(crate) fn signature(&self, place: usize) -> Signature {
        let codes = self.kind as u64 | (self.element as u64) << 8 | (self.op as u64) << 16 | (place as u64) << 32;
        Signature([codes, self.count as u64, self.rank as u64])
    }
}

/// Accepts any bits, since they come from other ranks.
pub(crate) fn describe(Signature([codes, count, rank]): Signature) -> String {
    let [kind, element, op, ..] = codes.to_le_bytes();
    let name = NAMES.get(usize::from(kind)).copied().unwrap_or("an unknown call");
    let element = type_name(element.into());
    let op = REDUCTIONS.iter().find(|pair| pair.1 == op.into()).map_or("?".into(), |pair| pair.0.to_string());
    let arguments = match name {
        "allreduce" => format!("{count} {element}, {op}"),
        "reduce" => format!("{count} {element}, {op}, root {rank}"),
        "broadcast" => format!("{count} {element}, root {rank}"),
        "all_gather" | "all_to_all" => format!("{count} {element} a rank"),
        "reduce_scatter" => format!("{count} {element} a rank, {op}"),
        "all_to_all_uneven" => element.to_owned(),
        "send" | "recv" => format!("{count} {element}"),
        _ => String::new(),
    };
    match codes >> 32 {
        0 => format!("NCCL {name}({arguments})"),
        place => format!("NCCL {name}({arguments}) as collective {} of a batch", place + 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_reads_as_its_call() {
        let call = Call { element: sys::ncclBfloat16, op: sys::ncclAvg, count: 7, rank: 2, ..Call::new(Kind::Reduce) };
        assert_eq!(describe(call.signature(0)), "NCCL reduce(7 bf16, mean, root 2)");
        assert_eq!(describe(call.signature(1)), "NCCL reduce(7 bf16, mean, root 2) as collective 2 of a batch");
        assert_eq!(describe(Signature([0xff_ffff; 3])), "NCCL an unknown call()");
    }
}
