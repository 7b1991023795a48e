//! Sequences: their order, their state, their limits, and every way in which one ends.

use std::time::Duration;

use test_macros::test_on;
use vkserve::ErrorKind::{self, DeadlineExceeded, InvalidInput, ModelUnavailable, Overloaded, SequenceLost};
use vkserve::testing::backend::scripted::Script;
use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::testing::graph::{Graph, Op};
use vkserve::{Axis, DType, DeviceChoice, Engine, Model, ModelSpec, Sequence, State, Tensor, TensorInfo};

use crate::common::relative_error;
use crate::rig::*;

fn start(rig: &Rig, spec: ModelSpec) -> (Engine, Model) {
    let engine = rig.start();
    let model = engine.load("model", spec).wait().unwrap();
    (engine, model)
}

/// A model that appends `x` of `[batch,new]` to each of `caches`, which are pairs of an input and an output.
fn appender(caches: &[[&str; 2]], past_axis: Option<&str>) -> ModelSpec {
    let mut graph = Graph::default();
    let axes =
        |length: Option<&str>| Some(vec![Axis::Dynamic(Some("batch".into())), Axis::Dynamic(length.map(Into::into))]);
    let x = graph.add_input(TensorInfo::new("x", DType::F32, axes(Some("new"))));
    for (index, [input, output]) in caches.iter().enumerate() {
        let past = graph.add_input(TensorInfo::new(*input, DType::F32, axes(past_axis)));
        let present = graph.apply("append", Op::Concat { axis: 1 }, &[past, x]).unwrap();
        graph.add_output(output, present);
        graph.add_output(&format!("all{index}"), present);
    }
    ModelSpec::graph(graph)
}

fn column(values: &[f32]) -> Tensor {
    Tensor::new([1, values.len()], values.to_vec()).unwrap()
}

#[test_on(cpu, scripted, vulkan)]
fn a_thousand_sequences_with_steps_sent_ahead_each_keep_their_own_order_and_state(rig: Rig) {
    let (engine, model) = start(&rig, accumulator(1).queue_capacity(64));
    let sequences: Vec<_> = (0..1000).map(|_| model.open_sequence().unwrap()).collect();
    let step_of_all =
        |round: u16| (0_u16..).zip(&sequences).map(move |(number, sequence)| add(sequence, number + round));
    let rounds: Vec<Vec<_>> = (0..4).map(|round| step_of_all(round).collect()).collect();
    // The last steps are read first, so nothing depends on a caller that polls.
    for (round, steps) in (0..4).zip(rounds).rev() {
        for (number, step) in (0..).zip(steps) {
            assert_total(step.wait(), (0..=round).map(|round| number + round).sum());
        }
    }
    let stats = model.stats();
    assert_eq!((stats.sequences, stats.state_bytes, stats.requests.succeeded), (1000, 32_000, 4000));
    drop(sequences);
    eventually("the state is free", || (model.stats().sequences, model.stats().state_bytes) == (0, 0));
    assert_total(add(&model.open_sequence().unwrap(), 5).wait(), 5);
    rig.finish(engine);
}

#[test]
fn steps_of_different_sequences_share_a_batch_with_ordinary_requests() {
    let rig = Rig::scripted();
    let (engine, model) = start(&rig, accumulator(1));
    let ordinary = || model.infer([("x", filled(1.0)), ("sum", filled(2.0))]);
    let sequences = [(); 3].map(|()| model.open_sequence().unwrap());
    let (steps, beside) =
        rig.behind(ordinary, || (sequences.each_ref().map(|it| [add(it, 1), add(it, 2)]), ordinary()));
    for [first, second] in steps {
        assert_total(second.wait(), 3);
        assert_total(first.wait(), 1);
    }
    assert_eq!(beside.wait().unwrap()["total"], filled(3.0));
    assert_eq!((model.stats().batches, model.stats().rows), (3, 8));
    rig.finish(engine);
}

#[test]
fn a_state_may_be_given_at_first_replaced_later_and_returned() {
    let (_engine, model) = start(&Rig::cpu(), accumulator(1));
    let sequence = model.open_sequence_with([State::new("sum", "total").initial(filled(10.0)).returned(true)]).unwrap();
    assert_eq!(add(&sequence, 1).wait().unwrap()["total"], filled(11.0));
    sequence.infer([("x", filled(1.0)), ("sum", filled(50.0))]).wait().unwrap();
    let last = add(&sequence, 1);
    drop(sequence);
    assert_eq!(last.wait().unwrap()["total"], filled(52.0));
}

#[test_on(cpu, vulkan)]
fn a_decoders_cache_is_recognised_and_begins_empty(rig: Rig) {
    let caches =
        [["past_key_values.0.key", "present.0.key"], ["past_key_values.0.encoder.key", "present.0.encoder.key"]];
    let (engine, model) = start(&rig, appender(&caches, Some("past_length")));
    let sequence = model.open_sequence().unwrap();
    sequence.infer([("x", column(&[1.0, 2.0]))]).wait().unwrap();
    sequence.infer([("x", column(&[3.0]))]).wait().unwrap();
    let outputs = Vec::from_iter(sequence.infer([("x", column(&[4.0]))]).wait().unwrap());
    // An encoder's cache stays as the first step has left it.
    assert_eq!(outputs, [("all0".into(), column(&[1.0, 2.0, 3.0, 4.0])), ("all1".into(), column(&[1.0, 2.0, 4.0]))]);
    rig.finish(engine);
}

/// One head of attention over a cache of its inputs.
fn decoder() -> ModelSpec {
    let mut graph = Graph::default();
    let mut input = |name: &str, length: &str| {
        let axes = vec![Axis::Dynamic(Some("batch".into())), Axis::Dynamic(Some(length.into())), Axis::Fixed(WIDTH)];
        graph.add_input(TensorInfo::new(name, DType::F32, Some(axes)))
    };
    let (x, past) = (input("x", "new"), input("past", "past_length"));
    let present = graph.apply("append", Op::Concat { axis: 1 }, &[past, x]).unwrap();
    let attention = Op::Attention { scale: 1.0, zero_masked_rows: false };
    let y = graph.apply("attend", attention, &[x, present, present]).unwrap();
    graph.add_output("present", present);
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

#[test_on(cpu, vulkan)]
fn a_sequence_sees_neither_poisoned_memory_nor_the_cache_of_another(rig: Rig) {
    let tokens = |count: usize, value: f32| Tensor::new([1, count, WIDTH], vec![value; count * WIDTH]).unwrap();
    for poisons_memory in [false, true] {
        let rig = rig.clone().with_diagnostics(Diagnostics::new(TestOverrides::default(), poisons_memory));
        let (engine, model) = start(&rig, decoder());
        let fill_with_nan = |sequence: &Sequence, count| sequence.infer([("x", tokens(count, f32::NAN))]);
        let earlier = model.open_sequence().unwrap();
        for count in [3, 1, 60] {
            fill_with_nan(&earlier, count).wait().unwrap();
        }
        drop(earlier);

        let [clean, neighbour] = [(); 2].map(|()| model.open_sequence().unwrap());
        // Each step scores all keys alike, and so gets the mean of the cache.
        for (count, value, mean) in [(3, 8.0, 8.0), (1, 0.0, 6.0), (4, 0.0, 3.0)] {
            let beside = fill_with_nan(&neighbour, count);
            let outputs = clean.infer([("x", tokens(count, value))]).wait().unwrap();
            let expected = vec![mean; count * WIDTH];
            assert!(relative_error(outputs["y"].as_slice().unwrap(), &expected) < 1e-6, "{:?}", outputs["y"]);
            beside.wait().unwrap();
        }
        drop([clean, neighbour]);
        rig.finish(engine);
    }
}

#[test]
fn a_first_state_whose_shape_was_guessed_wrongly_is_an_error() {
    let (_engine, model) = start(&Rig::cpu(), appender(&[["cache", "next"]], None));
    assert_fails(model.open_sequence(), InvalidInput, "has no KV cache, and no `state` option");
    let sequence = model.open_sequence_with([State::new("cache", "next")]).unwrap();
    assert_fails(sequence.infer([("x", column(&[1.0]))]).wait(), InvalidInput, "give it in the first step");
    let outputs = sequence.infer([("x", column(&[1.0])), ("cache", column(&[]))]).wait().unwrap();
    assert_eq!(outputs["all0"], column(&[1.0]));
}

#[test]
fn states_that_do_not_fit_the_model_are_refused_by_name() {
    let (engine, model) = start(&Rig::cpu(), accumulator(1));
    for (states, cause) in [
        (vec![State::new("s", "total")], "no input \"s\""),
        (vec![State::new("sum", "t")], "no output \"t\""),
        (vec![State::new("sum", "total").initial(column(&[1.0]))], "has shape [1,1]"),
        (vec![State::new("sum", "total"), State::new("sum", "y")], "two states feed the input \"sum\""),
    ] {
        assert_fails(model.open_sequence_with(states), InvalidInput, cause);
    }
    let pictures = convolver(4).state(State::new("x", "z"));
    assert_fails(
        engine.load("other", pictures).wait(),
        InvalidInput,
        "a sequence's state: the model has no output \"z\"",
    );
    let other = load(&engine, "other", 1);
    let step = other.request().step(&model.open_sequence().unwrap(), [("x", filled(1.0))]);
    assert_fails(step.wait(), InvalidInput, "belongs to model \"model\"");
}

#[test]
fn a_step_that_fails_leaves_the_state_and_fails_the_steps_behind_it() {
    let rig = Rig::scripted();
    let (engine, model) = start(&rig, accumulator(1).queue_capacity(3));
    let sequence = model.open_sequence().unwrap();
    assert_fails(sequence.infer([("x", column(&[1.0]))]).wait(), InvalidInput, "has shape [1,1]");

    let hold = rig.script().hold(FaultSite::Wait);
    let running = add(&sequence, 1);
    hold.reached();
    let late = model.request().timeout(AMPLE).step(&sequence, [("x", filled(10.0))]);
    let behind = add(&sequence, 100);
    assert_fails(add(&sequence, 1000).wait(), Overloaded, "has 3 steps waiting");
    assert_fails(late.wait(), DeadlineExceeded, "earlier steps did not end in time");
    assert_fails(behind.wait(), DeadlineExceeded, "an earlier step of the sequence failed");
    drop(hold);
    assert_total(running.wait(), 1);

    let hold = rig.script().hold(FaultSite::Wait);
    let late = model.request().timeout(SHORT).step(&sequence, [("x", filled(10.0))]);
    assert_fails(late.wait(), DeadlineExceeded, "");
    drop(hold);
    assert_total(add(&sequence, 2).wait(), 3);
    rig.finish(engine);
}

#[test]
fn a_cancelled_step_ends_its_sequence() {
    let (_engine, model) = start(&Rig::cpu(), accumulator(1));
    let sequence = model.open_sequence().unwrap();
    drop(add(&sequence, 1));
    assert_fails(add(&sequence, 1).wait(), SequenceLost, "one of its steps was cancelled");
    eventually("the sequence no longer counts", || model.stats().sequences == 0);
}

#[test]
fn an_idle_sequence_ends_and_makes_room_for_another() {
    let (_engine, model) = start(&Rig::cpu(), accumulator(1).max_sequences(1).sequence_idle_timeout(AMPLE));
    let sequence = model.open_sequence().unwrap();
    assert_total(add(&sequence, 1).wait(), 1);
    assert_fails(model.open_sequence(), Overloaded, "its limit of 1 open sequences");
    eventually("the sequence has ended", || model.stats().sequences == 0);
    assert_fails(add(&sequence, 1).wait(), SequenceLost, "it had no step for 2s");
    assert_total(add(&model.open_sequence().unwrap(), 7).wait(), 7);
}

#[test]
fn state_counts_against_the_budget() {
    let engine = Rig::scripted().builder().memory_budget(8 << 20).start().unwrap();
    let model = engine.load("model", appender(&[["past", "present"]], Some("length"))).wait().unwrap();
    let cpu_bytes = || engine.stats().devices.pop().unwrap().memory_bytes;
    let mebibyte = [("x", column(&vec![1.0; 1 << 18]))];
    let step = |_| {
        let sequence = model.open_sequence()?;
        sequence.infer(mebibyte.clone()).wait().map(|_| sequence)
    };
    let mut outcomes: Vec<_> = (0..9).map(step).collect();
    assert_fails(outcomes.pop().unwrap(), ErrorKind::OutOfMemory, "budget");
    let open = outcomes.iter().flatten().count() as u64;
    assert!(open >= 4 && cpu_bytes() >= open << 20);
    assert_eq!(model.stats().state_bytes, open << 20);
    drop(outcomes);
    step(0).unwrap();
}

#[test]
fn a_swap_waits_for_open_sequences_which_keep_their_version() {
    let rig = Rig::scripted();
    let (engine, model) = start(&rig, accumulator(1).sequence_drain_timeout(Duration::from_secs(600)));
    let old = model.open_sequence().unwrap();
    assert_total(add(&old, 1).wait(), 1);
    let swap = engine.swap("model", accumulator(10).sequence_drain_timeout(SHORT));
    eventually("the traffic has moved", || model.version() == 2);
    let new = model.open_sequence().unwrap();
    assert_total(add(&new, 1).wait(), 10);
    assert_total(add(&old, 1).wait(), 2);
    assert_eq!((old.version(), new.version()), (1, 2));
    drop(old);
    swap.wait().unwrap();

    engine.swap("model", accumulator(1)).wait().unwrap();
    assert_fails(add(&new, 1).wait(), SequenceLost, "still open 50ms after its model's version was retired");
    rig.finish(engine);
}

#[test]
fn an_unload_or_a_shutdown_ends_sequences_and_a_swap_that_waits_for_them() {
    let rig = Rig::scripted();
    let (engine, model) = start(&rig, accumulator(1));
    let sequence = model.open_sequence().unwrap();
    engine.unload("model").wait().unwrap();
    assert_fails(add(&sequence, 1).wait(), ModelUnavailable, "was unloaded");
    assert_fails(model.open_sequence(), ModelUnavailable, "was unloaded");

    let spec = accumulator(1).sequence_drain_timeout(Duration::from_secs(600));
    let model = engine.load("model", spec.clone()).wait().unwrap();
    let sequence = model.open_sequence().unwrap();
    let swap = engine.swap("model", spec);
    eventually("the traffic has moved", || model.version() == 2);
    rig.finish(engine);
    assert_fails(add(&sequence, 1).wait(), ErrorKind::Stopped, "");
    swap.wait().unwrap();
}

#[test_on(scripted, vulkan)]
fn a_sequence_outlasts_a_panic_and_a_lost_device(rig: Rig) {
    let (engine, model) = start(&rig, accumulator(1));
    let sequence = model.open_sequence().unwrap();
    let mut total = 0;
    for (site, fault) in [(FaultSite::Run, Fault::Panic), (FaultSite::Wait, Fault::Fail(ErrorKind::DeviceLost))] {
        let restarts = model.stats().restarts;
        rig.diagnostics.faults.inject(site, 0, fault);
        total += u16::from(add(&sequence, 1).wait().is_ok());
        eventually("the model is back", || model.stats().restarts > restarts);
        total += 10;
        assert_total(add(&sequence, 10).wait(), total);
    }
    rig.finish(engine);
}

#[test]
fn sequences_are_spread_over_replicas_and_each_stays_with_its_own() {
    let rig = Rig::with(Script::gpus(2), DeviceChoice::Gpu);
    let (engine, model) = start(&rig, accumulator(1).replicas(2).max_sequences(1));
    let [first, second] = [(); 2].map(|()| model.open_sequence().unwrap());
    assert_fails(model.open_sequence(), Overloaded, "");
    let hold = rig.script().hold(FaultSite::Wait);
    let held = [add(&first, 1), add(&first, 1)];
    hold.reached();
    assert_total(add(&second, 5).wait(), 5);
    drop(hold);
    (1..).zip(held).for_each(|(total, step)| assert_total(step.wait(), total));
    rig.finish(engine);
}
