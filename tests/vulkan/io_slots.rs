//! Runs that overlap on the host, runs in slices, and memory that changes hands.

use test_macros::test_needing;
use vkserve::Precision;
use vkserve::testing::backend::{BatchedInput, Bound, IoSlot, Release, RunDriver, RunStep};
use vkserve::testing::graph::Binary;

use super::*;

/// `x + 8`, in eight kernels, for any number of rows.
fn chain() -> Arc<Graph> {
    let mut graph = Graph::default();
    let mut x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None), Axis::Fixed(WIDTH)])));
    let identity = (0..WIDTH * WIDTH).map(|at| f32::from(at % (WIDTH + 1) == 0));
    let w = graph.add_constant(Tensor::new([WIDTH, WIDTH], identity.collect()).unwrap());
    let ones = graph.add_constant(Tensor::vector(vec![1.0_f32; WIDTH]));
    for _ in 0..8 {
        x = graph.apply("step", Op::MatMul { activation: None }, &[x, w, ones]).unwrap();
    }
    graph.add_output("y", x);
    Arc::new(graph)
}

fn filled(count: usize, value: f32) -> Tensor {
    Tensor::new([count, WIDTH], vec![value; count * WIDTH]).unwrap()
}

fn bind(runner: &mut Runner, io_slot: IoSlot, count: usize) -> Bound {
    let planned = runner.plan(io_slot, &[vec![count, WIDTH]]).unwrap();
    runner.ensure_resident(planned).unwrap()
}

/// The actor sleeps during a submission only if that is not cut short.
#[test_needing(vulkan)]
fn only_submissions_that_end_before_their_slice_are_cut_short() {
    let marks = |submission_flops, slices| {
        let device = open(TestOverrides { submission_flops, ..TestOverrides::default() }, None);
        let mut runner = device.load(chain(), Precision::F32).unwrap();
        let bound = bind(&mut runner, IoSlot::default(), 300);
        let mut staged = runner.stage(bound, vec![filled(300, 0.0).into()], Arc::default()).unwrap();
        let mut marks = Vec::new();
        loop {
            let submitted = runner.submit(staged, slices).unwrap();
            marks.push(submitted.is_cut_short());
            let RunStep::SubmitAgain(rest) = runner.wait(submitted).unwrap() else { return marks };
            staged = rest;
        }
    };
    assert_eq!(marks(None, 4), [false; 4]);
    let limited = marks(Some(200_000), 1);
    assert!(matches!(&limited[..], [true, middle @ .., false] if !middle.contains(&false)), "{limited:?}");
}

#[test_needing(vulkan)]
fn one_io_slot_is_staged_and_read_while_the_other_runs_whole_or_in_slices() {
    let device = open(TestOverrides::default(), None);
    let mut runner = device.load(chain(), Precision::F32).unwrap();
    let mut io_slot = IoSlot::default();
    let sizes = [5, 300];
    for io_slot in [io_slot, io_slot.other()] {
        bind(&mut runner, io_slot, sizes[io_slot.index()]);
    }
    let stage = |runner: &mut Runner, io_slot: IoSlot, value: usize| {
        let bound = runner.try_bind(io_slot, &[vec![sizes[io_slot.index()], WIDTH]]).unwrap();
        runner.stage(bound, vec![filled(sizes[io_slot.index()], value as f32).into()], Arc::default()).unwrap()
    };

    let mut staged = stage(&mut runner, io_slot, 0);
    let mut finished = None;
    for (round, slices) in [1, 1, 4, 4, 2, 1].into_iter().enumerate() {
        let mut submitted = runner.submit(staged, slices).unwrap();
        if let Some(before) = round.checked_sub(1) {
            let expected = filled(sizes[io_slot.other().index()], before as f32 + 8.0);
            assert_eq!(runner.read_outputs(finished.unwrap()).unwrap(), [expected]);
        }
        staged = stage(&mut runner, io_slot.other(), round + 1);
        let mut submissions = 1;
        finished = loop {
            submitted = match runner.wait(submitted).unwrap() {
                RunStep::SubmitAgain(rest) => runner.submit(rest, slices).unwrap(),
                RunStep::CpuNodes(_) | RunStep::NextStage(_) => panic!("the GPU has every node, in one stage"),
                RunStep::OutOfMemory(_) => panic!("a run on a GPU has its memory before it starts"),
                RunStep::Finished(finished) => break Some(finished),
            };
            submissions += 1;
        };
        assert_eq!(submissions, slices);
        io_slot = io_slot.other();
    }
    // The validation layer would object if this freed anything early.
    runner.submit(staged, 1).unwrap();
    drop(runner);
    assert_eq!(vulkan::validation_messages(), [""; 0]);
}

#[test_needing(vulkan)]
fn a_large_batch_is_staged_from_its_pieces_in_order() {
    let device = open(TestOverrides::default(), None);
    let mut runner = device.load(doubler(), Precision::F16).unwrap();
    let io_slot = IoSlot::default();
    let x = rows(40_000);
    let mut batch = BatchedInput::from(x.rows(0..1).unwrap());
    [1..34, 34..39_999, 39_999..40_000].into_iter().for_each(|rows| batch.push(x.rows(rows).unwrap()).unwrap());
    let bound = bind(&mut runner, io_slot, 40_000);
    let staged = runner.stage(bound, vec![batch], Arc::default()).unwrap();
    let RunStep::Finished(finished) = runner.submit_and_wait(staged).unwrap() else { panic!("the run was sliced") };
    let expected: Vec<_> = x.as_slice::<f32>().unwrap().iter().map(|x| (2.0 * x).max(0.0)).collect();
    assert!(runner.read_outputs(finished).unwrap()[0].as_slice::<f32>().unwrap() == expected);
}

#[test_needing(vulkan)]
fn weights_of_several_staging_buffers_arrive_whole_also_after_a_park() {
    const LEN: usize = (5 << 20) / 4 + 3;
    let device = open(TestOverrides { stages_weights: true, ..TestOverrides::default() }, None);
    let mut graph = Graph::default();
    let table = Tensor::vector((0..LEN).map(|at| at as f32).collect());
    let operands =
        [graph.add_input(TensorInfo::new("x", DType::F32, Some(Vec::new()))), graph.add_constant(table.clone())];
    let y = graph.apply("scale", Op::Binary(Binary::Mul), &operands).unwrap();
    graph.add_output("y", y);
    let mut runner = device.load(Arc::new(graph), Precision::F32).unwrap();
    for _ in 0..2 {
        assert!(runner.run(vec![Tensor::scalar(1.0_f32)]).unwrap()[0] == table);
        runner.release(Release::All).unwrap();
    }
}

#[test_needing(vulkan)]
fn a_model_takes_over_what_a_parked_one_has_set_aside_and_an_unload_frees_that() {
    const MANY: usize = 300_000;
    let device = open(TestOverrides::default(), None);
    let [mut first, mut second] = [(); 2].map(|()| device.clone().load(doubler(), Precision::F32).unwrap());
    assert_doubles(&mut first, MANY);
    let reserved = device.status().reserved_bytes;
    first.release(Release::All).unwrap();
    let set_aside = device.status().reserved_bytes;
    assert_eq!(device.status().memory_bytes, 0);

    assert_doubles(&mut second, MANY);
    assert_eq!(device.status().peak_reserved_bytes, reserved);
    second.release(Release::All).unwrap();
    drop(second);
    assert!(device.status().reserved_bytes <= set_aside - (3 * MANY * WIDTH * 4) as u64);
    assert_doubles(&mut first, 3);
}
