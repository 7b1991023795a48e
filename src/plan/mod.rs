//! Turns a graph and concrete input shapes into kernel launches, memory offsets and barriers.
//!
//! `walk` visits each node, and `lower` turns it into steps, which `chain_fusion` and `copy_elision` make fewer.
//! `schedule` then places the barriers, and `memory` assigns offsets. Shape arithmetic is folded away, and transposes,
//! slices and most reshapes become strides. A node with no kernel runs on the CPU between two segments on the
//! device. Where data decides a shape, the plan ends, and `deferral` describes what a further plan must do.
//!
//! A plan is plain data: it holds no device memory, and making one needs no device.

mod axes;
mod builder;
mod chain;
mod chain_fusion;
mod channel_fusion;
mod config;
mod control_flow;
mod copy_elision;
mod deferral;
mod execution_plan;
mod expression;
mod integer_layers;
mod lower;
mod memory;
mod mma_layout;
mod narrow_io;
mod node_builder;
mod quantized_rows;
mod quantized_values;
mod relayout;
mod remap;
mod schedule;
mod scope;
mod stages;
mod step;
mod transfers;
mod value_uses;
mod view;
mod walk;
mod weight;

pub use axes::{AxisTable, STRIDED_WORDS};
pub use config::{Narrowing, PlanConfig};
pub use execution_plan::{ALIGNMENT, Plan, PlanBuffer, Region, Segment, UPLOAD_HEADER};
pub use expression::{ElementwiseOp, Expression};
pub use mma_layout::{MmaLayout, PanelOrder};
pub use quantized_rows::{CODE_VECTOR_WIDTH, CodeOrder, QuantizedRows};
pub use stages::Stage;
pub use step::{ChannelKernel, FusedNorm, Gemm, IntegerGemm, Kernel, RecurrentPasses, Step, WindowKind};
pub use view::{Storage, View};
pub use walk::{plan, plan_stage};
pub use weight::{Piece, Weight};
