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

use harness::Target;

macro_rules! families {
    ($($family:ident),+) => {
        const FAMILIES: &[fn(&mut builder::Table)] = &[$(cases::$family::add),+];
        $(families!(@tests $family);)+
    };
    (@tests $family:ident) => {
        mod $family {
            families!(@targets $family:
                matches_on_the_cpu Cpu,
                matches_on_the_cpu_workers CpuWorkers,
                matches_in_portable_f32 PortableF32,
                matches_in_portable_f16 PortableF16,
                matches_in_matrix_f16 MatrixF16,
                matches_under_low_limits LowLimits,
                matches_in_matrix_f16_under_low_limits MatrixLowLimits
            );

            #[test]
            fn every_conflict_has_a_barrier() {
                crate::barriers::check(crate::cases::$family::add);
            }
        }
    };
    (@targets $family:ident: $($test:ident $target:ident),+) => {$(
        #[test]
        fn $test() {
            crate::harness::check(crate::cases::$family::add, crate::Target::$target);
        }
    )+};
}

families!(
    elementwise,
    shaping,
    indexing,
    reduction,
    matmul,
    fused_norm,
    convolution,
    resampling,
    attention,
    chains,
    numbers,
    wide_integers,
    doubles,
    sequences
);

/// The kernels that have several variants, each forced in turn: small shapes would only ever choose the smallest.
mod every_variant {
    use super::*;

    fn tiled(table: &mut builder::Table) {
        for add in [cases::matmul::add, cases::convolution::add, cases::attention::add] {
            add(table);
        }
    }

    #[test]
    fn matches_in_portable_f32() {
        harness::check_variants(tiled, Target::PortableF32);
    }

    #[test]
    fn matches_in_matrix_f16() {
        harness::check_variants(tiled, Target::MatrixF16);
    }

    #[test]
    fn matches_in_mma_f16() {
        harness::check_variants(tiled, Target::MmaF16);
    }

    #[test]
    fn norms_match_in_mma_f16() {
        harness::check_variant(cases::reduction::norms_of_matmuls, Target::MmaF16, 8);
    }

    #[test]
    fn fused_norms_match_in_mma_f16() {
        for variant in 0..vkserve::testing::vulkan::FUSED_NORM_VARIANTS {
            harness::check_variant(cases::fused_norm::add, Target::MmaF16, variant);
        }
    }

    #[test]
    fn attention_matches_in_mma_f16() {
        (0..2).for_each(|variant| harness::check_variant(cases::attention::add, Target::MmaF16, variant));
    }
}
