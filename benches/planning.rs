//! Times the planning that a new input shape needs before it can run on a GPU: `cargo bench --bench planning`. It needs
//! no device.
//!
//! The benchmark plans the demo's models, and those of `FIXTURES` that are in `VKSERVE_FIXTURES` or else in
//! `target/seeded`.

use std::path::{Path, PathBuf};

use criterion::Criterion;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_path;
use vkserve::testing::optimize::optimize;
use vkserve::testing::plan::{Narrowing, PlanConfig, Storage, plan};

/// A model, and the shape of each of its inputs.
type Subject = (&'static str, &'static [usize]);

const DEMO: [Subject; 2] = [("digits", &[8, 1, 8, 8]), ("wine", &[8, 13])];
const FIXTURES: [Subject; 2] = [("resnet50-torchscript", &[8, 3, 224, 224]), ("minilm-torchscript", &[8, 128])];

/// The configuration of a GPU with tensor cores.
const CONFIG: PlanConfig = PlanConfig {
    is_batch_invariant: false,
    storage: Storage::F16,
    narrowing: Narrowing::Everywhere,
    vector_width: 8,
    mma_weights: true,
    prefers_wgmma: false,
    code_order: None,
    max_fused_norm_outputs: 660_000,
    max_head_dim: 128,
    max_f32_head_dim: 128,
    buffer_bytes: 1 << 31,
    max_precomputed_bytes: u64::MAX,
    guard_bytes: 0,
};

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folder = std::env::var_os("VKSERVE_FIXTURES").map_or_else(|| root.join("target/seeded"), PathBuf::from);
    let demo = DEMO.map(|subject| (subject, root.join(format!("src/cli/demo/models/{}.onnx", subject.0))));
    let fixtures = FIXTURES.map(|subject| (subject, folder.join(subject.0).join("model.onnx")));

    let mut criterion = Criterion::default().configure_from_args();
    let cpu_pool = CpuPool::new(Some(1));
    let evaluate = |op: &_, inputs: &[_]| cpu_pool.evaluate(op, inputs);
    for ((name, shape), path) in demo.into_iter().chain(fixtures) {
        if !path.exists() {
            eprintln!("{} is missing; benches/hosting.py exports it", path.display());
            continue;
        }
        let graph = optimize(read_path(&path, &evaluate).unwrap(), &evaluate).unwrap();
        let shapes = vec![shape.to_vec(); graph.inputs().len()];
        criterion.bench_function(&format!("plan {name}"), |bencher| {
            bencher.iter(|| plan(&graph, &shapes, CONFIG, &evaluate).unwrap());
        });
    }
}
