//! Identifies a compute pipeline: a kernel's code and the constants that it is specialised for.

use std::hash::{Hash, Hasher};

use crate::error::Result;

/// The 128 bytes of push constants that every device supports, in words.
pub const PUSH_WORDS: usize = 32;
/// The size of a PTX kernel's parameters: the header's address, the counter code, a word of padding, and its arguments.
pub const PTX_PARAMETER_WORDS: usize = 78;

/// A kernel's code. Shaders are compared by name alone.
#[derive(Debug)]
pub struct Shader {
    pub name: &'static str,
    pub code: KernelCode,
    /// The same shader, built with `counters.glsl`.
    pub with_counters: Option<&'static Shader>,
}

#[derive(Clone, Copy, Debug)]
pub enum KernelCode {
    SpirV {
        bytes: &'static [u8],
        /// Set for shaders that use tensor cores or shuffles, which need full subgroups of the device's default size.
        needs_full_subgroups: bool,
    },
    /// Writes the kernel for a pipeline's constants.
    Ptx(fn(&[u32]) -> Result<PtxSource>),
}

/// A PTX module whose kernel is `main`, and what each of its workgroups needs.
pub struct PtxSource {
    pub text: String,
    pub threads: u32,
    pub shared_bytes: u32,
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
    /// A shader's specialisation constants, indexed by their ids, of which 0 is the workgroup size. For PTX, the words
    /// of the struct that describes the kernel.
    pub constants: Vec<u32>,
}

impl PipelineDesc {
    /// The pipeline that does the same work, and can also wait for counters and decrement them. All PTX kernels can.
    pub fn with_counters(&self) -> Option<Self> {
        let shader = match self.shader.code {
            KernelCode::SpirV { .. } => self.shader.with_counters?,
            KernelCode::Ptx(_) => self.shader,
        };
        Some(Self { shader, constants: self.constants.clone() })
    }
}
