//! The description of a Vulkan adapter, and the precisions and kernel tiers that a device can compute in.

/// The precision that a model computes in. Inputs and outputs keep their declared types either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing narrower than 32-bit floats.
    F32,
    /// Weights and activations in 16 bits, sums in 32. Tensor cores need this. The CPU always computes in f32, and a
    /// file that already has f16 matmuls keeps its f32 parts.
    F16,
}

/// The form in which a model's weights are held. Only the file's own form computes exactly what the file says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// As the file stores them.
    #[default]
    File,
    /// Float matrices are rounded to 8 bits, with a scale for each output channel.
    Int8,
    /// Float matrices are rounded to 4 bits, with a scale for every 32 weights.
    Int4,
}

/// A family of GPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tier {
    /// Tiled kernels for any device, in f32 or f16.
    Portable,
    /// Convolutions, matmuls and attention on tensor cores (cooperative matrix), in f16.
    Matrix,
    /// The matrix instructions of NVIDIA's H100 and H200, in f32 or f16, with counters in place of barriers.
    Hopper,
}

/// The kind of hardware that an [`Adapter`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A card with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU that a hypervisor provides, or one of no stated kind.
    Virtual,
    /// A driver that runs on the CPU, far slower than the CPU back end. An engine opens it only by name.
    Software,
}

/// A Vulkan device of this machine, usable or not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// The `N` of `vulkan:N`.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// The device UUID, in lower case with dashes. Unlike `index`, it stays the same across reboots.
    pub uuid: String,
    /// The kind of hardware.
    pub kind: AdapterKind,
    /// The driver's name and version.
    pub driver: String,
    /// The Vulkan version, such as `1.4.312`.
    pub api_version: String,
    /// The size of its largest heap of device memory.
    pub memory_bytes: u64,
    /// The best tier that it offers, or why vkserve cannot use it.
    pub tier: Result<Tier, String>,
    /// The features that the adapter lacks for f16 or for the matrix tier.
    pub notes: Vec<String>,
}

/// Displays each variant of these enums as its name in lower case.
macro_rules! display_in_lower_case {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )+};
}

pub(crate) use display_in_lower_case;

display_in_lower_case!(Precision, Tier, AdapterKind);
