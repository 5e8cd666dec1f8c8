//! Each operation against candle's own, against its own fall-back, and its gradient against finite differences.

mod attention;
mod common;
mod functions;
mod layers;
