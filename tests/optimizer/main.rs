//! Each rewrite fires where it should and nowhere else, and the optimised graph gives the answers of the original.

mod attention;
#[path = "../common/mod.rs"]
mod common;
mod folding;
mod functions;
mod layers;
mod net;
mod random;
mod rows;
mod shapes;
