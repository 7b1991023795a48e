//! The host memory that a load takes.
#![cfg(target_os = "linux")]

use serde_json::json;
use test_macros::test_needing;

use crate::build::*;
use crate::common::peak_memory::{MIB, On, assert_load_takes_at_most, bound};

/// Enough layers that four copies exceed the memory bound.
const WEIGHTS: usize = 216 * MIB;
const CHANNELS: i64 = 1024;

/// A chain of 3×3 convolutions, whose weights have `size` bytes each.
fn check(element: i64, name: &str, size: usize, on: On) {
    assert_load_takes_at_most(bound(WEIGHTS), on, |folder| {
        let sizes = [CHANNELS, CHANNELS, 3, 3];
        let bytes = 9 * (CHANNELS * CHANNELS) as usize * size;
        let layers = (WEIGHTS / bytes) as i64;
        let layer = |at: i64| {
            let convolution = new::op("conv2d", &[at, 100 + at], &[at + 1], json!({"paddings": [1, 1]}));
            [new::weight(100 + at, &format!("w{at}"), name, &sizes), convolution]
        };
        let mut operations = vec![new::input(1, "f32", &[-1, CHANNELS, -1, -1])];
        operations.extend((1..=layers).flat_map(layer).chain([new::fetch(layers + 1)]));
        let weight = stored(element, &sizes, &[1, 2, 3, 4, 5, 6, 7, 8].repeat(bytes / 8));
        write(folder, "model.json", new::file(operations), &weight.repeat(layers as usize))
    });
}

#[test]
fn f32_layers_load_within_the_bound_on_the_cpu() {
    check(F32, "f32", 4, On::Cpu);
}

#[test]
fn f16_layers_load_within_the_bound_on_the_cpu() {
    check(F16, "f16", 2, On::Cpu);
}

#[test_needing(vulkan)]
fn f32_layers_load_within_the_bound_on_vulkan() {
    check(F32, "f32", 4, On::Vulkan);
}
