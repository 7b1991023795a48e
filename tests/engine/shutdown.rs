//! Stopping an engine, by a call or by dropping its handles.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use test_macros::test_on;
use vkserve::testing::backend::FaultSite;
use vkserve::testing::backend::scripted::{MODEL_BYTES, ScriptedCall};
use vkserve::{Engine, ErrorKind, Health};

use crate::rig::*;

#[test]
fn shutdown_answers_every_waiter_frees_in_order_and_reports_it() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let _idle = load(&engine, "idle", 3);
    let holds = [FaultSite::Wait, FaultSite::Compile].map(|site| rig.script().hold(site));
    let running = ask(&model, 0);
    let loading = engine.load("late", scaler(4));
    holds.iter().for_each(|hold| hold.reached());
    let queued = [ask(&model, 1), ask(&model, 2)];
    rig.script().journal();

    let stopping = engine.shutdown();
    queued.into_iter().for_each(|asked| assert_fails(asked.wait(), ErrorKind::Stopped, "the engine has shut down"));
    eventually("every model has been told", || engine.stats().devices[0].health == Health::Stopped);
    drop(holds);
    assert_scaled(running.wait(), 0, 2);
    assert_fails(loading.wait(), ErrorKind::Stopped, "");

    let report = stopping.wait().unwrap();
    assert_eq!((report.models, report.devices, report.refused_requests), (2, 2, 2));
    assert_eq!((report.freed_bytes, report.is_clean()), (2 * MODEL_BYTES, true));
    let calls: Vec<_> = rig.script().journal().into_iter().map(|call| call.0).collect();
    assert_eq!(calls, [ScriptedCall::Unload, ScriptedCall::Unload, ScriptedCall::Unload, ScriptedCall::Destroy]);
}

#[test_on(cpu, scripted, vulkan)]
fn shutdown_gives_one_report_to_every_thread_and_handles_say_stopped(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);
    drop(engine.shutdown());
    let reports = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| engine.shutdown().wait().unwrap())).map(|thread| thread.join().unwrap())
    });
    let last = engine.shutdown().wait().unwrap();
    assert!(last.is_clean() && last.models == 1 && reports.iter().all(|report| *report == last), "{reports:?}");
    assert_eq!(rig.diagnostics.leaks.live(), []);

    assert_fails(ask(&model, 0).timeout(SHORT).wait(), ErrorKind::Stopped, "the engine has shut down");
    assert_fails(engine.load("triple", scaler(3)).wait(), ErrorKind::Stopped, "");
    assert_fails(engine.unload("double").wait(), ErrorKind::Stopped, "");
    assert_fails(engine.model("double"), ErrorKind::Stopped, "");
    assert_eq!([engine.stats().health, device(&engine).health, model.stats().health], [Health::Stopped; 3]);
    assert!(engine.models().is_empty());
}

#[test_on(cpu, scripted, vulkan)]
fn the_last_handle_of_any_kind_stops_the_engine(rig: Rig) {
    let engine = rig.start();
    drop(load(&engine, "double", 2));
    assert_serves(&engine.model("double").unwrap(), 2);
    drop(engine);
    assert_eq!(rig.diagnostics.leaks.live(), []);

    let loading = rig.start().load("double", scaler(2));
    let model = loading.wait().unwrap();
    let asked = ask(&model, 1);
    drop(model);
    assert_scaled(asked.wait(), 1, 2);
    assert_eq!(rig.diagnostics.leaks.live(), []);
}

#[test]
fn the_last_handle_may_be_dropped_on_one_of_the_engines_own_threads() {
    struct Task(#[expect(dead_code)] Engine);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let rig = Rig::scripted();
    let engine = rig.builder().shutdown_timeout(std::time::Duration::MAX).start().unwrap();
    let hold = rig.script().hold(FaultSite::DestroyDevice);
    let mut stopping = std::pin::pin!(engine.shutdown());
    assert!(stopping.as_mut().poll(&mut Context::from_waker(&Waker::from(Arc::new(Task(engine))))).is_pending());
    let leak_counter = Arc::downgrade(&rig.diagnostics.leaks);
    drop((hold, rig));
    eventually("the engine has let go of everything", || leak_counter.strong_count() == 0);
}

#[test]
fn shutdown_gives_up_on_a_stuck_run_and_leaves_its_device_alive() {
    let rig = Rig::scripted();
    let engine = rig.builder().shutdown_timeout(AMPLE).start().unwrap();
    let model = load(&engine, "double", 2);
    let _idle = load(&engine, "idle", 3);
    let hold = rig.script().hold(FaultSite::Submit);
    let stuck = ask(&model, 0);
    hold.reached();

    let report = engine.shutdown().wait().unwrap();
    assert_fails(stuck.wait(), ErrorKind::Stopped, "");
    assert_eq!((report.stuck_threads, report.devices, report.freed_bytes), (1, 1, MODEL_BYTES));
    assert_eq!((report.live["Runner"], report.live["Device"], report.is_clean()), (1, 1, false));
    drop((engine, model, hold));
    eventually("the thread has freed what it held", || rig.diagnostics.leaks.live().is_empty());
}

#[test]
fn dropping_an_engine_gives_up_on_a_device_that_hangs_as_it_is_destroyed() {
    let rig = Rig::scripted();
    let engine = rig.builder().shutdown_timeout(SHORT).start().unwrap();
    let hold = rig.script().hold(FaultSite::DestroyDevice);
    drop(engine);
    hold.reached();
    drop(hold);
    eventually("the supervisor has finished", || rig.diagnostics.leaks.live().is_empty());
}
