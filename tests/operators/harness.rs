//! Runs a family of cases on one device, straight through the back-end trait, and reports every one that fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};
use vkserve::testing::backend::{Device, DeviceDesc, Diagnostics, Runner, TestOverrides};
use vkserve::testing::cpu::{self, CpuPool};
use vkserve::testing::graph::Graph;
use vkserve::testing::vulkan;
use vkserve::{DType, ErrorKind, Precision, Tensor, Tier};

use crate::builder::{Case, Placement, Table};
use crate::common::Coverage;
use crate::compare::compare;
use crate::{common, reference};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// The CPU with one worker. Small nodes stay on the calling thread.
    Cpu,
    /// Every node, however small, is shared among three workers.
    CpuWorkers,
    PortableF32,
    PortableF16,
    /// The matrix tier, with the cooperative matrix kernels alone.
    MatrixF16,
    /// The matrix tier with the MMA kernels, which are emulated on a device without NVIDIA's fragment layout.
    MmaF16,
    /// The PTX kernels, and counters in place of barriers.
    HopperF16,
    HopperF32,
    /// Portable f32 with 128 threads, 16 KiB of shared memory, 7 workgroups along an axis, and short submissions.
    LowLimits,
    MatrixLowLimits,
}

impl Target {
    fn tier(self) -> Option<Tier> {
        match self {
            Self::Cpu | Self::CpuWorkers => None,
            Self::PortableF32 | Self::PortableF16 | Self::LowLimits => Some(Tier::Portable),
            Self::MatrixF16 | Self::MmaF16 | Self::MatrixLowLimits => Some(Tier::Matrix),
            Self::HopperF16 | Self::HopperF32 => Some(Tier::Hopper),
        }
    }

    fn precision(self) -> Precision {
        if matches!(self, Self::PortableF16 | Self::MatrixF16 | Self::MmaF16 | Self::HopperF16 | Self::MatrixLowLimits)
        {
            Precision::F16
        } else {
            Precision::F32
        }
    }

    fn limits(self) -> TestOverrides {
        let mut limits =
            TestOverrides { mma: Some(matches!(self, Self::MmaF16 | Self::HopperF16)), ..TestOverrides::default() };
        if matches!(self, Self::LowLimits | Self::MatrixLowLimits) {
            limits.submission_flops = Some(1_000_000);
            limits.workgroup_threads = Some(128);
            limits.shared_bytes = Some(16 << 10);
            limits.workgroups = Some(7);
        }
        limits
    }

    fn forcing(self, variant: usize) -> TestOverrides {
        // With so few SMs, the persistent kernels take several tiles each.
        let sm_count = (self.tier() == Some(Tier::Hopper)).then_some(3);
        TestOverrides { variant: Some(variant), sm_count, ..self.limits() }
    }

    pub fn open(self, diagnostics: Arc<Diagnostics>) -> Arc<dyn Device> {
        let desc = describe(self.tier(), diagnostics);
        let cpu_pool =
            if self == Self::CpuWorkers { CpuPool::with_threshold(Some(3), 0) } else { CpuPool::new(Some(1)) };
        match self.tier() {
            None => cpu::open(&desc, cpu_pool).unwrap(),
            Some(_) => vulkan::open(&common::adapter(), &desc, cpu_pool).unwrap(),
        }
    }
}

pub fn describe(tier: Option<Tier>, diagnostics: Arc<Diagnostics>) -> DeviceDesc {
    DeviceDesc { tier, diagnostics, ..DeviceDesc::default() }
}

/// A sample is every eighth case.
pub fn check(family: fn(&mut Table), target: Target, coverage: Coverage) {
    let mut table = Table::default();
    family(&mut table);
    if coverage == Coverage::Sample {
        table.0 = table.0.into_iter().step_by(8).collect();
    }
    check_table(table, target, target.limits());
}

/// Forces each kernel variant in turn. In a sample, each variant gets its own share of the cases.
pub fn check_variants(family: fn(&mut Table), target: Target, coverage: Coverage) {
    let shares = if coverage == Coverage::Sample { 53 } else { 1 };
    let variants = 0..match target {
        Target::MmaF16 => vulkan::MMA_VARIANTS,
        Target::HopperF16 | Target::HopperF32 => vulkan::WGMMA_VARIANTS,
        _ => vulkan::MAX_VARIANTS,
    };
    let check = move |variant: usize| {
        let mut table = Table::default();
        family(&mut table);
        let share = table.0.into_iter().skip(variant % shares).step_by(shares).collect();
        check_table(Table(share), target, target.forcing(variant));
    };
    // Most of the time goes into compiling. A failure's thread names its variant.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for together in Vec::from_iter(variants).chunks(cores) {
        let start =
            |&variant| std::thread::Builder::new().name(format!("variant {variant}")).spawn(move || check(variant));
        let outcomes =
            Vec::from_iter(together.iter().map(start)).into_iter().map(|thread| thread.unwrap().join().is_ok());
        assert!(!Vec::from_iter(outcomes).contains(&false), "one of the variants {together:?} failed");
    }
}

/// Forces one kernel variant. A sample has at least `sample_size` cases.
pub fn check_variant(family: fn(&mut Table), target: Target, variant: usize, coverage: Coverage, sample_size: usize) {
    let mut table = Table::default();
    family(&mut table);
    let step = if coverage == Coverage::Sample { (table.0.len() / sample_size).max(1) } else { 1 };
    let share = table.0.into_iter().skip(variant % step).step_by(step).collect();
    check_table(Table(share), target, target.forcing(variant));
}

/// Bounds the devices that are open at once, on a machine with many cores. NVIDIA's driver allows only so many.
fn acquire_device_permit() -> MutexGuard<'static, ()> {
    static PERMITS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    PERMITS
        .iter()
        .find_map(Mutex::try_lock)
        .unwrap_or_else(|| PERMITS[NEXT.fetch_add(1, Ordering::Relaxed) % 16].lock())
}

fn check_table(mut table: Table, target: Target, limits: TestOverrides) {
    let filter = std::env::var("VKSERVE_CASE").unwrap_or_default();
    let applies = |case: &Case| case.placement != Placement::CpuOnly || target.tier().is_none();
    table.0.retain(|case| applies(case) && case.name.contains(&filter));
    if table.0.is_empty() {
        assert!(!filter.is_empty(), "the family has no case for {target:?}");
        return;
    }
    let _permit = acquire_device_permit();
    let diagnostics = Diagnostics::new(limits, true);
    let device = target.open(diagnostics.clone());
    let outcome = |case: &Case| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check_case(case, target, &device)));
        outcome.unwrap_or(Err("panicked".into())).err().map(|failure| format!("{}: {failure}", case.name))
    };
    let failures: Vec<_> = table.0.iter().filter_map(outcome).collect();
    assert!(failures.is_empty(), "{} of {} cases failed:\n{}", failures.len(), table.0.len(), failures.join("\n"));
    drop(device);
    assert_eq!(diagnostics.leaks.live(), [], "objects outlived the device");
    assert_eq!(vulkan::validation_messages(), Vec::<String>::new());
}

fn check_case(case: &Case, target: Target, device: &Arc<dyn Device>) -> Result<(), String> {
    let half = target.precision() == Precision::F16;
    let (graph, rounds) = case.build(half);
    let graph = Arc::new(graph);
    let mut runner =
        device.clone().load(graph.clone(), target.precision()).map_err(|error| format!("load: {error}"))?;
    for (round, inputs) in rounds.into_iter().enumerate() {
        let checked = if case.fails && round == 1 {
            match runner.run(inputs) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
                other => Err(format!("gave {other:?}, not InvalidInput")),
            }
        } else {
            let known = case.known.as_deref().filter(|_| round == 0);
            check_round(&graph, &mut runner, inputs, known, if half { 1e-2 } else { 1e-4 })
        };
        checked.map_err(|failure| format!("round {round}: {failure}"))?;
    }

    let status = runner.status();
    if (status.tier, status.precision) != (target.tier(), target.precision()) {
        return Err(format!("ran in {} on the tier {:?}: {:?}", status.precision, status.tier, status.fallbacks));
    }
    let has_shared_memory = target.limits().shared_bytes.is_none();
    let must_stay = case.placement == Placement::WhollyOnGpu
        || (case.placement == Placement::NeedsSharedMemory && has_shared_memory);
    if must_stay && !status.fallbacks.is_empty() {
        return Err(format!("fell back: {:?}", status.fallbacks));
    }
    Ok(())
}

fn check_round(
    graph: &Graph,
    runner: &mut Runner,
    inputs: Vec<Tensor>,
    known: Option<&[f64]>,
    tolerance: f64,
) -> Result<(), String> {
    let expected = reference::run(graph, inputs.iter().map(reference::Array::from_tensor).collect());
    if let Some(known) = known {
        let agrees = |(value, known): (&reference::Number, &f64)| (value.float() - known).abs() < 1e-6;
        if !expected[0].values.iter().zip(known.iter().cycle()).all(agrees) {
            return Err(format!("the reference does not give {known:?}"));
        }
    }
    let outputs = runner.run(inputs).map_err(|error| format!("{:?}: {error}", error.kind()))?;
    if outputs.len() != expected.len() {
        return Err(format!("gave {} outputs, not {}", outputs.len(), expected.len()));
    }
    outputs.iter().zip(&expected).enumerate().try_for_each(|(index, (actual, expected))| {
        let tolerance = if expected.dtype == DType::F64 { 1e-12 } else { tolerance };
        compare(actual, expected, tolerance).map_err(|failure| format!("output {index} {failure}"))
    })
}
