//! The text of the PTX module that this thread is writing: its instructions, registers, labels and parameters.

use std::cell::RefCell;
use std::fmt::{Arguments, Write};

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::error::{Result, error};
use crate::vulkan::api::{KernelCode, PTX_PARAMETER_WORDS, PipelineDesc, PtxSource, Shader};

/// Every kernel is made for one workgroup on each SM, and takes more than half of an SM's shared memory to keep it so.
/// After a barrier the driver leaves room for only one anyway. Without a barrier, it would crowd several onto the first
/// SMs that are free, and leave the others idle.
const MIN_SHARED_BYTES: u32 = 115 << 10;

#[derive(Default)]
struct ModuleText {
    body: String,
    /// Registers and labels share one sequence of numbers.
    names: u32,
}

thread_local! {
    /// This lets arithmetic on registers use Rust's operators, which have no room for a context.
    static TEXT: RefCell<ModuleText> = RefCell::default();
}

/// Appends one instruction, formatted as by `format!` and with no semicolon.
macro_rules! emit {
    ($($format:tt)*) => { $crate::vulkan::ptx::module::append(format_args!($($format)*), ';') };
}
pub(super) use emit;

/// All that a kernel is specialised for. Its bytes identify the kernel's pipeline.
pub trait PtxDesc: NoUninit + CheckedBitPattern {
    const NAME: &str;

    fn resources(&self) -> WorkgroupResources;

    /// Emits the kernel's instructions.
    fn emit(&self);

    fn pipeline(&self) -> PipelineDesc {
        let shader = const { &Shader { name: Self::NAME, code: KernelCode::Ptx(write::<Self>), with_counters: None } };
        PipelineDesc { shader, constants: bytemuck::pod_collect_to_vec(bytemuck::bytes_of(self)) }
    }
}

pub struct WorkgroupResources {
    pub threads: u32,
    pub shared_bytes: u32,
}

fn write<Desc: PtxDesc>(constants: &[u32]) -> Result<PtxSource> {
    let desc: Desc = bytemuck::checked::try_pod_read_unaligned(bytemuck::cast_slice(constants))
        .map_err(|why| error!(Internal, "the constants do not describe {}: {why}", Desc::NAME))?;
    let WorkgroupResources { threads, shared_bytes } = desc.resources();
    TEXT.take();
    desc.emit();
    let ModuleText { body, names } = TEXT.take();
    let parameter_bytes = 4 * PTX_PARAMETER_WORDS;
    let text = format!(
        ".version 8.6\n.target sm_90a\n.address_size 64\n\
         .extern .shared .align 1024 .b8 tiles[];\n\
         .visible .entry main(.param .align 8 .b8 parameters[{parameter_bytes}])\n\
         .maxntid {threads}\n.minnctapersm 1\n{{\n\
         .reg .b16 %low, %high;\n.reg .b32 %r<{names}>;\n.reg .b64 %d<{names}>;\n.reg .pred %p<{names}>;\n\
         {body}ret;\n}}\n"
    );
    Ok(PtxSource { text, threads, shared_bytes: shared_bytes.max(MIN_SHARED_BYTES) })
}

pub fn append(line: Arguments, end: char) {
    // Writing to a string cannot fail.
    TEXT.with_borrow_mut(|text| _ = writeln!(text.body, "{line}{end}"));
}

/// A number that no other register or label has.
pub fn fresh_name() -> u32 {
    TEXT.with_borrow_mut(|text| {
        text.names += 1;
        text.names - 1
    })
}

pub fn place_label(name: u32) {
    append(format_args!("L{name}"), ':');
}
