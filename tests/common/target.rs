//! Runs a model on one device, tier and precision, and compares its outputs with the reference engine's.

use std::time::Duration;

use vkserve::{Axis, DeviceChoice, Engine, EngineBuilder, Model, ModelSpec, Precision, Tensor, Tier};

use super::TestDevice;
use super::fixtures::{Case, Fixture};

/// Far more than a software driver takes on a busy machine.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// Declares a test for each target that compares a fixture's model with its reference answers. The brackets hold the
/// arguments of `#[test_on]`. `with_large_cases` gives the fixture's large cases tests of their own, which a software
/// driver runs only in a full run.
#[allow(unused_macros)]
macro_rules! reference_tests {
    ($test:ident, $fixture:literal, [$($targets_and_needs:tt)+]) => {
        mod $test {
            use $crate::common::target::Target;

            #[test_macros::test_on($($targets_and_needs)+)]
            fn all_cases(target: Target) {
                target.check_fixture($fixture, |_| true);
            }
        }
    };
    ($test:ident, $fixture:literal, [$($targets_and_needs:tt)+], with_large_cases) => {
        mod $test {
            use $crate::common::target::Target;

            #[test_macros::test_on($($targets_and_needs)+)]
            fn small_cases(target: Target) {
                target.check_fixture($fixture, |case| !case.is_large());
            }

            #[test_macros::test_on($($targets_and_needs)+, gpu_or_full)]
            fn large_cases(target: Target) {
                target.check_fixture($fixture, |case| case.is_large());
            }
        }
    };
}
#[allow(unused_imports)]
pub(crate) use reference_tests;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Cpu,
    Vulkan(Tier, Precision),
}

/// Named inputs, and the expected value of one output.
pub type Example<'a> = (Vec<(&'a str, Tensor)>, Tensor);

impl Target {
    pub fn cpu() -> Self {
        Self::Cpu
    }

    pub fn portable_f32() -> Self {
        Self::Vulkan(Tier::Portable, Precision::F32)
    }

    pub fn portable_f16() -> Self {
        Self::Vulkan(Tier::Portable, Precision::F16)
    }

    pub fn matrix_f16() -> Self {
        Self::Vulkan(Tier::Matrix, Precision::F16)
    }

    pub fn hopper_f32() -> Self {
        Self::Vulkan(Tier::Hopper, Precision::F32)
    }

    pub fn hopper_f16() -> Self {
        Self::Vulkan(Tier::Hopper, Precision::F16)
    }

    pub fn tier(self) -> Option<Tier> {
        match self {
            Self::Cpu => None,
            Self::Vulkan(tier, _) => Some(tier),
        }
    }

    pub fn precision(self) -> Precision {
        match self {
            Self::Cpu => Precision::F32,
            Self::Vulkan(_, precision) => precision,
        }
    }

    pub fn tolerance(self) -> f64 {
        if self.precision() == Precision::F16 { 1e-2 } else { 1e-4 }
    }

    pub fn builder(self) -> EngineBuilder {
        let builder = Engine::builder().no_cache().stall_timeout(LONG_TIMEOUT);
        match self {
            Self::Cpu => builder.device(DeviceChoice::Cpu),
            Self::Vulkan(tier, _) => builder.device(TestDevice::Vulkan.choice()).tier(tier),
        }
    }

    pub fn start(self) -> Engine {
        self.builder().start().unwrap()
    }

    /// Checks the cases of the fixture `name` that `is_selected` accepts.
    pub fn check_fixture(self, name: &str, is_selected: fn(&Case) -> bool) {
        let fixture = Fixture::named(name);
        let mut cases = fixture.cases();
        cases.retain(is_selected);
        assert!(!cases.is_empty(), "the fixture has no such cases");
        self.with_model(ModelSpec::file(fixture.model()), |model| {
            cases.iter().for_each(|case| compare(model, case, self.tolerance()));
        });
    }

    /// Checks a model whose only output is named `output`.
    pub fn check_examples(self, spec: ModelSpec, output: &str, examples: &[Example]) {
        assert!(!examples.is_empty());
        self.with_model(spec, |model| {
            for (index, (inputs, expected)) in examples.iter().cloned().enumerate() {
                let name = format!("example {index}");
                let inputs = inputs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
                let outputs = [(output.into(), expected)].into();
                compare(model, &Case { name, inputs, outputs }, self.tolerance());
            }
        });
    }

    /// Loads a model and hands it to `visit`. Then checks that nothing fell back, and that no request compiled a
    /// kernel.
    pub fn with_model(self, spec: ModelSpec, visit: impl FnOnce(&Model)) {
        let engine = self.start();
        let spec = spec.precision(self.precision()).cpu_fallback(false).timeout(LONG_TIMEOUT);
        let model = engine.load("model", spec).wait().unwrap();
        let pipelines = || engine.stats().devices.iter().map(|device| device.pipelines).sum::<usize>();
        let compiled_at_load = pipelines();
        visit(&model);
        let stats = model.stats();
        assert_eq!((stats.tier, stats.precision), (self.tier(), self.precision()));
        assert_eq!(stats.fallbacks, Vec::<String>::new());
        assert_eq!(pipelines(), compiled_at_load, "a request's shape cost a compile");
    }
}

/// Turns sizes into axes. A size of 0 stands for a dynamic axis.
pub fn axes(shape: &[usize]) -> Vec<Axis> {
    shape.iter().map(|&size| if size == 0 { Axis::Dynamic(None) } else { Axis::Fixed(size) }).collect()
}

/// Runs a case, and checks the relative error of each output.
pub fn compare(model: &Model, case: &Case, tolerance: f64) {
    each_output(model, case, |label, actual, expected| {
        let error = super::relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
        eprintln!("{label} is off by {error:.1e}");
        assert!(error <= tolerance, "{label} is off by {error:e}, more than {tolerance:e}");
    });
}

/// Runs a case, checks the shapes, and hands `judge` each output's label, actual value and expected value.
pub fn each_output(model: &Model, case: &Case, judge: impl Fn(&str, &Tensor, &Tensor)) {
    let outputs = model.infer(case.inputs.clone()).timeout(LONG_TIMEOUT).wait().unwrap();
    assert_eq!(outputs.len(), case.outputs.len(), "{}", case.name);
    for (name, actual) in outputs.iter() {
        let label = format!("{}: {name}", case.name);
        let expected = &case.outputs[name];
        assert_eq!(actual.shape(), expected.shape(), "{label}");
        judge(&label, actual, expected);
    }
}
