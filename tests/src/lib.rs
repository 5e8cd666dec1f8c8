//! Compiles and runs the Rust examples in the README and under `docs/`, each page as the docs of a struct.
