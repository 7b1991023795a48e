//! Runs on the CPU that pause for more urgent ones, and that stop when no one waits for them.
//!
//! The long runs here are one node that would take far longer than a test may wait. So any answer shows that it got past.

use std::time::Duration;

use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{Engine, ErrorKind, Inference, Model, Priority, Tensor};

use crate::rig::*;

/// A million tokens take a million million exponentials.
const ENDLESS: usize = 1 << 20;
/// Long enough to run on the workers.
const BRIEF: usize = 256;
const PATIENCE: Duration = Duration::from_secs(60);

fn start(rig: &Rig, threads: usize) -> (Engine, [Model; 2]) {
    let engine = rig.builder().cpu_threads(threads).start().unwrap();
    let models = ["first", "second"].map(|name| engine.load(name, attender()).wait().unwrap());
    (engine, models)
}

fn attend(model: &Model, priority: Priority, length: usize) -> Tensor {
    model.request().priority(priority).timeout(PATIENCE).infer(tokens(1, length)).wait().unwrap()["y"].clone()
}

/// Returns once the run is inside its node, and has allocated its output there.
fn begin_endless_run(engine: &Engine, model: &Model, priority: Priority) -> Inference {
    let before = device(engine).reserved_bytes;
    let input = tokens(1, ENDLESS);
    let output_bytes = input[0].1.as_bytes().len() as u64;
    let running = model.request().priority(priority).infer(input);
    eventually("the run has its scratch memory", || device(engine).reserved_bytes > before + 3 * output_bytes);
    running
}

#[test]
fn a_request_gets_in_within_the_node_of_another_model_of_a_lower_or_the_same_priority() {
    use Priority::{High, Low, Normal};
    for (threads, running, arriving) in [(1, Low, Normal), (2, Normal, High), (1, Low, Low), (2, Normal, Normal)] {
        let rig = Rig::cpu();
        let (engine, [bulk, urgent]) = start(&rig, threads);
        let alone = attend(&urgent, arriving, BRIEF);
        let endless = begin_endless_run(&engine, &bulk, running);
        (0..3).for_each(|_| assert_eq!(attend(&urgent, arriving, BRIEF), alone));
        drop(endless);
        rig.finish(engine);
    }
}

#[test]
fn an_urgent_request_overtakes_the_running_batch_of_its_own_model_and_no_other_request_does() {
    let rig = Rig::cpu();
    let (engine, [model, _]) = start(&rig, 2);
    let alone = attend(&model, Priority::Normal, BRIEF);
    let endless = begin_endless_run(&engine, &model, Priority::Low);
    let behind = model.request().priority(Priority::Low).infer(tokens(1, BRIEF));
    // These are enough batches for the oldest request to have had its turn, if it could overtake.
    for priority in [Priority::High, Priority::Normal].repeat(8) {
        assert_eq!(attend(&model, priority, BRIEF), alone);
    }
    assert_eq!(model.stats().queued, 1);
    drop(endless);
    assert_eq!(behind.timeout(PATIENCE).wait().unwrap()["y"], alone);
    rig.finish(engine);
}

#[test]
fn a_run_that_is_paused_and_overtaken_without_end_still_gets_its_own_answer() {
    let rig = Rig::cpu();
    let (engine, models) = start(&rig, 2);
    let length = 6 * BRIEF;
    let alone = attend(&models[0], Priority::High, length);
    let brief = attend(&models[0], Priority::High, BRIEF);
    std::thread::scope(|scope| {
        let bulk = scope.spawn(|| [(); 3].map(|()| attend(&models[0], Priority::Low, length)));
        while !bulk.is_finished() {
            models.iter().for_each(|model| assert_eq!(attend(model, Priority::High, BRIEF), brief));
        }
        assert!(bulk.join().unwrap().iter().all(|answer| *answer == alone));
    });
    rig.finish(engine);
}

#[test]
fn a_run_stops_once_its_caller_has_gone_or_has_run_out_of_time() {
    for priority in [Priority::Normal, Priority::High] {
        let rig = Rig::cpu();
        let (engine, [model, _]) = start(&rig, 2);
        let alone = attend(&model, priority, BRIEF);
        drop(begin_endless_run(&engine, &model, priority));
        assert_eq!(attend(&model, priority, BRIEF), alone);

        let expiring = model.request().priority(priority).timeout(4 * SHORT).infer(tokens(1, ENDLESS));
        assert_fails(expiring.wait(), ErrorKind::DeadlineExceeded, "");
        assert_eq!(attend(&model, priority, BRIEF), alone);
        let requests = model.stats().requests;
        assert_eq!((requests.cancelled, requests.expired, requests.failed), (1, 1, 0));
        rig.finish(engine);
    }
}

#[test]
fn a_merged_batch_runs_on_for_the_caller_that_is_left() {
    let rig = Rig::cpu();
    let (engine, [model, _]) = start(&rig, 1);
    let endless = begin_endless_run(&engine, &model, Priority::Normal);
    let [leaving, staying] = [(); 2].map(|()| model.infer(tokens(1, 8 * BRIEF)));
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Hang(4 * SHORT));
    drop(endless);
    eventually("both are in a batch", || model.stats().queued == 0);
    drop(leaving);
    assert_eq!(staying.wait().unwrap()["y"].shape(), [1, 8 * BRIEF, 4]);
    rig.finish(engine);
}

#[test]
fn a_shutdown_stops_running_and_paused_runs_and_leaves_nothing() {
    let rig = Rig::cpu();
    let (engine, [bulk, urgent]) = start(&rig, 2);
    let runs = [begin_endless_run(&engine, &bulk, Priority::Low), begin_endless_run(&engine, &urgent, Priority::High)];
    rig.finish(engine);
    runs.into_iter().for_each(|run| assert_fails(run.wait(), ErrorKind::Stopped, "the engine has shut down"));
}

#[test]
fn a_panic_in_an_overtaking_batch_costs_only_that_batch() {
    let rig = Rig::cpu();
    let (engine, [model, _]) = start(&rig, 2);
    let endless = begin_endless_run(&engine, &model, Priority::Low);
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    let panicking = model.request().priority(Priority::High).infer(tokens(1, BRIEF));
    assert_fails(panicking.wait(), ErrorKind::Internal, "injected panic");
    assert_eq!(attend(&model, Priority::High, BRIEF).shape(), [1, BRIEF, 4]);
    assert_eq!(model.stats().requests.failed, 1);
    drop(endless);
    rig.finish(engine);
}

#[test]
fn an_urgent_request_that_has_no_room_beside_a_paused_run_lets_that_finish() {
    let rig = Rig::cpu();
    let engine = rig.builder().cpu_threads(1).memory_budget(1 << 20).start().unwrap();
    let model = engine.load("attender", attender().max_batch(1)).wait().unwrap();
    // The output and its copy take more than half of the budget.
    let send = |priority| model.request().priority(priority).timeout(PATIENCE).infer(tokens(160, 128));
    let alone = send(Priority::Low).wait().unwrap()["y"].clone();
    for _ in 0..3 {
        let low = send(Priority::Low);
        eventually("it runs", || model.stats().queued == 0);
        assert!(send(Priority::High).wait().unwrap()["y"] == alone && low.wait().unwrap()["y"] == alone);
    }
    assert!(device(&engine).peak_reserved_bytes <= 1 << 20);
    rig.finish(engine);
}
