//! Compiles and runs the examples in `docs/burn.md`.

#[cfg(all(doctest, feature = "burn"))]
#[doc = include_str!("../../../docs/burn.md")]
struct Guide;
