//! Any mix of threads, executors, engines and models.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::thread;

use test_macros::{test_needing, test_on};
use vkserve::testing::backend::FaultSite;
use vkserve::testing::backend::scripted::ScriptedCall;
use vkserve::{Engine, ErrorKind, Inference, Model, Outputs, Pending, Result, ShutdownReport};

use crate::rig::*;

const _: () = {
    const fn handle<T: Clone + Send + Sync + 'static>() {}
    const fn pending<T: Future + Send + Unpin + 'static>() {}
    handle::<Engine>();
    handle::<Model>();
    handle::<Outputs>();
    pending::<Inference>();
    pending::<Pending<Model>>();
    pending::<Pending<ShutdownReport>>();
};

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Load on one thread, use on a second, reload on a third, drop on a fourth.
fn pass_from_thread_to_thread(engine: Engine) {
    let first = elsewhere(|| engine.load("net", convolver(4)).wait().unwrap());
    elsewhere(|| convolve(&first, 4, 8).unwrap());
    let second =
        elsewhere(|| engine.unload("net").wait().and_then(|()| engine.load("net", convolver(8)).wait()).unwrap());
    convolve(&second, 8, 8).unwrap();
    elsewhere(move || drop((engine, first, second)));
}

#[test_on(cpu, scripted, vulkan)]
fn a_model_is_loaded_used_reloaded_and_dropped_on_four_threads(rig: Rig) {
    pass_from_thread_to_thread(rig.start());
    assert_eq!(rig.diagnostics.leaks.live(), []);
}

#[test]
fn the_back_end_sees_a_model_on_its_actors_thread_alone_and_a_device_on_its_supervisors() {
    use ScriptedCall::{Destroy, Load, Open, Run, Unload};
    let rig = Rig::scripted();
    rig.script().journal();
    pass_from_thread_to_thread(rig.start());

    let (calls, threads): (Vec<_>, Vec<_>) = rig.script().journal().into_iter().unzip();
    assert_eq!(calls, [Open, Load, Run(1), Unload, Load, Run(1), Unload, Destroy]);
    let ids: Vec<_> = threads.iter().map(thread::Thread::id).collect();
    assert_eq!(ids, [0, 1, 1, 1, 4, 4, 4, 0].map(|first| ids[first]));
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 3);
    assert_eq!([0, 1, 4].map(|at| threads[at].name().unwrap()), ["vks-vulkan:0", "vks-net", "vks-net"]);
}

#[test]
fn a_model_that_is_held_up_delays_no_other() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let slow = load(&engine, "slow", 2);
    let holds = [FaultSite::Wait, FaultSite::Compile].map(|site| rig.script().hold(site));
    let _held = (ask(&slow, 0), engine.load("compiling", scaler(3)));
    holds.iter().for_each(|hold| hold.reached());
    assert_serves(&load(&engine, "quick", 4), 4);
    engine.unload("quick").wait().unwrap();
    drop(holds);
}

#[test_on(cpu, scripted, vulkan)]
fn an_engine_is_started_used_and_dropped_inside_a_task_on_either_runtime(rig: Rig) {
    async fn host(rig: Rig) -> Result<()> {
        let engine = rig.builder().start()?;
        let model = engine.load("double", scaler(2)).await?;
        let tasks: Vec<_> = (0..32).map(|tag| tokio::spawn(ask(&model, tag).timeout(AMPLE * 60))).collect();
        for (tag, task) in (0..).zip(tasks) {
            assert_scaled(task.await.unwrap(), tag, 2);
        }
        // Blocking inside a task is discouraged, but must not deadlock.
        assert_serves(&model, 2);
        engine.unload("double").await
    }
    for mut runtime in [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()] {
        let runtime = runtime.build().unwrap();
        runtime.block_on(runtime.spawn(host(rig.clone()))).unwrap().unwrap();
        assert_eq!(rig.diagnostics.leaks.live(), []);
    }
}

#[test]
fn a_waker_that_panics_harms_no_other_call() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("a broken executor");
        }
    }
    fn poll_with_broken_waker<F: Future + Unpin>(mut call: F) -> F {
        let waker = Waker::from(Arc::new(Broken));
        assert!(std::pin::Pin::new(&mut call).poll(&mut Context::from_waker(&waker)).is_pending());
        call
    }
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let hold = rig.script().hold(FaultSite::Wait);
    let run = poll_with_broken_waker(ask(&model, 0));
    let expired = poll_with_broken_waker(ask(&model, 1)).timeout(SHORT);
    assert_fails(ask(&model, 2).timeout(SHORT * 2).wait(), ErrorKind::DeadlineExceeded, "");
    drop(hold);
    assert_serves(&model, 2);
    assert_scaled(run.wait(), 0, 2);
    assert_fails(expired.wait(), ErrorKind::DeadlineExceeded, "");

    let hold = rig.script().hold(FaultSite::Wait);
    let _running = ask(&model, 3);
    hold.reached();
    let _refused = poll_with_broken_waker(ask(&model, 4));
    let last = ask(&model, 5);
    drop(engine.shutdown());
    assert_fails(last.wait(), ErrorKind::Stopped, "");
    drop(hold);
    rig.finish(engine);
}

#[test_on(cpu, scripted)]
fn eight_threads_go_through_a_hundred_engines(rig: Rig) {
    go_through_engines_on_eight_threads(&rig, 13);
}

/// A Vulkan device takes far longer to open than anything else here takes.
#[test_needing(vulkan)]
fn eight_threads_go_through_sixteen_engines_on_vulkan() {
    go_through_engines_on_eight_threads(&Rig::vulkan(), 2);
}

#[test_needing(vulkan, full)]
fn eight_threads_go_through_a_hundred_engines_on_vulkan() {
    go_through_engines_on_eight_threads(&Rig::vulkan(), 13);
}

fn go_through_engines_on_eight_threads(rig: &Rig, engines_per_thread: usize) {
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..engines_per_thread).for_each(|_| assert_serves(&load(&rig.start(), "double", 2), 2)));
        }
    });
    assert_eq!(rig.diagnostics.leaks.live(), []);
}

/// Sixteen threads send tagged requests to four models, while four more load, use and unload others.
fn crowd(engine: &Engine) {
    let models = [2, 3, 4, 5].map(|factor| (load(engine, &format!("steady {factor}"), factor), factor));
    std::thread::scope(|scope| {
        for (caller, (model, factor)) in (0..16).zip(models.iter().cycle()) {
            let tags = caller * 100..caller * 100 + 50;
            scope.spawn(|| tags.for_each(|tag| assert_scaled(ask(model, tag).wait(), tag, *factor)));
        }
        for factor in 6..10 {
            scope.spawn(move || {
                for _ in 0..10 {
                    assert_serves(&load(engine, &factor.to_string(), factor), factor);
                    engine.unload(&factor.to_string()).wait().unwrap();
                }
            });
        }
    });
    assert!(models.iter().all(|(model, _)| model.stats().requests.succeeded == 200));
}

#[test_on(cpu, scripted, vulkan)]
fn each_answer_matches_its_input_while_other_models_come_and_go(rig: Rig) {
    let engine = rig.start();
    crowd(&engine);
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn racing_calls_on_one_name_each_end_with_a_result_or_a_typed_error(rig: Rig) {
    fn allow<T>(result: Result<T>, kinds: &[ErrorKind]) -> Option<T> {
        result.inspect_err(|error| assert!(kinds.contains(&error.kind()), "{error}")).ok()
    }
    let engine = rig.start();
    let enough = AtomicBool::new(false);
    let gone = [ErrorKind::ModelUnavailable];
    let answered = || {
        let model = allow(engine.model("m"), &gone)?;
        allow(ask(&model, 1).wait(), &gone).map(|outputs| assert_scaled(Ok(outputs), 1, 2))
    };
    let race = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        while !enough.load(Ordering::SeqCst) {
            match random.u8(..8) {
                0 => drop(allow(engine.load("m", scaler(2)).wait(), &[ErrorKind::AlreadyLoaded, gone[0]])),
                1 => drop(engine.load("m", scaler(2))),
                2 => drop(allow(engine.unload("m").wait(), &gone)),
                3 => assert!(engine.stats().models.len() <= 1),
                _ => drop(answered()),
            }
            thread::sleep(std::time::Duration::from_micros(random.u64(..2000)));
        }
    };
    thread::scope(|scope| {
        (0..6).for_each(|seed| drop(scope.spawn(move || race(seed))));
        let _stop = SetOnDrop(&enough);
        for _ in 0..300 {
            allow(engine.load("m", scaler(2)).wait(), &[ErrorKind::AlreadyLoaded, gone[0]]);
            answered();
            thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    allow(engine.unload("m").wait(), &gone);
    assert_serves(&load(&engine, "m", 2), 2);
    rig.finish(engine);
}
