//! Chains of models: their wiring, their place in their models' queues, and their one deadline and cancellation.

use test_macros::test_on;
use vkserve::ErrorKind::{DeadlineExceeded, InvalidInput, ModelUnavailable, Overloaded, Stopped};
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{ChainStep, ErrorKind, Health, ModelSpec, Priority};

use crate::rig::*;

fn step(model: &str, from: &str, to: &str) -> ChainStep {
    ChainStep::new(model).input("x", from).output("y", to)
}

#[test_on(cpu, scripted, vulkan)]
fn steps_run_in_the_order_of_their_tensors_and_chains_nest(rig: Rig) {
    let engine = rig.start();
    load(&engine, "double", 2);
    load(&engine, "triple", 3);
    engine.load("join", accumulator(10)).wait().unwrap();
    let join = ChainStep::new("join").input("x", "doubled").input("sum", "tripled").output("total", "y");
    let steps = [join, step("double", "x", "doubled"), step("triple", "x", "tripled")];
    let diamond = engine.load("diamond", ModelSpec::chain(steps.clone())).wait().unwrap();
    let describe = |infos: &[vkserve::TensorInfo]| Vec::from_iter(infos.iter().map(ToString::to_string));
    assert_eq!([describe(diamond.inputs()), describe(diamond.outputs())], [["x: f32[N,8]"], ["y: f32[?,8]"]]);

    let outer = engine.load("outer", in_series(&["double", "diamond"])).wait().unwrap();
    let requests: Vec<_> = (0..200).map(|tag| (tag, ask(&outer, tag))).collect();
    // No step waits for a caller to poll.
    eventually("all have been answered", || outer.stats().requests.succeeded == 200);
    requests.into_iter().for_each(|(tag, request)| assert_scaled(request.wait(), tag, 46));

    let inner = engine.load("inner", ModelSpec::chain(steps).outputs(["tripled", "y"])).wait().unwrap();
    let outputs = Vec::from_iter(ask(&inner, 1).wait().unwrap());
    assert_eq!(outputs, [("tripled".into(), tagged(1, 3)), ("y".into(), tagged(1, 23))]);
    rig.finish(engine);
    assert_fails(ask(&outer, 1).wait(), Stopped, "");
}

#[test]
fn independent_steps_are_queued_together_and_share_batches_with_other_requests() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let fork = ModelSpec::chain([step("double", "x", "a"), step("double", "x", "b")]);
    let fork = engine.load("fork", fork).wait().unwrap();
    let (forked, direct) = rig.behind(|| ask(&model, 0), || (ask(&fork, 0), ask(&model, 0)));
    assert_eq!(forked.wait().unwrap()["b"], tagged(0, 2));
    assert_scaled(direct.wait(), 0, 2);
    assert_eq!((model.stats().batches, model.stats().rows), (2, 4));
    rig.finish(engine);
}

#[test]
fn one_priority_deadline_and_cancellation_cover_every_step() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let first = engine.load("first", scaler(2).max_batch(1)).wait().unwrap();
    let second = load(&engine, "second", 3);
    let chain = engine.load("chain", in_series(&["first", "second"]).queue_capacity(2)).wait().unwrap();

    let urgent = || chain.request().priority(Priority::High).infer([("x", tagged(2, 1))]);
    let (ordinary, urgent) = rig.behind(|| ask(&first, 0), || (ask(&first, 1), urgent()));
    assert_scaled(urgent.wait(), 2, 6);
    assert_scaled(ordinary.wait(), 1, 2);
    assert_eq!(rig.runs()[0], 3);

    rig.behind(
        || ask(&first, 0),
        || {
            let dropped = ask(&chain, 1);
            let late = ask(&chain, 1).timeout(AMPLE);
            assert_fails(ask(&chain, 1).wait(), Overloaded, "the queue of model \"chain\" is full");
            assert_eq!(first.stats().queued, 2);
            drop(dropped);
            assert_fails(late.wait(), DeadlineExceeded, "model \"chain\" did not answer");
            assert_eq!(first.stats().queued, 0);
        },
    );
    assert_eq!((first.stats().requests.cancelled, second.stats().requests.succeeded), (2, 1));
    rig.finish(engine);
}

#[test]
fn a_cycle_or_a_mismatch_fails_the_load_by_name() {
    let engine = Rig::cpu().start();
    load(&engine, "a", 2);
    engine.load("pictures", convolver(4)).wait().unwrap();
    engine.load("inner", in_series(&["a"])).wait().unwrap();
    engine.load("outer", in_series(&["inner"])).wait().unwrap();
    let chain = |steps: &[ChainStep]| ModelSpec::chain(steps.to_vec());
    for (spec, kind, cause) in [
        (chain(&[]), InvalidInput, "a chain takes 1 to 1024 steps"),
        (in_series(&["a", "b"]), ModelUnavailable, "step 2 (model \"b\"): no model \"b\" is loaded"),
        (chain(&[step("a", "x", "y").version(3)]), ModelUnavailable, "has no version 3"),
        (chain(&[ChainStep::new("a").output("y", "y")]), InvalidInput, "its input x: f32[N,8] needs one"),
        (chain(&[step("a", "x", "y").input("w", "x")]), InvalidInput, "no input \"w\""),
        (chain(&[step("a", "x", "y").output("z", "z")]), InvalidInput, "no output \"z\""),
        (chain(&[ChainStep::new("a").input("x", "x")]), InvalidInput, "no step of the chain gives an output"),
        (chain(&[step("a", "x", "y"), step("a", "x", "y")]), InvalidInput, "two outputs give the chain's tensor \"y\""),
        (in_series(&["a", "pictures"]), InvalidInput, "it takes t1: f32[1,3,?,?], but the chain has t1: f32[N,8]"),
        (chain(&[step("a", "p", "q"), step("a", "q", "p")]), InvalidInput, "a cycle among its tensors [\"q\", \"p\"]"),
        (in_series(&["a"]).outputs(["z"]), InvalidInput, "no tensor \"z\""),
        (in_series(&["outer"]), InvalidInput, "its step's model \"outer\" leads back to it"),
    ] {
        assert_fails(engine.swap("inner", spec).wait(), kind, cause);
    }
    assert_serves(&engine.model("outer").unwrap(), 2);
}

#[test]
fn a_step_follows_its_models_name_unless_it_names_a_version() {
    let rig = Rig::scripted();
    let engine = rig.start();
    load(&engine, "model", 2);
    let following = engine.load("following", in_series(&["model"])).wait().unwrap();
    let fixed = engine.load("fixed", ModelSpec::chain([step("model", "x", "y").version(1)])).wait().unwrap();
    engine.load_version("model", scaler(3)).wait().unwrap();
    engine.set_default_version("model", 2).unwrap();
    assert_serves(&following, 3);
    assert_serves(&fixed, 2);

    engine.unload("model").wait().unwrap();
    assert_fails(ask(&following, 1).wait(), ModelUnavailable, "step 1 (model \"model\"): no model");
    load(&engine, "model", 5);
    assert_serves(&following, 5);
    engine.swap("following", in_series(&["model", "model"])).wait().unwrap();
    assert_serves(&following, 25);
    engine.unload("following").wait().unwrap();
    assert_fails(ask(&following, 1).wait(), ModelUnavailable, "\"following\" was unloaded");
    rig.finish(engine);
}

#[test]
fn a_chain_serves_again_after_its_device_was_lost() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    let chain = engine.load("chain", in_series(&["model", "model"])).wait().unwrap();
    rig.diagnostics.faults.inject(FaultSite::Wait, 1, Fault::Fail(ErrorKind::DeviceLost));
    assert_fails(ask(&chain, 1).wait(), ErrorKind::DeviceLost, "step 2 (model \"model\")");
    wait_for_health(&model, Health::Ready);
    assert_serves(&chain, 4);
    rig.finish(engine);
}

#[test]
fn a_chain_and_a_closed_sequence_keep_no_engine_alive() {
    let rig = Rig::scripted();
    let engine = rig.start();
    load(&engine, "model", 2);
    assert_serves(&engine.load("chain", in_series(&["model"])).wait().unwrap(), 2);
    assert_total(add(&engine.load("sum", accumulator(1)).wait().unwrap().open_sequence().unwrap(), 1).wait(), 1);
    drop(engine);
    eventually("the engine has stopped", || rig.live().is_empty());
}
