//! Each rewrite fires where it should and nowhere else, and the optimised graph gives the answers of the original.

mod attention;
mod batching;
mod blocks;
#[path = "../common/mod.rs"]
mod common;
mod devices;
mod folding;
mod functions;
mod layers;
mod net;
mod random;
#[allow(unused_imports)]
#[path = "../operators/reference/mod.rs"]
mod reference;
mod shapes;
