//! What several tests share. It also compiles and runs the Rust examples in the README and under `docs/`, each page
//! as the docs of a struct.

#[cfg(target_os = "linux")]
mod delay;
mod network;
mod plugin;

pub use network::{Host, Network};

#[cfg(doctest)]
#[doc = include_str!("../../docs/launching.md")]
struct Launching;

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Collectives;

#[cfg(doctest)]
#[doc = include_str!("../../docs/messages.md")]
struct Messages;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rpc.md")]
struct Rpc;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/training.md")]
struct Training;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/checkpoints.md")]
struct Checkpoints;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/layers.md")]
struct Layers;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/fault-tolerance.md")]
struct FaultTolerance;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing.md")]
struct Testing;

#[cfg(doctest)]
#[doc = include_str!("../../docs/troubleshooting.md")]
struct Troubleshooting;

#[cfg(all(doctest, feature = "nccl"))]
#[doc = include_str!("../../docs/gpu.md")]
struct Gpu;
