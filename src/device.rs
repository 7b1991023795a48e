//! How devices are described, and the ways they can compute.

/// The precision that a model computes in. Inputs and outputs keep their declared types either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing narrower than 32-bit floats.
    F32,
    /// Weights and activations in 16 bits, sums in 32. Matrix units need this. The CPU computes in f32 regardless, and
    /// a file that has f16 products of its own keeps its f32 parts.
    F16,
}

/// A family of GPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tier {
    /// Tiled kernels for any device, in f32 or f16.
    Portable,
    /// Convolutions, matrix products and attention on the matrix units, in f16.
    Matrix,
}

/// What sort of hardware an [`Adapter`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A card with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU that a hypervisor provides, or one of no stated kind.
    Virtual,
    /// A driver that runs on the CPU, far slower than the CPU back end. It is used only when named.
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
    /// In lower case, with dashes. It stays the same across reboots, as `index` may not.
    pub uuid: String,
    /// What sort of hardware it is.
    pub kind: AdapterKind,
    /// The driver's name and version.
    pub driver: String,
    /// The Vulkan version, such as `1.4.312`.
    pub api_version: String,
    /// The size of its largest heap of device memory.
    pub memory_bytes: u64,
    /// The best tier that it offers, or why vkserve cannot use it.
    pub tier: Result<Tier, String>,
    /// What it lacks for f16 or for the matrix tier.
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
