//! The host memory that a load takes.
#![cfg(target_os = "linux")]

use test_macros::test_needing;

use crate::build::*;
use crate::common::peak_memory::{MIB, On, assert_load_takes_at_most, bound};

/// Enough layers that four copies exceed the memory bound, and that the file is read in pieces.
const WEIGHTS: usize = 216 * MIB;
const CHANNELS: usize = 1024;

/// A chain of 3×3 convolutions whose weights have `size` bytes each.
fn check(size: usize, on: On) {
    assert_load_takes_at_most(bound(WEIGHTS), on, |folder| {
        let count = 9 * CHANNELS * CHANNELS;
        let data = [1, 2, 3, 4, 5, 6, 7, 8].repeat(count * size / 8);
        let weights = match size {
            4 => (1, Vector(count, data)),
            _ => (3, Table(vec![(0, Vector(2 * count, data)), (2, Number(3))])),
        };
        let layer = |from| convolution(from as i32, 3, CHANNELS as i32, vec![weights.clone()]);
        let layers = [input(&[1, CHANNELS as i32, -1, -1])].into_iter().chain((0..WEIGHTS / (count * size)).map(layer));
        std::fs::write(folder.join("model.mnn"), model(layers.collect())).unwrap();
        folder.join("model.mnn")
    });
}

#[test]
fn f32_layers_load_within_the_bound_on_the_cpu() {
    check(4, On::Cpu);
}

#[test]
fn f16_layers_load_within_the_bound_on_the_cpu() {
    check(2, On::Cpu);
}

#[test_needing(vulkan)]
fn f16_layers_load_within_the_bound_on_vulkan() {
    check(2, On::Vulkan);
}
