//! One table of operator cases, checked against a naive f64 reference on the CPU and in every Vulkan tier.
//!
//! `VKSERVE_CASE=text` runs only the cases whose names contain the text.

#[path = "../common/mod.rs"]
mod common;

mod barriers;
mod builder;
mod cases;
mod compare;
mod cpu;
mod gpu;
mod harness;
mod reference;
mod vendors;

use common::Coverage;
use harness::Target;
use test_macros::test_needing;

/// Declares two tests. A software driver takes seconds to compile one pipeline, so it runs the second only in a full
/// run.
macro_rules! sample_and_all {
    ($test:ident, [$($need:ident),+], $check:expr) => {
        mod $test {
            use super::*;

            const CHECK: fn(Coverage) = $check;

            #[test_needing($($need),+)]
            fn a_sample_of_cases() {
                CHECK(Coverage::Sample);
            }

            #[test_needing($($need),+, gpu_or_full)]
            fn all_cases() {
                CHECK(Coverage::All);
            }
        }
    };
}

macro_rules! families {
    ($($family:ident),+) => {
        const FAMILIES: &[fn(&mut builder::Table)] = &[$(cases::$family::add),+];
        $(families!(@tests $family);)+
    };
    (@tests $family:ident) => {
        mod $family {
            use super::*;

            #[test]
            fn matches_on_the_cpu() {
                harness::check(cases::$family::add, Target::Cpu, Coverage::All);
            }

            #[test]
            fn matches_on_the_cpu_workers() {
                harness::check(cases::$family::add, Target::CpuWorkers, Coverage::All);
            }

            #[test_needing(vulkan)]
            fn matches_in_portable_f32() {
                harness::check(cases::$family::add, Target::PortableF32, Coverage::All);
            }

            sample_and_all!(matches_in_portable_f16, [vulkan], |coverage| {
                harness::check(cases::$family::add, Target::PortableF16, coverage);
            });

            #[test_needing(vulkan, matrix)]
            fn matches_in_matrix_f16() {
                harness::check(cases::$family::add, Target::MatrixF16, Coverage::All);
            }

            #[test_needing(vulkan, hopper)]
            fn matches_in_hopper_f16() {
                harness::check(cases::$family::add, Target::HopperF16, Coverage::All);
            }

            #[test_needing(vulkan, hopper)]
            fn matches_in_hopper_f32() {
                harness::check(cases::$family::add, Target::HopperF32, Coverage::All);
            }

            sample_and_all!(matches_under_low_limits, [vulkan], |coverage| {
                harness::check(cases::$family::add, Target::LowLimits, coverage);
            });

            sample_and_all!(matches_in_matrix_f16_under_low_limits, [vulkan, matrix], |coverage| {
                harness::check(cases::$family::add, Target::MatrixLowLimits, coverage);
            });

            #[test]
            fn every_conflict_has_a_barrier() {
                barriers::check(cases::$family::add);
            }
        }
    };
}

families!(
    elementwise,
    shaping,
    indexing,
    reduction,
    matmul,
    fused_norm,
    channels,
    convolution,
    resampling,
    attention,
    chains,
    fusion,
    numbers,
    wide_integers,
    doubles,
    quantized,
    recurrent,
    control_flow
);

/// The kernels that have several variants, each forced in turn: small shapes would only ever choose the smallest.
mod every_variant {
    use super::*;

    fn tiled(table: &mut builder::Table) {
        for add in
            [cases::matmul::add, cases::convolution::add, cases::attention::add, cases::quantized::unpacked_weights]
        {
            add(table);
        }
    }

    sample_and_all!(matches_in_portable_f32, [vulkan], |coverage| {
        harness::check_variants(tiled, Target::PortableF32, coverage);
    });

    sample_and_all!(matches_in_matrix_f16, [vulkan, matrix], |coverage| {
        harness::check_variants(tiled, Target::MatrixF16, coverage);
    });

    sample_and_all!(matches_in_mma_f16, [vulkan, matrix], |coverage| {
        harness::check_variants(tiled, Target::MmaF16, coverage);
    });

    sample_and_all!(matches_in_hopper_f16, [vulkan, hopper], |coverage| {
        harness::check_variants(tiled, Target::HopperF16, coverage);
    });

    sample_and_all!(matches_in_hopper_f32, [vulkan, hopper], |coverage| {
        harness::check_variants(tiled, Target::HopperF32, coverage);
    });

    fn integers(table: &mut builder::Table) {
        cases::quantized::integer_products(table);
        cases::quantized::dynamic_layers(table);
    }

    fn check_integers(target: Target, coverage: Coverage) {
        for variant in 0..vkserve::testing::vulkan::INTEGER_VARIANTS {
            harness::check_variant(integers, target, variant, coverage, 1);
        }
    }

    sample_and_all!(integers_match_in_portable_f32, [vulkan], |coverage| check_integers(Target::PortableF32, coverage));
    sample_and_all!(integers_match_in_matrix_f16, [vulkan, matrix], |coverage| check_integers(
        Target::MatrixF16,
        coverage
    ));
    sample_and_all!(integers_match_in_hopper_f16, [vulkan, hopper], |coverage| check_integers(
        Target::HopperF16,
        coverage
    ));
    sample_and_all!(integers_match_in_hopper_f32, [vulkan, hopper], |coverage| check_integers(
        Target::HopperF32,
        coverage
    ));

    sample_and_all!(norms_match_in_mma_f16, [vulkan, matrix], |coverage| {
        harness::check_variant(cases::reduction::norms_of_matmuls, Target::MmaF16, 8, coverage, 4);
    });

    sample_and_all!(fused_norms_match_in_mma_f16, [vulkan, matrix], |coverage| {
        for variant in 0..vkserve::testing::vulkan::FUSED_NORM_VARIANTS {
            harness::check_variant(cases::fused_norm::add, Target::MmaF16, variant, coverage, 4);
        }
    });

    sample_and_all!(attention_matches_in_mma_f16, [vulkan, matrix], |coverage| {
        for variant in 0..vkserve::testing::vulkan::ATTENTION_VARIANTS {
            harness::check_variant(cases::attention::add, Target::MmaF16, variant, coverage, 4);
        }
    });
}
