//! A Rust process exits cleanly in every way, wherever it holds its engine and whatever the engine is doing.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Mutex;
use std::thread;

use vkserve::{ChainStep, ModelSpec};

use crate::child::Backend;
use crate::common::Coverage;
use crate::common::programs::expect;
use crate::repeat::{delay, disable_shader_cache, repeat_exits};
use crate::rig::*;
use crate::workload::{keep_busy, load_and_run, register_fake_driver_teardown};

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

impl Ending {
    fn status(self) -> i32 {
        match self {
            Self::Return => 0,
            Self::Panic => 101,
            Self::Exit | Self::ExitOnAnotherThread => 7,
        }
    }
}

const ENDINGS: [Ending; 4] = [Ending::Return, Ending::Panic, Ending::Exit, Ending::ExitOnAnotherThread];
const HOLDERS: [Holder; 3] = [Holder::Local, Holder::Static, Holder::ThreadLocal];
const MOMENTS: [Moment; 7] = {
    use Moment::*;
    [Starting, Idle, Loading, Inferring, EngineDropped, ModelsDropped, ShuttingDown]
};

/// The lengths of the three lists have no common factor, so successive runs go through every combination.
const COMBINATIONS: usize = ENDINGS.len() * HOLDERS.len() * MOMENTS.len();

fn combination(run: usize) -> (Ending, Holder, Moment) {
    (ENDINGS[run % ENDINGS.len()], HOLDERS[run % HOLDERS.len()], MOMENTS[run % MOMENTS.len()])
}

/// A sample has every pair of an ending and a moment.
pub fn check_rust(backend: &Backend, coverage: Coverage) {
    let runs = if coverage == Coverage::Sample { COMBINATIONS / HOLDERS.len() } else { COMBINATIONS };
    repeat_exits("Rust", backend, runs, |run| {
        let (ending, holder, moment) = combination(run);
        let status = ending.status();
        // A worker that panicked would not change the status.
        let check_panics = |printed: String| match printed.matches("panicked").count() {
            panics if panics == usize::from(ending == Ending::Panic) => Ok(printed),
            _ => Err(format!("a thread panicked\n{printed}")),
        };
        let mut child = backend.child(&format!("exit {run}"));
        if let Moment::Starting | Moment::Loading = moment {
            disable_shader_cache(&mut child);
        }
        expect(&mut child, status)
            .and_then(check_panics)
            .map_err(|fault| format!("{ending:?} {holder:?} {moment:?}: {fault}"))
    });
}

/// Brings an engine to `moment`, and gives the handles that are left to the main thread.
fn reach(moment: Moment, rig: Rig) -> Box<dyn Any + Send> {
    if let Moment::Starting = moment {
        keep_busy(move |round| load_and_run(&rig.builder().start()?, round));
        return Box::new(());
    }
    let engine = rig.start();
    if let Moment::Loading = moment {
        let busy_engine = engine.clone();
        keep_busy(move |round| load_and_run(&busy_engine, round));
        return Box::new(engine);
    }
    let models =
        [4, 8].map(|channels| (engine.load(channels.to_string(), convolver(channels)).wait().unwrap(), channels));
    let sequence = engine.load("sum", accumulator(1)).wait().unwrap().open_sequence().unwrap();
    if let Moment::Inferring | Moment::ShuttingDown = moment {
        let busy_sequence = sequence.model().open_sequence().unwrap();
        keep_busy(move |_| add(&busy_sequence, 1).wait().map(drop));
        let step = |from, to| ChainStep::new("sum").input("x", from).input("sum", from).output("y", to);
        let chain = engine.load("chain", ModelSpec::chain([step("x", "t"), step("t", "y")])).wait().unwrap();
        keep_busy(move |_| ask(&chain, 0).wait().map(drop));
        for (model, channels) in models.clone() {
            keep_busy(move |round| convolve(&model, channels, 8 + round % 50));
        }
    } else {
        convolve(&models[0].0, 4, 8).unwrap();
    }
    match moment {
        Moment::EngineDropped => Box::new((models, sequence)),
        Moment::ModelsDropped => Box::new(engine),
        Moment::ShuttingDown => Box::new((engine.shutdown(), engine, models, sequence)),
        _ => Box::new((engine, models, sequence)),
    }
}

pub fn child(run: usize, backend: &Backend) {
    static STATIC: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
    thread_local!(static THREAD_LOCAL: RefCell<Option<Box<dyn Any + Send>>> = const { RefCell::new(None) });
    let (ending, holder, moment) = combination(run);
    let status = ending.status();
    let rig = backend.rig();
    register_fake_driver_teardown(&rig.diagnostics);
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
