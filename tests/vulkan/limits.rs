//! Requests at and over what a device allows.

use super::*;
use test_macros::test_needing;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::testing::graph::{Binary, Padding, PoolKind, Reduction, ValueId, Window};
use vkserve::testing::plan::{Narrowing, Plan, PlanConfig, Storage, plan};
use vkserve::{ErrorKind, Precision};

#[test_needing(vulkan)]
fn a_tensor_over_the_allocation_limit_is_refused_by_name_and_the_next_request_is_served() {
    let device = open(TestOverrides { buffer_bytes: Some(1 << 20), ..TestOverrides::default() }, None);
    let mut runner = device.load(doubler(), Precision::F32).unwrap();
    let error = runner.run(vec![rows(20_000)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        error.to_string(),
        "node \"double\" (MatMul): a tensor of shape [20000,16] takes 1280000 bytes; the device's limit is 1048576"
    );
    assert_doubles(&mut runner, 100);
}

#[test_needing(vulkan)]
fn weights_over_the_allocation_limit_are_spread_over_several_buffers() {
    let device = open(TestOverrides { buffer_bytes: Some(1 << 16), ..TestOverrides::default() }, None);
    const LEN: usize = 5000;
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Fixed(LEN)])));
    let sum = (1..=8).fold(x, |sum, term| {
        let term = graph.add_constant(Tensor::vector(vec![term as f32; LEN]));
        graph.apply("add", Op::Binary(Binary::Add), &[sum, term]).unwrap()
    });
    graph.add_output("sum", sum);
    let mut runner = device.load(Arc::new(graph), Precision::F32).unwrap();
    assert_eq!(runner.run(vec![Tensor::vector(vec![0.5_f32; LEN])]).unwrap(), [Tensor::vector(vec![36.5_f32; LEN])]);
}

#[test_needing(vulkan)]
fn long_work_is_cut_into_several_submissions() {
    let adapter = common::adapter();
    let diagnostics =
        Diagnostics::new(TestOverrides { submission_flops: Some(100_000), ..TestOverrides::default() }, false);
    let desc = DeviceDesc { diagnostics: diagnostics.clone(), ..DeviceDesc::default() };
    let device = vulkan::open(&adapter, &desc, CpuPool::new(Some(1))).unwrap();
    let mut runner = device.load(doubler(), Precision::F32).unwrap();
    assert_doubles(&mut runner, 1000);

    // The matmul alone is 512,000 operations, so there must be a sixth submission for this fault to strike.
    diagnostics.faults.inject(FaultSite::Submit, 5, Fault::Fail(ErrorKind::Internal));
    assert_eq!(runner.run(vec![rows(1000)]).unwrap_err().to_string(), "injected fault at Submit");
    assert_doubles(&mut runner, 1000);
}

const CONFIG: PlanConfig = PlanConfig {
    is_batch_invariant: false,
    narrowing: Narrowing::Everywhere,
    max_f32_head_dim: 0,
    storage: Storage::F16,
    vector_width: 8,
    mma_weights: true,
    prefers_wgmma: false,
    code_order: None,
    max_fused_norm_outputs: 0,
    max_head_dim: 128,
    buffer_bytes: 1 << 31,
    max_precomputed_bytes: u64::MAX,
    guard_bytes: 0,
};

/// Plans a one-element input, expanded to `shape`, and whatever `build` makes of that.
fn plan_expanded(shape: &[i64], build: impl Fn(&mut Graph, ValueId, ValueId) -> ValueId) -> vkserve::Result<Plan> {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Fixed(1); shape.len()])));
    let sizes = graph.add_constant(Tensor::vector(shape.to_vec()));
    let expanded = graph.apply("expand", Op::Expand, &[x, sizes]).unwrap();
    let y = build(&mut graph, x, expanded);
    graph.add_output("y", y);
    plan(&graph, &[vec![1; shape.len()]], CONFIG, &|op, _| panic!("{op:?} is not constant"))
}

#[test]
fn a_broadcast_that_kernels_could_not_count_is_refused() {
    for shape in [[65_536, 65_536], [65_535, 65_537], [(1 << 59) + 1, 1]] {
        let sum = Op::Reduce { kind: Reduction::Sum, keep_axes: false };
        let error =
            plan_expanded(&shape, |graph, _, wide| graph.apply("sum", sum.clone(), &[wide]).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert!(error.to_string().starts_with("node \"expand\" (Expand): a tensor of shape"), "{error}");
    }
}

#[test]
fn a_window_out_of_all_proportion_never_reaches_a_kernel() {
    let window = |stride, pad| Window {
        strides: vec![stride; 2],
        dilations: vec![1; 2],
        padding: Padding::Explicit(vec![(pad, pad); 2]),
    };
    let pool = |size: usize| Op::Pool {
        kind: PoolKind::Max,
        kernel: vec![size; 2],
        window: window(1, size as isize / 2),
        ceil: false,
    };
    let transposed =
        |stride, pad| Op::ConvTranspose { window: window(stride, pad), groups: 1, output_padding: vec![0; 2] };
    for (op, taps) in [(pool(46_340), 1), (pool(65_536), 1), (transposed(1, 4000), 8001), (transposed(8000, 0), 1)] {
        let operands = if matches!(op, Op::Pool { .. }) { 1 } else { 2 };
        let build = |graph: &mut Graph, x, weight| graph.apply("window", op.clone(), &[x, weight][..operands]).unwrap();
        let fallbacks = plan_expanded(&[1, 1, taps, taps], build).unwrap().fallbacks;
        assert!(fallbacks[0].ends_with("its window is too large for the GPU's kernel"), "{op:?}");
    }
}

#[test]
fn the_tensors_that_a_plan_precomputes_count_together_against_its_limit() {
    let mut graph = Graph::default();
    let bounds = [0_i64, 1000, 1].map(|bound| graph.add_constant(Tensor::scalar(bound)));
    for name in ["first", "second"] {
        let positions = graph.apply(name, Op::Range, &bounds).unwrap();
        graph.add_output(name, positions);
    }
    let cpu_pool = CpuPool::new(Some(1));
    let plan_within = |max_precomputed_bytes| {
        plan(&graph, &[], PlanConfig { max_precomputed_bytes, ..CONFIG }, &|op, inputs| cpu_pool.evaluate(op, inputs))
    };
    assert_eq!(plan_within(16_000).unwrap().known.len(), 2);
    let error = plan_within(15_999).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        error.to_string(),
        "node \"second\" (Range): its plan needs 16000 bytes on the host; the budget allows 15999"
    );
}
