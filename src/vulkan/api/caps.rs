//! The capabilities of a device by which kernels and their tile sizes are chosen.

use ash::vk;

/// A shape of `VK_KHR_cooperative_matrix` fragments.
#[derive(Clone, Copy, Debug)]
pub struct CoopMatShape {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// The operands are signed bytes and the accumulators i32, instead of f16 and f32.
    pub is_integer: bool,
}

impl CoopMatShape {
    /// Returns `None` if the kernels cannot use the shape that `offered` describes.
    pub(super) fn of(offered: &vk::CooperativeMatrixPropertiesKHR) -> Option<Self> {
        use vk::ComponentTypeKHR as Type;
        let is_integer = offered.a_type == Type::SINT8;
        let (operand, sum) = if is_integer { (Type::SINT8, Type::SINT32) } else { (Type::FLOAT16, Type::FLOAT32) };
        let shape = Self { m: offered.m_size, n: offered.n_size, k: offered.k_size, is_integer };
        let is_usable = [offered.a_type, offered.b_type, offered.c_type, offered.result_type]
            == [operand, operand, sum, sum]
            && offered.scope == vk::ScopeKHR::SUBGROUP
            && offered.saturating_accumulation == vk::FALSE
            && [shape.m, shape.n].iter().all(|size| matches!(size, 8 | 16))
            && matches!((shape.k, is_integer), (8 | 16, _) | (32, true));
        is_usable.then_some(shape)
    }
}

/// The way in which a device provides the register layout of NVIDIA's m16n8k16 MMA: see `tensor_cores_mma.glsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmaSupport {
    Native,
    /// Through shared memory, so that tests can run the MMA kernels on any device.
    Emulated,
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceCaps {
    /// The most threads in a workgroup.
    pub workgroup_threads: u32,
    /// The most shared memory in a workgroup.
    pub shared_bytes: u32,
    /// The most workgroups in one dispatch.
    pub workgroups: u32,
    /// The largest single allocation.
    pub buffer_bytes: u64,
    pub subgroup_size: u32,
    /// NVIDIA's SMs or AMD's compute units. This is a guess if the driver does not report it.
    pub sm_count: u32,
    /// The largest fragment shape of the tensor cores, if the device has any that the kernels can use.
    pub coopmat: Option<CoopMatShape>,
    pub mma: Option<MmaSupport>,
    /// The largest fragment shape for 8-bit integers.
    pub integer_coopmat: Option<CoopMatShape>,
    /// One instruction multiplies four pairs of signed bytes, and adds the products.
    pub has_dot_products: bool,
    /// Kernels can wait for each other on counters, in place of barriers.
    pub has_counters: bool,
    /// The most floating-point operations in one submission.
    pub submission_flops: u64,
    /// Shaders should not unroll their loops, because this driver compiles large shaders slowly.
    pub keep_loops: bool,
    /// Tests and benchmarks can force this variant of every kernel, modulo the number of variants.
    pub forced_variant: Option<usize>,
}

impl DeviceCaps {
    pub fn max_buffer_bytes(&self) -> usize {
        usize::try_from(self.buffer_bytes).unwrap_or(usize::MAX)
    }
}
