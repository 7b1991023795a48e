//! Compiles the pipelines of every case with Mesa's compilers for other vendors' GPUs, and reads what they made.
//!
//! Mesa's shims stand in for the kernel drivers, so no such GPU is needed, and nothing can run. `tests/run --full`
//! installs them, and runs these tests.

mod drivers;
mod listings;

use std::collections::{BTreeSet, HashSet};
use std::num::NonZero;
use std::path::Path;
use std::process::Command;
use std::thread;

use parking_lot::Mutex;
use test_macros::test_needing;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::graph::Op;
use vkserve::testing::vulkan::{self, Compiler, KernelCode, PipelineDesc, Shader};

use self::drivers::Driver;
use self::listings::Compiled;
use crate::FAMILIES;
use crate::builder::{Placement, Table};
use crate::common::Coverage;

/// Set in the process that has the vendor's driver.
const IS_CHILD: &str = "VKSERVE_VENDOR_CHILD";
const SAMPLES_OF_A_SHADER: usize = 8;
const FAULTS_SHOWN: usize = 20;

macro_rules! gpus {
    ($($test:ident: $driver:ident $gpu:literal, $coverage:ident;)+) => {$(
        #[test_needing(full, vendor_compilers)]
        fn $test() {
            check(stringify!($test), Driver::$driver, $gpu, Coverage::$coverage);
        }
    )+};
}

// A sample is some variants of each shader, under the validation layer.
gpus! {
    every_pipeline_keeps_its_numbers_on_radv: Radv "navi31", All;
    every_pipeline_keeps_its_numbers_on_nvk: Nvk "172", All;
    every_pipeline_keeps_its_numbers_on_turnip: Turnip "740", All;
    a_sample_is_valid_on_amd_polaris: Radv "polaris10", Sample;
    a_sample_is_valid_on_amd_rdna2: Radv "navi21", Sample;
    a_sample_is_valid_on_amd_rdna3: Radv "navi31", Sample;
    a_sample_is_valid_on_amd_rdna4: Radv "gfx1201", Sample;
    a_sample_is_valid_on_nvidia_turing: Nvk "164", Sample;
    a_sample_is_valid_on_nvidia_ampere: Nvk "172", Sample;
    a_sample_is_valid_on_nvidia_blackwell: Nvk "1b2", Sample;
    a_sample_is_valid_on_adreno_740: Turnip "740", Sample;
}

/// Runs `test` again in a process that sees `gpu` alone.
fn check(test: &str, driver: Driver, gpu: &str, coverage: Coverage) {
    if std::env::var_os(IS_CHILD).is_some() {
        return check_in_child(driver, coverage);
    }
    let root = std::env::var_os("VKSERVE_VENDORS").expect("tests/run --full sets VKSERVE_VENDORS");
    let mut child = driver.command(Path::new(&root), gpu, &std::env::current_exe().unwrap());
    child.args(["--include-ignored", "--nocapture", "--exact", &format!("vendors::{test}")]).env(IS_CHILD, "1");
    child.env("VKSERVE_VALIDATE", if coverage == Coverage::Sample { "1" } else { "" });
    let output = child.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains("1 passed"), "{}\n{printed}", output.status);
    print!("{printed}");
}

fn check_in_child(driver: Driver, coverage: Coverage) {
    let adapters = vkserve::adapters().unwrap();
    let [adapter] = &adapters[..] else { panic!("the shim should show one GPU: {adapters:?}") };
    let compiler = Compiler::open(adapter, driver == Driver::Nvk).unwrap();
    let mut pipelines = pipelines_of_all_cases(&compiler);
    // NVK can compile the kernels of every tier.
    if driver == Driver::Nvk {
        let names = pipelines.iter().map(|pipeline| pipeline.shader.name.to_owned());
        assert_eq!(BTreeSet::from_iter(names), shipped_shaders(), "each shader needs a case");
    }
    if coverage == Coverage::Sample {
        let by_shader = pipelines.chunk_by(|first, second| first.shader == second.shader);
        let sample = by_shader.flat_map(|all| all.iter().step_by(all.len().div_ceil(SAMPLES_OF_A_SHADER)));
        pipelines = sample.cloned().collect();
    }

    let mut faults = Vec::from_iter(check_probe(&compiler, driver));
    faults.extend(check_pipelines(&compiler, driver, &pipelines));
    faults.extend(vulkan::validation_messages());
    let summary = format!("{} faults in {} pipelines on {}", faults.len(), pipelines.len(), adapter.name);
    let shown = faults.iter().step_by(faults.len() / FAULTS_SHOWN + 1).cloned();
    assert!(faults.is_empty(), "{summary}, among them:\n{}", Vec::from_iter(shown).join("\n"));
    println!("{summary}");
}

/// Sorted by shader, and then by constants.
fn pipelines_of_all_cases(compiler: &Compiler) -> Vec<PipelineDesc> {
    let cpu_pool = CpuPool::new(Some(1));
    let mut pipelines = HashSet::new();
    for family in FAMILIES.iter().chain([&(add_noise as fn(&mut Table))]) {
        let mut table = Table::default();
        family(&mut table);
        for case in table.0.iter().filter(|case| case.placement != Placement::CpuOnly) {
            let (graph, rounds) = case.build(false);
            let shapes: Vec<_> = rounds[0].iter().map(|input| input.shape().to_vec()).collect();
            pipelines.extend(compiler.pipelines_of(&graph, &shapes, &cpu_pool).unwrap());
        }
    }
    let mut pipelines = Vec::from_iter(pipelines);
    pipelines.sort_by_key(|pipeline| (pipeline.shader.name, pipeline.constants.clone()));
    pipelines
}

/// No family has this case, because noise has no one right answer.
fn add_noise(table: &mut Table) {
    table.add("noise", |g| {
        let shape = g.list(&[7, 1001]);
        g.op(Op::Random { seed: None }, &[shape])
    });
}

/// The names of the committed shaders, but for those that only tests run.
fn shipped_shaders() -> BTreeSet<String> {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders/spirv").read_dir().unwrap();
    // The folder of builds for counters is left out, since only NVIDIA's own driver gets those.
    let files = files.map(|file| file.unwrap().path()).filter(|path| path.is_file());
    let names = files.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned());
    names.filter(|name| !name.ends_with("_emulated")).collect()
}

/// Compiles `pipelines` on every core, and lists what is wrong with them.
fn check_pipelines(compiler: &Compiler, driver: Driver, pipelines: &[PipelineDesc]) -> Vec<String> {
    /// Drivers' compilers recurse deeply.
    const STACK_BYTES: usize = 16 << 20;
    let queue = Mutex::new(pipelines.iter());
    let faults = Mutex::new(Vec::new());
    let work = || {
        for pipeline in std::iter::from_fn(|| queue.lock().next()) {
            let name = pipeline.shader.name;
            let found = match compiler.compile(pipeline) {
                Ok(listings) => Compiled::new(driver, &listings).faults(name),
                Err(error) => vec![error.to_string()],
            };
            faults.lock().extend(found.iter().map(|fault| format!("{name} {:?}: {fault}", pipeline.constants)));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).unwrap();
        }
    });
    faults.into_inner()
}

/// Compiles `probe.comp` as the engine compiles its own shaders. A compiler that takes all numbers for finite drops
/// the probe's product.
fn check_probe(compiler: &Compiler, driver: Driver) -> Option<String> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/operators/vendors/probe.comp");
    let spirv = tempfile::NamedTempFile::new().unwrap();
    let mut glslang = Command::new("glslang");
    glslang.args(["--quiet", "--target-env", "vulkan1.2", "-o"]).args([spirv.path(), &source]);
    assert!(glslang.status().unwrap().success());
    let code = std::fs::read(spirv.path()).unwrap().leak();
    let shader = Box::leak(Box::new(Shader {
        name: "probe",
        code: KernelCode::SpirV { bytes: code, needs_full_subgroups: false },
        with_counters: None,
    }));
    let listings = compiler.compile(&PipelineDesc { shader, constants: Vec::new() }).unwrap();
    let is_kept = Compiled::new(driver, &listings).has_operation("fmul");
    (!is_kept).then(|| "probe: x * 0 was folded to 0, which is wrong for infinities and NaN".into())
}
