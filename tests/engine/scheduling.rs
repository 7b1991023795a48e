//! Priorities, deadlines and admission. A request of tag `t` has `t % 3 + 1` rows, which is how the journal knows it.

use std::time::{Duration, Instant};

use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::{ErrorKind, Inference, Model, Priority, Request};

use crate::rig::*;

fn send(request: Request, tag: u16) -> Inference {
    request.infer([("x", tagged(tag, 1))])
}

fn with(model: &Model, priority: Priority, tag: u16) -> Inference {
    send(model.request().priority(priority), tag)
}

fn finish(asked: impl IntoIterator<Item = Inference>) {
    asked.into_iter().for_each(|asked| assert!(asked.wait().is_ok()));
}

#[test]
fn a_queue_goes_by_priority_then_deadline_then_age() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).max_batch(1)).wait().unwrap();
    let hours = |hours: u64| Duration::from_secs(3600 * hours);
    finish(rig.behind(
        || ask(&model, 0),
        || [with(&model, Priority::Low, 0), ask(&model, 1), with(&model, Priority::High, 2)],
    ));
    assert_eq!(rig.runs(), [3, 2, 1]);

    let model = rig.start().load("double", scaler(2).max_batch(1)).wait().unwrap();
    let soon = model.request().deadline(Instant::now() + hours(1));
    finish(rig.behind(|| ask(&model, 0), || [ask(&model, 0), ask(&model, 1).timeout(hours(2)), send(soon, 2)]));
    assert_eq!(rig.runs(), [3, 2, 1]);
}

#[test]
fn a_request_that_is_in_the_backlog_already_can_get_a_deadline_or_be_cancelled() {
    let rig = rig_without_aging();
    let engine = rig.start();
    let busy = load(&engine, "busy", 2);
    let model = engine.load("double", scaler(2).max_batch(1)).wait().unwrap();
    let hold = rig.script().hold(FaultSite::Wait);
    let blocking = with(&busy, Priority::High, 0);
    hold.reached();
    rig.runs();
    let [first, cancelled, hurried] = [0, 2, 1].map(|tag| ask(&model, tag));
    eventually("the model waits at the gate", || device(&engine).waiting == 1);
    let hurried = hurried.timeout(Duration::from_secs(3600));
    drop(cancelled);
    drop(hold);
    finish([blocking, first, hurried]);
    assert_eq!(rig.runs(), [2, 1]);
}

#[test]
fn a_low_request_does_not_starve_behind_high_ones() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).max_batch(1)).wait().unwrap();
    let crowd = || (0..20).map(|_| with(&model, Priority::High, 0));
    finish(
        rig.behind(|| ask(&model, 0), || Vec::from_iter([with(&model, Priority::Low, 1)].into_iter().chain(crowd()))),
    );
    assert_eq!(rig.runs().iter().position(|&rows| rows == 2), Some(6));
}

fn rig_without_aging() -> Rig {
    let overrides = TestOverrides { max_wait: Some(Duration::from_secs(3600)), ..TestOverrides::default() };
    Rig::scripted().with_diagnostics(Diagnostics::new(overrides, false))
}

#[test]
fn no_bulk_work_gets_in_between_two_urgent_batches() {
    let rig = rig_without_aging();
    let engine = rig.start();
    let [bulk, urgent] = ["bulk", "urgent"].map(|name| engine.load(name, scaler(2).max_batch(1)).wait().unwrap());
    finish(rig.behind(
        || with(&urgent, Priority::High, 0),
        || {
            let low = with(&bulk, Priority::Low, 0);
            eventually("the bulk model waits", || device(&engine).waiting == 1);
            [low, with(&urgent, Priority::High, 1), with(&urgent, Priority::High, 2)]
        },
    ));
    assert_eq!(rig.runs(), [2, 3, 1]);
}

#[test]
fn a_model_waits_at_the_gate_for_a_higher_priority_and_not_for_a_lower() {
    let rig = rig_without_aging();
    let engine = rig.start();
    let [busy, bulk, urgent] = ["busy", "bulk", "urgent"].map(|name| load(&engine, name, 2));
    let low = rig.behind(
        || ask(&busy, 0),
        || {
            let low = with(&bulk, Priority::Low, 1);
            eventually("the bulk model waits", || device(&engine).waiting == 1);
            assert_scaled(with(&urgent, Priority::High, 2).wait(), 2, 2);
            assert_eq!(rig.runs(), [3]);
            low
        },
    );
    assert_scaled(low.wait(), 1, 2);
}

#[test]
fn a_stuck_high_request_starves_no_other_model() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let [stuck, bulk] = ["stuck", "bulk"].map(|name| load(&engine, name, 2));
    rig.behind(|| with(&stuck, Priority::High, 0), || assert_scaled(with(&bulk, Priority::Low, 1).wait(), 1, 2));
}

#[test]
fn what_cannot_finish_in_time_never_runs() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "slow", 2);
    for _ in 0..3 {
        rig.diagnostics.faults.inject(FaultSite::Wait, 0, Fault::Hang(4 * SHORT));
        assert_serves(&model, 2);
    }
    rig.runs();
    assert_fails(send(model.request().timeout(2 * SHORT), 7).wait(), ErrorKind::DeadlineExceeded, "\"slow\"");
    assert_scaled(send(model.request().timeout(Duration::MAX), 7).wait(), 7, 2);
    assert_eq!((rig.runs().len(), model.stats().requests.expired), (1, 1));
}

#[test]
fn a_request_that_comes_after_its_deadline_is_never_queued() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "double", 2);
    let late = send(model.request().deadline(Instant::now()), 0);
    assert_eq!((model.stats().queued, model.stats().requests.expired), (0, 1));
    assert_fails(late.wait(), ErrorKind::DeadlineExceeded, "came to model \"double\" after its deadline");
}

#[test]
fn admission_is_bounded_in_bytes_and_an_empty_queue_takes_any_request() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).queue_bytes(64)).wait().unwrap();
    finish(rig.behind(
        || ask(&model, 2),
        || {
            let queued = [ask(&model, 0), ask(&model, 0)];
            assert_fails(ask(&model, 0).wait(), ErrorKind::Overloaded, "2 requests of 64 bytes");
            queued
        },
    ));
    assert_eq!(model.stats().requests.overloaded, 1);
}

#[test]
fn expired_and_cancelled_requests_give_up_their_room_at_once() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).queue_capacity(2)).wait().unwrap();
    let last = rig.behind(
        || ask(&model, 0),
        || {
            for _ in 0..10 {
                let expiring = ask(&model, 1).timeout(Duration::ZERO);
                let _cancelled = ask(&model, 1);
                assert_fails(expiring.wait(), ErrorKind::DeadlineExceeded, "");
            }
            assert_eq!(model.stats().queued, 0);
            ask(&model, 2)
        },
    );
    assert_scaled(last.wait(), 2, 2);
    assert_eq!(rig.runs(), [3]);
}

#[test]
fn a_caller_may_wait_for_room_up_to_its_deadline() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = engine.load("double", scaler(2).queue_capacity(1)).wait().unwrap();
    let waiting = model.request().wait_for_room(true);
    let asked = rig.behind(
        || ask(&model, 0),
        || {
            let asked = Vec::from_iter((0..9).map(|tag| send(waiting.clone(), tag)));
            assert_fails(ask(&model, 0).wait(), ErrorKind::Overloaded, "");
            assert_fails(send(waiting.clone().timeout(SHORT), 0).wait(), ErrorKind::DeadlineExceeded, "within 50ms");
            assert_eq!(model.stats().queued, 9);
            asked
        },
    );
    (0..).zip(asked).for_each(|(tag, asked)| assert_scaled(asked.wait(), tag, 2));

    let (asked, unloading) =
        rig.behind(|| ask(&model, 0), || ([0, 1].map(|tag| send(waiting.clone(), tag)), engine.unload("double")));
    asked.into_iter().for_each(|asked| assert_fails(asked.wait(), ErrorKind::ModelUnavailable, "was unloaded"));
    unloading.wait().unwrap();
}

#[test]
fn an_urgent_request_that_fits_gets_room_ahead_of_a_waiter_that_does_not() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).max_batch(1).queue_bytes(96)).wait().unwrap();
    let waiting = model.request().wait_for_room(true);
    finish(rig.behind(
        || ask(&model, 0),
        || {
            let queued = ask(&model, 1);
            let too_large = send(waiting.clone().priority(Priority::Low), 2);
            let urgent = send(waiting.clone().priority(Priority::High), 0);
            assert_fails(ask(&model, 0).wait(), ErrorKind::Overloaded, "2 requests of 96 bytes");
            [queued, too_large, urgent]
        },
    ));
    assert_eq!(rig.runs(), [1, 2, 3]);
}

#[test]
fn requests_that_wait_for_a_restart_count_as_queued() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = engine.load("double", scaler(2).queue_capacity(2)).wait().unwrap();
    let restarting = rig.script().hold(FaultSite::Compile);
    let merged = rig.behind(
        || ask(&model, 0),
        || {
            // The run that is held passes this site first.
            rig.diagnostics.faults.inject(FaultSite::Wait, 1, Fault::Panic);
            [ask(&model, 0), ask(&model, 0)]
        },
    );
    restarting.reached();
    eventually("both are requeued", || model.stats().queued == 2);
    assert_fails(ask(&model, 0).wait(), ErrorKind::Overloaded, "2 requests");
    drop(restarting);
    finish(merged);
    assert_eq!(model.stats().queued, 0);
    rig.finish(engine);
}

#[test]
fn slow_runs_of_one_shape_get_no_request_of_another_shape_refused() {
    let rig = Rig::scripted();
    let model = rig.start().load("attender", attender()).wait().unwrap();
    for _ in 0..3 {
        rig.diagnostics.faults.inject(FaultSite::Wait, 0, Fault::Hang(16 * SHORT));
        model.infer(tokens(1, 64)).wait().unwrap();
    }
    let hurried = model.request().timeout(15 * SHORT);
    assert_fails(hurried.infer(tokens(1, 64)).wait(), ErrorKind::DeadlineExceeded, "could not have answered");
    hurried.infer(tokens(8, 8)).wait().unwrap();
}
