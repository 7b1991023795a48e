//! Every way for a process to end, with its engine held anywhere and at any moment of its life.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use vkserve::testing::backend::{Diagnostics, FaultSite};
use vkserve::{Engine, ErrorKind, Health, Result};

use crate::child::Backend;
use crate::common::Coverage;
use crate::common::programs::expect;
use crate::rig::{Rig, SHORT, ask, convolve, convolver, eventually, load};
use crate::series::{delay, forget_shaders, run_series};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Return,
    Panic,
    Exit,
    ExitOnAnotherThread,
}

#[derive(Clone, Copy, Debug)]
enum Holder {
    Local,
    Static,
    ThreadLocal,
}

#[derive(Clone, Copy, Debug)]
enum Moment {
    /// Another thread is inside `start`, and the main thread has never called the library.
    Starting,
    Idle,
    Loading,
    Inferring,
    EngineDropped,
    ModelsDropped,
    ShuttingDown,
}

const ENDINGS: [(Ending, i32); 4] =
    [(Ending::Return, 0), (Ending::Panic, 101), (Ending::Exit, 7), (Ending::ExitOnAnotherThread, 7)];
const HOLDERS: [Holder; 3] = [Holder::Local, Holder::Static, Holder::ThreadLocal];
const MOMENTS: [Moment; 7] = {
    use Moment::*;
    [Starting, Idle, Loading, Inferring, EngineDropped, ModelsDropped, ShuttingDown]
};

/// The lengths of the three lists have no common factor, so successive runs go through every combination.
const SCENARIOS: usize = ENDINGS.len() * HOLDERS.len() * MOMENTS.len();

fn scenario(run: usize) -> ((Ending, i32), Holder, Moment) {
    (ENDINGS[run % ENDINGS.len()], HOLDERS[run % HOLDERS.len()], MOMENTS[run % MOMENTS.len()])
}

/// A sample has every pair of an ending and a moment.
pub fn check_rust(backend: &Backend, coverage: Coverage) {
    let usual = if coverage == Coverage::Sample { SCENARIOS / HOLDERS.len() } else { SCENARIOS };
    run_series("Rust", backend, usual, |run| {
        let ((ending, status), holder, moment) = scenario(run);
        // A worker that panicked would not change the status.
        let quiet = |printed: String| match printed.matches("panicked").count() {
            panics if panics == usize::from(ending == Ending::Panic) => Ok(printed),
            _ => Err(format!("a thread panicked\n{printed}")),
        };
        let mut child = backend.child(&format!("exit {run}"));
        if let Moment::Starting | Moment::Loading = moment {
            forget_shaders(&mut child);
        }
        expect(&mut child, status).and_then(quiet).map_err(|fault| format!("{ending:?} {holder:?} {moment:?}: {fault}"))
    });
}

/// Registers an exit handler that, like a driver's, is older than the engine and cannot bear anything of it to be
/// left. A real driver crashes only now and then; this fails every time.
pub fn imitate_a_drivers_teardown(diagnostics: &Arc<Diagnostics>) {
    static DIAGNOSTICS: OnceLock<Arc<Diagnostics>> = OnceLock::new();
    extern "C" fn teardown() {
        if let Some(live) =
            DIAGNOSTICS.get().map(|diagnostics| diagnostics.leaks.live()).filter(|live| !live.is_empty())
        {
            eprintln!("still live at the driver's teardown: {live:?}");
            // SAFETY: `_exit` takes no pointer and may be called anywhere.
            unsafe { libc::_exit(86) }
        }
    }
    DIAGNOSTICS.set(diagnostics.clone()).unwrap();
    // SAFETY: `teardown` does not unwind, and is in the program itself.
    assert_eq!(unsafe { libc::atexit(teardown) }, 0);
}

/// Two more threads call the C library's `exit` while the first waits for a running request.
pub fn exit_on_three_threads(backend: &Backend) {
    let rig = backend.rig();
    imitate_a_drivers_teardown(&rig.diagnostics);
    let engine = rig.start();
    let hold = rig.script().hold(FaultSite::Wait);
    let _running = ask(&load(&engine, "double", 2), 0);
    hold.reached();
    for status in [0, 1, 2] {
        // SAFETY: C leaves a second `exit` undefined, and the hook is what keeps it out of the first one's way.
        thread::spawn(move || unsafe { libc::exit(status) });
        eventually("the exit has begun", || engine.stats().health == Health::Stopped);
        thread::sleep(SHORT * 4);
    }
    drop(hold);
    thread::sleep(std::time::Duration::MAX);
}

/// Repeats `step` on another thread until the engine stops.
pub fn keep_busy(mut step: impl FnMut(usize) -> Result<()> + Send + 'static) {
    thread::spawn(move || {
        let error = (0..).find_map(|round| step(round).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::Stopped, "{error}");
    });
}

/// Each round compiles kernels that the driver has not seen.
pub fn load_and_run(engine: &Engine, round: usize) -> Result<()> {
    let channels = 5 + round % 60;
    convolve(&engine.load("passing", convolver(channels)).wait()?, channels, 8)?;
    engine.unload("passing").wait()
}

/// Brings an engine to `moment`, and gives the handles that are left to the main thread.
fn reach(moment: Moment, rig: Rig) -> Box<dyn Any + Send> {
    if let Moment::Starting = moment {
        keep_busy(move |round| load_and_run(&rig.builder().start()?, round));
        return Box::new(());
    }
    let engine = rig.start();
    if let Moment::Loading = moment {
        let own = engine.clone();
        keep_busy(move |round| load_and_run(&own, round));
        return Box::new(engine);
    }
    let models =
        [4, 8].map(|channels| (engine.load(channels.to_string(), convolver(channels)).wait().unwrap(), channels));
    if let Moment::Inferring | Moment::ShuttingDown = moment {
        models
            .clone()
            .into_iter()
            .for_each(|(model, channels)| keep_busy(move |n| convolve(&model, channels, 8 + n % 50)));
    } else {
        convolve(&models[0].0, 4, 8).unwrap();
    }
    match moment {
        Moment::EngineDropped => Box::new(models),
        Moment::ModelsDropped => Box::new(engine),
        Moment::ShuttingDown => Box::new((engine.shutdown(), engine, models)),
        _ => Box::new((engine, models)),
    }
}

pub fn play(run: usize, backend: &Backend) {
    static STATIC: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
    thread_local!(static THREAD_LOCAL: RefCell<Option<Box<dyn Any + Send>>> = const { RefCell::new(None) });
    let ((ending, status), holder, moment) = scenario(run);
    let rig = backend.rig();
    imitate_a_drivers_teardown(&rig.diagnostics);
    let mut local = Some(reach(moment, rig));
    match holder {
        Holder::Local => {}
        Holder::Static => *STATIC.lock().unwrap() = local.take(),
        Holder::ThreadLocal => THREAD_LOCAL.set(local.take()),
    }
    if let Moment::Starting | Moment::Loading | Moment::Inferring = moment {
        thread::sleep(delay(run, backend));
    }
    match ending {
        Ending::Return => {}
        Ending::Panic => panic!("the main thread gives up"),
        Ending::Exit => std::process::exit(status),
        Ending::ExitOnAnotherThread => drop(thread::spawn(move || std::process::exit(status)).join()),
    }
}
