//! The host memory that a load takes.
#![cfg(target_os = "linux")]

use test_macros::test_needing;

use crate::build::param;
use crate::common::peak_memory::{MIB, On, assert_load_takes_at_most, bound};

/// Enough layers that four copies exceed the memory bound.
const WEIGHTS: usize = 216 * MIB;
const CHANNELS: usize = 1024;
/// The tag of each encoding, and the bytes of a weight.
const F32: (u32, usize) = (0, 4);
const F16: (u32, usize) = (0x0130_6B47, 2);
const PALETTE: (u32, usize) = (1, 1);

/// A chain of 3×3 convolutions.
fn check((tag, size): (u32, usize), on: On) {
    assert_load_takes_at_most(bound(WEIGHTS), on, |folder| {
        let count = 9 * CHANNELS * CHANNELS;
        let layers = WEIGHTS / (count * size);
        let layer = |at| format!(";Convolution x{at} > x{} 0={CHANNELS} 1=3 4=1 6={count}", at + 1);
        let text = param(&format!("Input > x0{}", String::from_iter((0..layers).map(layer))));
        let palette = vec![0; if size == 1 { 1024 } else { 0 }];
        let weights = [&tag.to_le_bytes()[..], &palette, &[1, 2, 3, 4, 5, 6, 7, 8].repeat(count * size / 8)].concat();
        std::fs::write(folder.join("model.bin"), weights.repeat(layers)).unwrap();
        std::fs::write(folder.join("model.param"), text).unwrap();
        folder.join("model.param")
    });
}

#[test]
fn f32_layers_load_within_the_bound_on_the_cpu() {
    check(F32, On::Cpu);
}

#[test]
fn f16_layers_load_within_the_bound_on_the_cpu() {
    check(F16, On::Cpu);
}

#[test]
fn layers_with_a_palette_load_within_the_bound_on_the_cpu() {
    check(PALETTE, On::Cpu);
}

#[test_needing(vulkan)]
fn layers_with_a_palette_load_within_the_bound_on_vulkan() {
    check(PALETTE, On::Vulkan);
}

#[test_needing(vulkan)]
fn f16_layers_load_within_the_bound_on_vulkan() {
    check(F16, On::Vulkan);
}
