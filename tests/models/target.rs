//! Runs a model's cases on one device, tier and precision.

use std::time::Duration;

use vkserve::{AdapterKind, Axis, DeviceChoice, Engine, Model, ModelSpec, Precision, Tensor, Tier};

use crate::common;
use crate::fixture::{Case, Fixture};

/// Far more than a software driver takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(3600);
/// A software driver gets longer texts than this, and cases named `large-`, in a full run only.
pub const SHORT_TEXT: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Cpu,
    Vulkan(Tier, Precision),
}

/// Named inputs, and what one output should be for them.
pub type Example<'a> = (Vec<(&'a str, Tensor)>, Tensor);

impl Target {
    pub fn check(self, fixture: &Fixture) {
        self.with_model(ModelSpec::file(fixture.model()), |model, is_software| {
            let mut cases = fixture.cases();
            if is_software && !common::full() {
                cases.retain(|case| case.inputs.get("input_ids").is_none_or(|ids| ids.shape()[1] <= SHORT_TEXT));
                cases.retain(|case| !case.name.starts_with("large-"));
            }
            assert!(!cases.is_empty(), "the fixture has no cases");
            cases.iter().for_each(|case| compare(model, case, self.tolerance()));
        });
    }

    /// Hands `visit` the model on the CPU, and on Vulkan in each tier and precision.
    pub fn each(spec: &ModelSpec, visit: impl Fn(&Model, Self)) {
        let [f32, f16] = [Precision::F32, Precision::F16].map(|precision| Self::Vulkan(Tier::Portable, precision));
        for target in [Self::Cpu, f32, f16, Self::Vulkan(Tier::Matrix, Precision::F16)] {
            target.with_model(spec.clone(), |model, _| visit(model, target));
        }
    }

    /// Checks the model's only `output` on [`Self::each`] target.
    pub fn check_each(spec: &ModelSpec, output: &str, examples: &[Example]) {
        assert!(!examples.is_empty());
        Self::each(spec, |model, target| {
            for (index, (inputs, expected)) in examples.iter().cloned().enumerate() {
                let inputs = inputs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
                let name = format!("example {index} on {target:?}");
                let outputs = [(output.into(), expected)].into();
                compare(model, &Case { name, inputs, outputs }, target.tolerance());
            }
        });
    }

    fn tolerance(self) -> f64 {
        if matches!(self, Self::Vulkan(_, Precision::F16)) { 1e-2 } else { 1e-4 }
    }

    /// An engine, the tier and precision of its models, and whether it is on a software driver.
    pub fn start(self) -> Option<(Engine, Option<Tier>, Precision, bool)> {
        let builder = Engine::builder().no_cache().stall_timeout(PATIENCE);
        let (builder, tier, precision, is_software) = match self {
            Self::Cpu => (builder.device(DeviceChoice::Cpu), None, Precision::F32, false),
            Self::Vulkan(tier, precision) => {
                let adapter = common::adapter()?;
                if adapter.tier.as_ref().is_ok_and(|&best| best < tier) {
                    common::skip(&format!("{} has no {tier} tier", adapter.name));
                    return None;
                }
                let builder = builder.device(DeviceChoice::Vulkan(adapter.index)).tier(tier);
                (builder, Some(tier), precision, adapter.kind == AdapterKind::Software)
            }
        };
        Some((builder.start().unwrap(), tier, precision, is_software))
    }

    /// Loads a model, tells `visit` whether it is on a software driver, and checks that nothing fell back.
    fn with_model(self, spec: ModelSpec, visit: impl FnOnce(&Model, bool)) {
        let Some((engine, tier, precision, is_software)) = self.start() else { return };
        let spec = spec.precision(precision).cpu_fallback(false).timeout(PATIENCE);
        let model = engine.load("model", spec).wait().unwrap();
        let pipelines = || engine.stats().devices.iter().map(|device| device.pipelines).sum::<usize>();
        let compiled_at_load = pipelines();
        visit(&model, is_software);
        let stats = model.stats();
        assert_eq!((stats.tier, stats.precision), (tier, precision));
        assert_eq!(stats.fallbacks, Vec::<String>::new());
        assert_eq!(pipelines(), compiled_at_load, "a request's shape cost a compile");
    }
}

/// A size of 0 stands for a dynamic axis.
pub fn axes(shape: &[usize]) -> Vec<Axis> {
    shape.iter().map(|&size| if size == 0 { Axis::Dynamic(None) } else { Axis::Fixed(size) }).collect()
}

pub fn compare(model: &Model, case: &Case, tolerance: f64) {
    each_output(model, case, |label, actual, expected| {
        let error = common::relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
        eprintln!("{label} is off by {error:.1e}");
        assert!(error <= tolerance, "{label} is off by {error:e}, more than {tolerance:e}");
    });
}

/// Runs a case, checks the shapes, and hands `judge` each output's label, actual value and expected value.
pub fn each_output(model: &Model, case: &Case, judge: impl Fn(&str, &Tensor, &Tensor)) {
    let outputs = model.infer(case.inputs.clone()).timeout(PATIENCE).wait().unwrap();
    assert_eq!(outputs.len(), case.outputs.len(), "{}", case.name);
    for (name, actual) in outputs.iter() {
        let label = format!("{}: {name}", case.name);
        let expected = &case.outputs[name];
        assert_eq!(actual.shape(), expected.shape(), "{label}");
        judge(&label, actual, expected);
    }
}
