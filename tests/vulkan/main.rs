//! Tests of the Vulkan back end beyond its answers: its caches, its limits and its use of the host.

#[path = "../common/mod.rs"]
mod common;

mod counters;
mod io_slots;
mod limits;
mod pipeline_cache;
mod ptx;
mod shapes;
mod tuning;
mod weights;

use std::path::Path;
use std::sync::Arc;

use vkserve::testing::backend::{Device, DeviceDesc, Diagnostics, Runner, TestOverrides};
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::graph::{Graph, Op, Unary};
use vkserve::testing::vulkan;
use vkserve::{Axis, DType, Tensor, TensorInfo};

const WIDTH: usize = 16;

fn open(limits: TestOverrides, cache_dir: Option<&Path>) -> Arc<dyn Device> {
    let cache_dir = cache_dir.map(Into::into);
    let diagnostics = Diagnostics::new(limits, false);
    let desc = DeviceDesc { cache_dir, diagnostics, ..DeviceDesc::default() };
    vulkan::open(&common::adapter(), &desc, CpuPool::new(Some(1))).unwrap()
}

/// `relu(x @ w)` for any number of rows, where `w` doubles each column.
fn doubler() -> Arc<Graph> {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None), Axis::Fixed(WIDTH)])));
    let diagonal = (0..WIDTH * WIDTH).map(|at| if at % (WIDTH + 1) == 0 { 2.0_f32 } else { 0.0 });
    let w = graph.add_constant(Tensor::new([WIDTH, WIDTH], diagonal.collect()).unwrap());
    let y = graph.apply("double", Op::MatMul { activation: Some(Unary::Relu) }, &[x, w]).unwrap();
    graph.add_output("y", y);
    Arc::new(graph)
}

fn rows(count: usize) -> Tensor {
    Tensor::new([count, WIDTH], (0..count * WIDTH).map(|at| (at % 251) as f32 - 50.0).collect()).unwrap()
}

#[track_caller]
fn assert_doubles(runner: &mut Runner, count: usize) {
    let x = rows(count);
    let expected: Vec<_> = x.as_slice::<f32>().unwrap().iter().map(|x| (2.0 * x).max(0.0)).collect();
    assert!(runner.run(vec![x]).unwrap()[0].as_slice::<f32>().unwrap() == expected, "{count} rows");
}
