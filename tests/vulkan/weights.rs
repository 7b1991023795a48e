//! Weights reach the device by either way, also in memory that a parked model has left.

use super::*;
use test_macros::test_needing;
use vkserve::Precision;
use vkserve::testing::backend::Release;

/// The weights take several parts of a parallel copy and several staging buffers, and the last of each is not full.
const SIDE: usize = 1100;

/// A model whose weights differ with `seed`, and the sums of their columns.
fn summer(device: &Arc<dyn Device>, seed: usize) -> (Runner, Tensor) {
    let element = |at: usize| ((at + seed) % 251 + seed) as f32;
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Fixed(1), Axis::Fixed(SIDE)])));
    let w = graph.add_constant(Tensor::new([SIDE, SIDE], (0..SIDE * SIDE).map(element).collect()).unwrap());
    let y = graph.apply("sum", Op::MatMul { activation: None }, &[x, w]).unwrap();
    graph.add_output("y", y);
    let sum = |column: usize| (0..SIDE).map(|row| element(row * SIDE + column)).sum::<f32>();
    let runner = device.clone().load(Arc::new(graph), Precision::F32).unwrap();
    (runner, Tensor::new([1, SIDE], (0..SIDE).map(sum).collect()).unwrap())
}

#[test_needing(vulkan)]
fn models_that_take_turns_in_the_same_memory_each_get_their_own_weights() {
    for stages_weights in [false, true] {
        let device = open(TestOverrides { stages_weights, ..TestOverrides::default() }, None);
        let mut models = [1, 2].map(|seed| summer(&device, seed));
        let ones = Tensor::new([1, SIDE], vec![1.0_f32; SIDE]).unwrap();
        for turn in 0..6 {
            let (runner, sums) = &mut models[turn % 2];
            assert!(runner.run(vec![ones.clone()]).unwrap()[0] == *sums, "turn {turn}, staged: {stages_weights}");
            runner.release(Release::All).unwrap();
        }
    }
}

#[test_needing(vulkan)]
fn parking_frees_no_block_that_the_next_page_in_would_allocate_again() {
    let device = open(TestOverrides::default(), None);
    let mut runners = [1, 2, 3, 4].map(|seed| summer(&device, seed).0);
    for runner in &mut runners {
        runner.run(vec![Tensor::new([1, SIDE], vec![1.0_f32; SIDE]).unwrap()]).unwrap();
    }
    let resident = device.status().reserved_bytes;
    for runner in &mut runners {
        runner.release(Release::All).unwrap();
    }
    assert_eq!((device.status().memory_bytes, device.status().reserved_bytes), (0, resident));
    drop(runners);
    assert!(device.status().reserved_bytes < resident);
}
