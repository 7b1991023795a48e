//! The flags that the benchmarks share, which choose among the fixtures that `tests/fixtures/make.py` writes.
#![allow(dead_code)]

#[path = "../../tests/common/mod.rs"]
pub mod common;

use std::path::PathBuf;

use vkserve::{Precision, Tier};

#[derive(clap::Args)]
pub struct FixtureArgs {
    /// Folders that each hold a model and its cases.
    pub fixtures: Vec<PathBuf>,
    /// Run only the cases of these names.
    #[arg(long)]
    case: Vec<String>,
    /// Compute in f32 and not f16.
    #[arg(long)]
    f32: bool,
    /// Use the portable tier, without tensor cores.
    #[arg(long)]
    portable: bool,
    /// Use the matrix tier, which has only plain shaders and barriers.
    #[arg(long, conflicts_with = "portable")]
    matrix: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl FixtureArgs {
    pub fn cases(&self, fixture: &common::fixtures::Fixture) -> Vec<common::fixtures::Case> {
        fixture.cases().into_iter().filter(|case| self.case.is_empty() || self.case.contains(&case.name)).collect()
    }

    pub fn precision(&self) -> Precision {
        if self.f32 { Precision::F32 } else { Precision::F16 }
    }

    pub fn tier(&self) -> Option<Tier> {
        self.portable.then_some(Tier::Portable).or(self.matrix.then_some(Tier::Matrix))
    }
}
