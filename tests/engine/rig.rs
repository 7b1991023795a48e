//! Engines to test on, and small models whose answers are known exactly. The exit tests use this too.
#![allow(dead_code)]

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use vkserve::testing::backend::scripted::{Script, ScriptedCall};
use vkserve::testing::backend::{Diagnostics, FaultSite, ObjectKind};
use vkserve::testing::graph::{Graph, Op, Padding, Unary, Window};
use vkserve::{
    Axis, ChainStep, DType, DeviceChoice, DeviceStats, Engine, EngineBuilder, ErrorKind, Health, Inference, Model,
    ModelSpec, Outputs, Pending, Result, Sequence, State, Tensor, TensorInfo,
};

use crate::common;

/// A deadline that a test means to miss, by holding the call that it covers.
pub const SHORT: Duration = Duration::from_millis(50);
/// A deadline that one call is meant to miss and the others must meet, also on a busy machine.
pub const AMPLE: Duration = Duration::from_secs(2);

/// A kind of device, and the diagnostics of the engines that are started on it.
#[derive(Clone)]
pub struct Rig {
    pub device: DeviceChoice,
    pub diagnostics: Arc<Diagnostics>,
    script: Option<Arc<Script>>,
}

impl Rig {
    pub fn on(device: DeviceChoice) -> Self {
        Self { device, diagnostics: Arc::default(), script: None }
    }

    pub fn cpu() -> Self {
        Self::on(DeviceChoice::Cpu)
    }

    /// One scripted GPU, demanded.
    pub fn scripted() -> Self {
        Self::with(Script::gpus(1), DeviceChoice::Gpu)
    }

    pub fn with(script: Arc<Script>, device: DeviceChoice) -> Self {
        Self { script: Some(script), ..Self::on(device) }
    }

    pub fn vulkan() -> Self {
        Self::on(common::TestDevice::Vulkan.choice())
    }

    pub fn script(&self) -> &Script {
        self.script.as_ref().unwrap()
    }

    pub fn with_diagnostics(self, diagnostics: Arc<Diagnostics>) -> Self {
        Self { diagnostics, ..self }
    }

    /// Calls `meanwhile` while the request that `first` makes is held on the scripted device, and begins a new journal.
    pub fn behind<T>(&self, first: impl FnOnce() -> Inference, meanwhile: impl FnOnce() -> T) -> T {
        let hold = self.script().hold(FaultSite::Wait);
        let running = first();
        hold.reached();
        self.runs();
        let result = meanwhile();
        drop(hold);
        running.wait().unwrap();
        result
    }

    /// The rows of each run in the journal, which begins anew.
    pub fn runs(&self) -> Vec<usize> {
        let rows = |(call, _)| if let ScriptedCall::Run(rows) = call { Some(rows) } else { None };
        self.script().journal().into_iter().filter_map(rows).collect()
    }

    pub fn builder(&self) -> EngineBuilder {
        let builder = Engine::builder().device(self.device.clone()).diagnostics(self.diagnostics.clone()).no_cache();
        // A software driver compiles inside a first run, which has taken over a minute on a busy machine.
        let builder = builder.restarts(3, Duration::from_millis(1)).shutdown_timeout(Duration::from_secs(200));
        // Tuning would take the faults that a test means for a request.
        let builder = builder.tune_kernels(self.diagnostics.overrides.tunes_software);
        self.script.iter().fold(builder, |builder, script| builder.scripted(script.clone()))
    }

    pub fn start(&self) -> Engine {
        self.builder().start().unwrap()
    }

    /// Live objects but for pipelines, which a device keeps once it has compiled them.
    pub fn live(&self) -> Vec<(ObjectKind, usize)> {
        self.diagnostics.leaks.live().into_iter().filter(|(object, _)| *object != ObjectKind::Pipeline).collect()
    }

    /// Shuts `engine` down once no thread is stuck, and checks that nothing is left.
    #[track_caller]
    pub fn finish(&self, engine: Engine) {
        eventually("no thread is stuck", || engine.stats().stuck_threads == 0);
        let report = engine.shutdown().wait().unwrap();
        assert!(report.is_clean(), "{report:?}");
        assert_eq!(self.diagnostics.leaks.live(), []);
        // `tests/run` turns the validation layer on. It also reports each object that outlives its device.
        assert_eq!(vkserve::testing::vulkan::validation_messages(), [""; 0]);
    }
}

pub const WIDTH: usize = 8;

fn diagonal(factor: u16) -> Tensor {
    let values = (0..WIDTH * WIDTH).map(|at| if at / WIDTH == at % WIDTH { f32::from(factor) } else { 0.0 });
    Tensor::new([WIDTH, WIDTH], values.collect()).unwrap()
}

/// `y = factor * x` for `x` of `[N,8]`, as a matmul.
pub fn scaler(factor: u16) -> ModelSpec {
    let mut graph = Graph::default();
    let axes = vec![Axis::Dynamic(Some("N".into())), Axis::Fixed(WIDTH)];
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(axes)));
    let weight = graph.add_constant(diagonal(factor));
    let y = graph.apply("scale", Op::MatMul { activation: None }, &[x, weight]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

/// Rows that no other tag has, and whose multiples are exact in f32.
pub fn tagged(tag: u16, factor: u16) -> Tensor {
    let rows = usize::from(tag % 3) + 1;
    let values = (0..rows * WIDTH).map(|at| (f32::from(tag) + at as f32) * f32::from(factor));
    Tensor::new([rows, WIDTH], values.collect()).unwrap()
}

pub fn load(engine: &Engine, name: &str, factor: u16) -> Model {
    engine.load(name, scaler(factor)).wait().unwrap()
}

pub fn ask(model: &Model, tag: u16) -> Inference {
    model.infer([("x", tagged(tag, 1))])
}

#[track_caller]
pub fn assert_scaled(answer: Result<Outputs>, tag: u16, factor: u16) {
    assert_eq!(answer.unwrap()["y"], tagged(tag, factor));
}

#[track_caller]
pub fn assert_serves(model: &Model, factor: u16) {
    assert_scaled(ask(model, 7).wait(), 7, factor);
}

/// `total = factor * x + sum` and `y = -total`, for `[N,8]`. In a sequence, `total` feeds `sum`.
pub fn accumulator(factor: u16) -> ModelSpec {
    let mut graph = Graph::default();
    let axes = vec![Axis::Dynamic(Some("N".into())), Axis::Fixed(WIDTH)];
    let [x, sum] = ["x", "sum"].map(|name| graph.add_input(TensorInfo::new(name, DType::F32, Some(axes.clone()))));
    let inputs = vec![Some(x), Some(graph.add_constant(diagonal(factor))), None, Some(sum)];
    let total = graph.add_node("add", Op::MatMul { activation: None }, inputs).unwrap()[0];
    let y = graph.apply("negate", Op::Unary(Unary::Neg), &[total]).unwrap();
    graph.add_output("total", total);
    graph.add_output("y", y);
    ModelSpec::graph(graph).state(State::new("sum", "total"))
}

pub fn filled(value: f32) -> Tensor {
    Tensor::new([1, WIDTH], vec![value; WIDTH]).unwrap()
}

/// Starts a step of an [`accumulator`].
pub fn add(sequence: &Sequence, value: u16) -> Pending<Outputs> {
    sequence.infer([("x", filled(value.into()))])
}

#[track_caller]
pub fn assert_total(answer: Result<Outputs>, total: u16) {
    assert_eq!(Vec::from_iter(answer.unwrap()), [("y".into(), filled(-f32::from(total)))]);
}

/// A chain from `x` to `y` through [`scaler`]s of these names.
pub fn in_series(models: &[&str]) -> ModelSpec {
    let tensor = |number: usize| match number {
        0 => "x".into(),
        _ if number == models.len() => "y".into(),
        _ => format!("t{number}"),
    };
    let step = |(at, model): (usize, &&str)| ChainStep::new(*model).input("x", tensor(at)).output("y", tensor(at + 1));
    ModelSpec::chain(models.iter().enumerate().map(step))
}

/// Two 3x3 convolutions of ones with a ReLU between, as in an upscaler. Each `channels` needs kernels of its own.
pub fn convolver(channels: usize) -> ModelSpec {
    let mut graph = Graph::default();
    let axes = vec![Axis::Fixed(1), Axis::Fixed(3), Axis::Dynamic(None), Axis::Dynamic(None)];
    let mut value = graph.add_input(TensorInfo::new("x", DType::F32, Some(axes)));
    for (from, to, activation) in [(3, channels, Some(Unary::Relu)), (channels, 3, None)] {
        let weight = graph.add_constant(Tensor::new([to, from, 3, 3], vec![1.0_f32; to * from * 9]).unwrap());
        let window = Window { strides: vec![1; 2], dilations: vec![1; 2], padding: Padding::Explicit(vec![(0, 0); 2]) };
        value = graph.apply("convolve", Op::Conv { window, groups: 1, activation }, &[value, weight]).unwrap();
    }
    graph.add_output("y", value);
    ModelSpec::graph(graph)
}

/// Runs a [`convolver`] on an image of ones, and checks the answer if there is one.
pub fn convolve(model: &Model, channels: usize, side: usize) -> Result<()> {
    let outputs = model.infer([("x", Tensor::new([1, 3, side, side], vec![1.0_f32; 3 * side * side])?)]).wait()?;
    let side = side - 4;
    let sum = (27 * 9 * channels) as f32;
    assert_eq!(outputs["y"], Tensor::new([1, 3, side, side], vec![sum; 3 * side * side])?);
    Ok(())
}

/// One node of self-attention over `x` of `[N,L,4]`. Its time grows with the square of `L`, and its memory does not.
pub fn attender() -> ModelSpec {
    let mut graph = Graph::default();
    let axes = vec![Axis::Dynamic(Some("N".into())), Axis::Dynamic(Some("L".into())), Axis::Fixed(4)];
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(axes)));
    let y = graph.apply("attend", Op::Attention { scale: 0.5, zero_masked_rows: false }, &[x, x, x]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

/// An input for an [`attender`].
pub fn tokens(rows: usize, length: usize) -> [(&'static str, Tensor); 1] {
    let values = (0..rows * length * 4).map(|at| (at % 23) as f32 / 23.0);
    [("x", Tensor::new([rows, length, 4], values.collect()).unwrap())]
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
pub fn assert_mentions(reasons: &[impl ToString], words: &str) {
    let reasons: Vec<_> = reasons.iter().map(ToString::to_string).collect();
    assert!(reasons.iter().any(|reason| reason.contains(words)), "{reasons:?}");
}

/// Waits for something that another thread brings about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn wait_for_health(model: &Model, health: Health) {
    eventually(&format!("{} is {health}", model.name()), || model.stats().health == health);
}

/// The engine's first device.
pub fn device(engine: &Engine) -> DeviceStats {
    engine.stats().devices.remove(0)
}

/// A number from the environment.
pub fn setting(variable: &str) -> Option<usize> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

/// Tells other threads to stop, also when the thread that holds it panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}
