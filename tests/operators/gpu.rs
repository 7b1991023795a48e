//! Tests of the Vulkan back end beyond the table of cases: compiles, submissions, fusion and exact rounding.

use std::sync::Arc;

use test_macros::test_needing;
use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, IoSlot, TestOverrides};
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::graph::{Binary, Cell, Direction, Graph, Op, Recurrence, Unary, ValueId};
use vkserve::testing::optimize::optimize;
use vkserve::{DType, ErrorKind, Precision, Tensor, f16};

use crate::builder::{Builder, ORDINARY, PLAIN, Source, Table};
use crate::cases::control_flow::matmul_graph;
use crate::common::hazards;
use crate::harness::Target;

fn build(case: impl Fn(&mut Builder) -> ValueId + 'static) -> (Arc<Graph>, Vec<Vec<Tensor>>) {
    let (graph, rounds) = Table::default().add("gpu", case).build(false);
    (Arc::new(graph), rounds)
}

/// A plain cell on one sequence of 640 steps, and then on three of one step.
fn long_sequence(g: &mut Builder) -> ValueId {
    let x = g.input_per_round(|g, round| g.random(if round == 0 { &[640, 1, 4] } else { &[1, 3, 4] }, ORDINARY));
    let [w, r] = [4, 16].map(|depth| g.weights(Source::Constant, &[1, 16, depth], depth));
    let direction = Direction::Forward;
    let activations = vec![Unary::Tanh];
    g.op(Op::Recurrent(Recurrence { cell: Cell::Rnn, direction, activations, clip: None }), &[x, w, r])
}

#[test_needing(vulkan)]
fn a_sequence_of_any_length_costs_no_compile_and_a_long_one_is_cut_into_submissions() {
    let diagnostics =
        Diagnostics::new(TestOverrides { submission_flops: Some(5_000_000), ..TestOverrides::default() }, false);
    let device = Target::PortableF32.open(diagnostics.clone());
    let (graph, rounds) = build(long_sequence);
    let mut runner = device.clone().load(graph, Precision::F32).unwrap();
    let pipelines = device.status().pipelines;
    rounds.iter().for_each(|inputs| drop(runner.run(inputs.clone()).unwrap()));
    assert_eq!((device.status().pipelines, &runner.status().fallbacks[..]), (pipelines, &[][..]));

    // Each of the ten runs of 64 steps nearly fills a submission.
    diagnostics.faults.inject(FaultSite::Submit, 9, Fault::Fail(ErrorKind::Internal));
    assert_eq!(runner.run(rounds[0].clone()).unwrap_err().to_string(), "injected fault at Submit");
}

#[test_needing(vulkan, matrix)]
fn a_norm_is_fused_into_a_small_matmul_but_not_a_large_one_and_neither_costs_a_compile() {
    let limits = TestOverrides { mma: Some(true), variant: Some(1), ..TestOverrides::default() };
    let device = Target::MmaF16.open(Diagnostics::new(limits, false));
    let (graph, _) = build(|g| {
        let x = g.varying([&[1, 8], &[2, 8]]);
        let inputs = [g.linear(x, [8, 8], PLAIN), g.graph.add_constant(Tensor::vector(vec![1.0_f32; 8]))];
        let x = g.op(Op::Normalize { axes: vec![-1], epsilon: 1e-5, center: true }, &inputs);
        g.linear(x, [8, 64], PLAIN)
    });
    let mut runner = device.clone().load(graph, Precision::F16).unwrap();
    let loaded = (device.status().pipelines, runner.packed_model().chunks().len());
    let dispatches = [3, 1 << 16].map(|rows| {
        runner.plan(IoSlot::default(), &[vec![rows, 8]]).unwrap();
        runner.status().dispatches
    });
    // Both counts include the copy of the input. Only the large output is copied.
    assert_eq!(dispatches, [3, 5]);
    assert_eq!((device.status().pipelines, runner.packed_model().chunks().len()), loaded);
}

#[test]
fn only_the_branch_that_is_taken_is_planned_with_its_weights_on_the_device() {
    let (graph, _) = build(|g| {
        let inputs = [g.input_per_round(|_, _| Tensor::scalar(true)), g.input(&[3, 16])];
        let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [16, 8]) };
        g.op(op, &inputs)
    });
    let cpu_pool = CpuPool::new(Some(1));
    let graph = optimize(Graph::clone(&graph), &|op, inputs| cpu_pool.evaluate(op, inputs)).unwrap();
    // The first stage is empty, and each kind of device has a plan for each branch.
    let plans = hazards::plans(&graph, &[vec![], vec![3, 16]]);
    let counts = plans.iter().map(|plan| (plan.weights().count(), plan.literals.len(), plan.fallbacks.len()));
    assert_eq!(Vec::from_iter(counts), [(0, 0, 0), (1, 0, 0), (1, 0, 0)].repeat(3));
}

#[test_needing(vulkan)]
fn every_float_around_every_half_is_stored_as_the_nearest_one_in_hardware_and_in_software() {
    let halves = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|half| half.is_finite());
    let mut values = vec![f32::INFINITY, f32::NEG_INFINITY, 1e5, -3e38, 1e-30];
    for half in halves {
        let step = (half.abs().log2().floor().max(-14.0) - 10.0).exp2();
        let tie = half + step.copysign(half) / 2.0;
        values.extend([half, tie.next_down(), tie, tie.next_up()]);
    }
    let expected = Tensor::vector(values.iter().map(|&value| f16::from_f32(value)).collect());
    for rounds_in_software in [false, true] {
        let diagnostics = Diagnostics::new(TestOverrides { rounds_in_software, ..TestOverrides::default() }, false);
        let device = Target::PortableF32.open(diagnostics);
        let listed = values.clone();
        let (graph, rounds) = build(move |g| {
            let x = g.listed(&[listed.len()], &listed);
            g.op(Op::Cast(DType::F16), &[x])
        });
        let outputs = device.load(graph, Precision::F32).unwrap().run(rounds[0].clone()).unwrap();
        assert!(outputs[0] == expected, "rounding in software: {rounds_in_software}");
    }
}

/// The outputs of `graph` on the CPU and on Vulkan.
fn on_both(graph: &Arc<Graph>, inputs: &[Tensor]) -> [Vec<Tensor>; 2] {
    let run = |target: Target| {
        let device = target.open(Diagnostics::new(TestOverrides::default(), true));
        let mut runner = device.load(graph.clone(), Precision::F32).unwrap();
        let outputs = runner.run(inputs.to_vec()).unwrap();
        assert_eq!(runner.status().fallbacks[..], [] as [String; 0]);
        outputs
    };
    [run(Target::Cpu), run(Target::PortableF32)]
}

#[test_needing(vulkan)]
fn an_i64_at_or_beside_a_tie_becomes_the_nearest_f32() {
    let ties = [(1_i64 << 31) + 128, (1 << 40) + (1 << 16), (1 << 40) + (3 << 16), (1 << 62) + (1 << 38)];
    let mut integers: Vec<_> = ties.iter().flat_map(|&tie| [tie - 1, tie, tie + 1, -tie - 1]).collect();
    integers.extend([i64::MIN, i64::MAX, -1, 0]);
    let nearest = Tensor::vector(integers.iter().map(|&integer| integer as f32).collect());
    let (graph, rounds) = build(move |g| {
        let x = g.listed(&[integers.len()], &integers);
        g.op(Op::Cast(DType::F32), &[x])
    });
    let outputs = on_both(&graph, &rounds[0]);
    assert_eq!(outputs, [[nearest.clone()], [nearest]]);
}

#[test_needing(vulkan)]
fn each_instruction_of_a_fused_chain_rounds_on_its_own() {
    let (graph, rounds) = build(|g| {
        let x = g.listed(&[4], &[0.25_f32, 1.75, -2.5, 3.0]);
        let shift = g.scalar(12_582_912.0_f32);
        let shifted = g.binary(Binary::Add, x, shift);
        g.binary(Binary::Sub, shifted, shift)
    });
    let whole = Tensor::vector(vec![0.0_f32, 2.0, -2.0, 3.0]);
    assert_eq!(on_both(&graph, &rounds[0]), [[whole.clone()], [whole]]);
}

#[test_needing(vulkan)]
fn a_fused_chain_costs_no_compile_at_any_shape() {
    let device = Target::PortableF32.open(Diagnostics::new(TestOverrides::default(), false));
    let (graph, _) = build(|g| {
        let x = g.varying([&[1, 2, 6], &[2, 3, 6]]);
        let bias = g.constant(&[6]);
        let x = g.binary(Binary::Add, x, bias);
        let x = g.transpose(x, &[1, 0, 2]);
        let x = g.reshape(x, &[-1, 3]);
        let [first, last] = [[0, 1, 1], [-1, i64::MAX, 1]].map(|range| g.slice(x, 0, range));
        let ends = g.binary(Binary::Mul, first, last);
        g.binary(Binary::Sub, x, ends)
    });
    let mut runner = device.clone().load(graph, Precision::F32).unwrap();
    let pipelines = device.status().pipelines;
    for shape in [[1, 1, 6], [1, 9, 6], [5, 1, 6], [4, 7, 6]] {
        runner.plan(IoSlot::default(), &[shape.to_vec()]).unwrap();
    }
    assert_eq!(device.status().pipelines, pipelines);
}

#[test_needing(vulkan)]
fn a_logarithm_is_within_one_unit_in_the_last_place_and_exact_for_powers_of_two() {
    let powers = (-126..128).map(|exponent| 2_f32.powi(exponent));
    let values: Vec<_> = powers.chain((1..20_000).map(|step| step as f32 / 4999.0)).collect();
    let (graph, rounds) = build(move |g| {
        let x = g.listed(&[values.len()], &values);
        g.unary(Unary::Log, x)
    });
    let [_, outputs] = on_both(&graph, &rounds[0]);
    for (at, (x, &got)) in rounds[0][0].iter_f64().zip(outputs[0].as_slice::<f32>().unwrap()).enumerate() {
        let steps = got.to_bits().abs_diff((x.ln() as f32).to_bits());
        assert!(steps <= u32::from(at >= 254), "the logarithm of {x} is {steps} steps off");
    }
}

#[test_needing(vulkan)]
fn a_seed_gives_the_same_noise_on_every_device() {
    let (graph, _) = build(|g| {
        let shape = g.list(&[7, 1001]);
        g.op(Op::Random { seed: Some(0x0123_4567_89ab_cdef) }, &[shape])
    });
    let [on_cpu, on_gpu] = on_both(&graph, &[]);
    assert_eq!(on_cpu, on_gpu);
}
