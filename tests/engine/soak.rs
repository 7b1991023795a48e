//! Eight models, a chain, open sequences and 36 callers under loads, unloads and injected faults. Every answer is checked, and the engine's
//! counters must agree with the callers'. `VKSERVE_SOAK_SECONDS` sets the length for each back end.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use test_macros::test_needing;
use vkserve::testing::backend::scripted::MODEL_BYTES;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{Engine, EngineBuilder, ErrorKind, Health, Model, Priority};

use crate::rig::*;

const MODELS: usize = 8;
const CALLERS: u64 = 32;
const FAULTS: [(FaultSite, Fault); 9] = [
    (FaultSite::Run, Fault::Panic),
    (FaultSite::Wait, Fault::Panic),
    (FaultSite::Load, Fault::Panic),
    (FaultSite::Allocate, Fault::Fail(ErrorKind::OutOfMemory)),
    (FaultSite::Submit, Fault::Fail(ErrorKind::DeviceLost)),
    (FaultSite::Wait, Fault::Fail(ErrorKind::DeviceLost)),
    (FaultSite::Submit, Fault::Hang(Duration::from_millis(100))),
    (FaultSite::Compile, Fault::Fail(ErrorKind::Internal)),
    (FaultSite::OpenDevice, Fault::Fail(ErrorKind::DeviceUnavailable)),
];

struct Soak {
    engine: Engine,
    /// Every model that has been loaded under each name, with its factor. The last is the current one.
    versions: [Mutex<Vec<(Model, u16)>>; MODELS],
    over: AtomicBool,
    asked: AtomicU64,
    right: AtomicU64,
}

impl Soak {
    /// Loads a model with a new factor under the name of `index`, until that succeeds.
    fn replace(&self, index: usize, random: &mut Rng) {
        let name = format!("model {index}");
        let factor = random.u16(2..200);
        if !self.versions[index].lock().unwrap().is_empty() {
            self.engine.unload(&name).wait().unwrap();
        }
        loop {
            match self.engine.load(&name, scaler(factor)).wait() {
                Ok(model) => return self.versions[index].lock().unwrap().push((model, factor)),
                Err(error) => assert!(is_injected(&error), "{error}"),
            }
        }
    }

    fn call(&self, random: &mut Rng) {
        let (model, factor) = self.versions[random.usize(..MODELS)].lock().unwrap().last().unwrap().clone();
        let tag = random.u16(..);
        let priority = [Priority::Low, Priority::Normal, Priority::High][random.usize(..3)];
        let asked = model.request().priority(priority).infer([("x", tagged(tag, 1))]);
        self.asked.fetch_add(1, Ordering::SeqCst);
        let answer = match random.u8(..20) {
            0 => return,
            1 => asked.timeout(Duration::from_micros(random.u64(..3000))).wait(),
            // No timeout, so a missing answer hangs the test.
            _ => asked.wait(),
        };
        match answer.as_ref().map_err(|error| (error.kind(), error)) {
            Ok(_) => {
                assert_scaled(answer, tag, factor);
                self.right.fetch_add(1, Ordering::SeqCst);
            }
            Err((ErrorKind::ModelUnavailable, error)) => {
                assert!(error.to_string().ends_with("was unloaded"), "{error}");
                thread::sleep(Duration::from_millis(1));
            }
            Err((kind, error)) => {
                assert!(
                    matches!(kind, ErrorKind::DeadlineExceeded | ErrorKind::Overloaded) || is_injected(error),
                    "{error}"
                )
            }
        }
    }

    /// Sends some steps ahead on one sequence. A step that fails must leave the total as it was.
    fn run_sequence(&self, model: &Model, random: &mut Rng) {
        let sequence = model.open_sequence().unwrap();
        let mut total = 0;
        for _ in 0..random.usize(..20) {
            let values = [random.u16(..100), random.u16(..100)];
            for (value, step) in values.map(|value| (value, add(&sequence, value))) {
                match step.wait() {
                    Err(error) => assert!(is_injected(&error), "{error}"),
                    answer => {
                        total += value;
                        assert_total(answer, total);
                    }
                }
            }
        }
    }

    fn repeat(&self, seed: u64, step: impl Fn(&mut Rng)) {
        let _stop = SetOnDrop(&self.over);
        let mut random = Rng::with_seed(seed);
        while !self.over.load(Ordering::SeqCst) {
            step(&mut random);
        }
    }
}

fn call_chain(chain: &Model, random: &mut Rng) {
    let tag = random.u16(..);
    let asked = ask(chain, tag);
    if random.u8(..10) > 0 {
        match asked.wait() {
            Err(error) => assert!(is_injected(&error), "{error}"),
            answer => assert_scaled(answer, tag, 8),
        }
    }
}

fn is_injected(error: &vkserve::Error) -> bool {
    error.kind() == ErrorKind::DeviceLost || error.to_string().contains("injected")
}

#[test]
fn no_answer_is_wrong_or_missing_on_a_scripted_gpu_with_room_for_six() {
    let rig = Rig::scripted();
    soak(&rig, rig.builder().memory_budget(6 * MODEL_BYTES));
}

#[test_needing(vulkan)]
fn no_answer_is_wrong_or_missing_on_vulkan() {
    let rig = Rig::vulkan();
    soak(&rig, rig.builder());
}

fn soak(rig: &Rig, builder: EngineBuilder) {
    let length = Duration::from_secs(setting("VKSERVE_SOAK_SECONDS").unwrap_or(3) as u64);
    let engine = builder.restarts(u32::MAX, Duration::from_micros(100)).start().unwrap();
    let [asked, right] = [0, 0].map(AtomicU64::new);
    let soak = &Soak { engine, versions: Default::default(), over: AtomicBool::new(false), asked, right };
    (0..MODELS).for_each(|index| soak.replace(index, &mut Rng::with_seed(index as u64)));

    let accumulating = &soak.engine.load("accumulator", accumulator(1)).wait().unwrap();
    load(&soak.engine, "step", 2);
    let chain = &soak.engine.load("chain", in_series(&["step"; 3])).wait().unwrap();

    let start = Instant::now();
    let mut injected = 0;
    thread::scope(|scope| {
        for seed in 0..CALLERS {
            scope.spawn(move || soak.repeat(seed, |random| soak.call(random)));
        }
        for half in 0..2 {
            scope.spawn(move || soak.repeat(half as u64, |random| soak.run_sequence(accumulating, random)));
            scope.spawn(move || soak.repeat(half as u64, |random| call_chain(chain, random)));
            let replace = move |random: &mut Rng| {
                soak.replace(2 * random.usize(..MODELS / 2) + half, random);
                thread::sleep(Duration::from_millis(random.u64(..100)));
            };
            scope.spawn(move || soak.repeat(CALLERS + half as u64, replace));
        }
        let _stop = SetOnDrop(&soak.over);
        let over = || soak.over.load(Ordering::SeqCst);
        // Faults come in pairs, so that one fires during the recovery from another. Each pair is recovered from.
        while !over() && (start.elapsed() < length || injected < 2 * FAULTS.len()) {
            for (site, fault) in [FAULTS[injected / 2 % FAULTS.len()], FAULTS[fastrand::usize(..FAULTS.len())]] {
                rig.diagnostics.faults.inject(site, 0, fault);
                injected += 1;
            }
            let goal = soak.right.load(Ordering::SeqCst) + 200;
            thread::sleep(Duration::from_millis(100));
            eventually("the engine serves again", || over() || soak.right.load(Ordering::SeqCst) >= goal);
            rig.diagnostics.faults.disarm();
        }
    });

    let versions: Vec<_> = soak.versions.iter().map(|versions| versions.lock().unwrap().clone()).collect();
    let stats: Vec<_> = versions.iter().flatten().map(|(model, _)| model.stats()).collect();
    let counted = stats.iter().map(|stats| stats.requests).map(|requests| {
        requests.succeeded + requests.overloaded + requests.expired + requests.cancelled + requests.failed
    });
    assert_eq!(counted.sum::<u64>(), soak.asked.load(Ordering::SeqCst));
    // A dropped request may still be running, and meet the last fault.
    eventually("every model serves", || {
        let mut current = versions.iter().filter_map(|versions| versions.last());
        current.all(|(model, factor)| ask(model, 1).wait().is_ok_and(|outputs| outputs["y"] == tagged(1, *factor)))
    });
    eventually("the engine is ready", || soak.engine.stats().health == Health::Ready);
    assert!(accumulating.stats().requests.succeeded > 0 && chain.stats().requests.succeeded > 0);
    eventually("no sequence or request is left", || accumulating.stats().sequences + chain.stats().queued == 0);

    let restarts = stats.iter().map(|stats| stats.restarts).sum::<u64>();
    let rebuilds = device(&soak.engine).rebuilds;
    assert!(restarts > 0 && rebuilds > 0 && stats.len() > MODELS);
    println!(
        "{}: {:?} requests, {:?} checked answers, {} loads, {restarts} restarts, {rebuilds} rebuilds in {:.0?}",
        device(&soak.engine).name,
        soak.asked,
        soak.right,
        stats.len(),
        start.elapsed()
    );
    rig.finish(soak.engine.clone());
}
