//! Split models against the same model on one rank.

mod layers;
mod model;
mod slips;
mod training;
