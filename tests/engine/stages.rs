//! Runs on a GPU in which data decides a shape, so that they have several stages.

use test_macros::test_needing;
use vkserve::testing::graph::{Graph, Op};
use vkserve::{Axis, DType, Inference, Model, ModelSpec, Tensor, TensorInfo};

use crate::rig::*;

const WIDTH: usize = 64;

/// Doubles `x` of `[1,64]`, repeats it `count` times, and doubles that. `count` is a float, and so is read on the device.
fn repeater() -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Fixed(1), Axis::Fixed(WIDTH)])));
    let count = graph.add_input(TensorInfo::new("count", DType::F32, Some(vec![Axis::Fixed(2)])));
    let diagonal = (0..WIDTH * WIDTH).map(|at| if at / WIDTH == at % WIDTH { 2.0_f32 } else { 0.0 });
    let weight = graph.add_constant(Tensor::new([WIDTH, WIDTH], diagonal.collect()).unwrap());
    let row = graph.apply("before", Op::MatMul { activation: None }, &[x, weight]).unwrap();
    let shape = graph.apply("shape", Op::Cast(DType::I64), &[count]).unwrap();
    let rows = graph.apply("repeat", Op::Expand, &[row, shape]).unwrap();
    let y = graph.apply("after", Op::MatMul { activation: None }, &[rows, weight]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

fn inputs(count: usize) -> [(&'static str, Tensor); 2] {
    let x = Tensor::new([1, WIDTH], vec![count as f32; WIDTH]).unwrap();
    [("x", x), ("count", Tensor::vector(vec![count as f32, 1.0]))]
}

fn assert_repeated(answer: Inference, count: usize) {
    assert_eq!(
        answer.wait().unwrap()["y"],
        Tensor::new([count, WIDTH], vec![4.0 * count as f32; count * WIDTH]).unwrap()
    );
}

#[test_needing(vulkan)]
fn more_lengths_than_a_model_keeps_plans_need_no_compile_and_leave_nothing_to_the_cpu() {
    let rig = Rig::vulkan();
    let engine = rig.start();
    let model = engine.load("model", repeater()).wait().unwrap();
    let pipelines = device(&engine).pipelines;
    let requests: Vec<_> = (2..80).map(|count| (count, model.infer(inputs(count)))).collect();
    requests.into_iter().for_each(|(count, request)| assert_repeated(request, count));
    assert_eq!((device(&engine).pipelines, model.stats().fallbacks), (pipelines, Vec::new()));

    let kernels = model.profile(inputs(5)).wait().unwrap();
    for name in ["before", "after"] {
        assert_mentions(&Vec::from_iter(kernels.iter().map(|kernel| &kernel.label)), name);
    }
    rig.finish(engine);
}

#[test_needing(vulkan)]
fn a_later_stage_evicts_other_models_or_fails_alone() {
    const ROWS: usize = 10_000;
    let rig = Rig::vulkan();
    let engine = rig.builder().memory_budget(8 << 20).start().unwrap();
    let models: [Model; 2] = ["first", "second"].map(|name| engine.load(name, repeater()).wait().unwrap());
    for _ in 0..3 {
        let requests = models.each_ref().map(|model| [ROWS, 3].map(|count| (count, model.infer(inputs(count)))));
        requests.into_iter().flatten().for_each(|(count, request)| assert_repeated(request, count));
    }
    assert!(device(&engine).peak_reserved_bytes <= 8 << 20);
    assert_fails(models[0].infer(inputs(100 * ROWS)).wait(), vkserve::ErrorKind::OutOfMemory, "");
    assert_repeated(models[0].infer(inputs(7)), 7);
    rig.finish(engine);
}
