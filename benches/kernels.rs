//! Times each kernel of each case of each fixture on the GPU, and prints them as tab-separated lines.
//!
//! With `--variants N` it does so once more for each of the first N variants of every kernel, which is how the tile
//! shapes and their cost model are tuned.

mod setup;

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use setup::common::fixtures::Fixture;
use setup::{FixtureArgs, common};
use vkserve::Result;
use vkserve::testing::backend::{DeviceDesc, Diagnostics, IoSlot, KernelTime, TestOverrides};
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::{format, optimize, vulkan};

/// Enough to raise clocks that fell while the model loaded.
const WARM_UP: Duration = Duration::from_millis(600);

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    setup: FixtureArgs,
    #[arg(long, default_value_t = 0)]
    variants: usize,
}

fn main() -> Result<()> {
    let Arguments { setup, variants } = Arguments::parse();
    let adapter = common::adapter();
    let cpu_pool = CpuPool::new(None);
    let cache = tempfile::tempdir().expect("a temporary folder");
    let evaluate = |op: &_, inputs: &[_]| cpu_pool.evaluate(op, inputs);
    let mut models = Vec::new();
    for folder in &setup.fixtures {
        let fixture = Fixture::at(folder);
        let graph = optimize::optimize(format::read_path(&fixture.model(), &evaluate)?, &evaluate)?;
        models.push((folder.file_name().unwrap_or_default().display(), Arc::new(graph), setup.cases(&fixture)));
    }

    println!("model\tcase\tvariant\tmicroseconds\tTFLOP/s\tkernel\tnode");
    for variant in [None].into_iter().chain((0..variants).map(Some)) {
        let diagnostics = Diagnostics::new(TestOverrides { variant, ..TestOverrides::default() }, false);
        let desc = DeviceDesc {
            cache_dir: Some(cache.path().into()),
            tier: setup.tier(),
            diagnostics,
            ..DeviceDesc::default()
        };
        let device = vulkan::open(&adapter, &desc, cpu_pool.clone())?;
        for (name, graph, cases) in &models {
            let mut runner = device.clone().load(graph.clone(), setup.precision())?;
            for case in cases {
                let inputs: Vec<_> = graph.inputs().iter().map(|port| case.inputs[port.info.name()].clone()).collect();
                let start = Instant::now();
                while start.elapsed() < WARM_UP {
                    runner.run(inputs.clone())?;
                }
                for KernelTime { label, kernel, flops, time, .. } in runner.time_kernels(IoSlot::default())? {
                    let variant = variant.map_or("-".into(), |it| it.to_string());
                    let micros = time.as_secs_f64() * 1e6;
                    println!(
                        "{name}\t{}\t{variant}\t{micros:.2}\t{:.1}\t{kernel}\t{label}",
                        case.name,
                        flops as f64 / micros / 1e6
                    );
                }
            }
        }
    }
    Ok(())
}
