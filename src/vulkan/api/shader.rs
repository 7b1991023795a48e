//! Identifies a compute pipeline: a SPIR-V module and its specialisation constants.

use std::hash::{Hash, Hasher};

/// The 128 bytes of push constants that every device supports, in words.
pub const PUSH_WORDS: usize = 32;

/// A SPIR-V module. Shaders are compared by name alone.
#[derive(Debug)]
pub struct Shader {
    pub name: &'static str,
    pub code: &'static [u8],
    /// Set for shaders that use tensor cores or shuffles, which need full subgroups of the device's default size.
    pub needs_full_subgroups: bool,
}

impl PartialEq for Shader {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Shader {}

impl Hash for Shader {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PipelineDesc {
    pub shader: &'static Shader,
    /// The specialisation constants, indexed by their ids. Constant 0 is the workgroup size.
    pub constants: Vec<u32>,
}
