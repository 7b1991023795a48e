//! State that all graphs of one file share: its functions, its opset versions, and the count of work done so far.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::proto::{FunctionProto, ModelProto, NodeProto, OperatorSetId};
use super::weights::WeightDecoder;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::limits::WorkCounter;

/// The newest opset of the standard domain that the importer knows.
pub const NEWEST_OPSET: i64 = 29;

/// The version of each domain.
pub type Opsets<'a> = HashMap<&'a str, i64>;

pub struct LocalFunction<'a> {
    pub proto: &'a FunctionProto,
    pub opsets: Opsets<'a>,
}

pub struct ModelContext<'a> {
    pub weights: &'a WeightDecoder<'a>,
    pub opsets: Opsets<'a>,
    /// Set once an operator has computed an activation that the file declares as f16.
    pub computes_in_f16: Cell<bool>,
    /// The number of random draws that each seeded node has made, keyed by the node's address.
    pub random_draws: RefCell<HashMap<*const NodeProto, u32>>,
    /// The model-local functions, keyed by domain, name and overload.
    functions: HashMap<[&'a str; 3], LocalFunction<'a>>,
    work: WorkCounter,
}

impl<'a> ModelContext<'a> {
    pub fn new(proto: &'a ModelProto, weights: &'a WeightDecoder<'a>) -> Result<Self> {
        let mut functions = HashMap::new();
        for proto in &proto.functions {
            let function = LocalFunction { proto, opsets: opsets(&proto.opset_import)? };
            functions.insert([domain(&proto.domain), &proto.name, &proto.overload], function);
        }
        Ok(Self {
            weights,
            opsets: opsets(&proto.opset_import)?,
            computes_in_f16: Cell::new(false),
            random_draws: RefCell::default(),
            functions,
            work: WorkCounter::default(),
        })
    }

    /// The model-local function that has the name of `node`'s operator.
    pub fn function(&self, node: &'a NodeProto) -> Option<&LocalFunction<'a>> {
        self.functions.get(&[domain(&node.domain), &node.op_type, &node.overload])
    }

    /// The opset version of `node`'s domain. `own` holds the imports of the enclosing function, which take precedence.
    pub fn opset(&self, node: &NodeProto, own: &Opsets) -> Result<i64> {
        let domain = domain(&node.domain);
        let missing =
            || error!(InvalidModel, "the model imports no opset for domain \"{domain}\"; it may be truncated");
        own.get(domain).or(self.opsets.get(domain)).copied().ok_or_else(missing)
    }

    /// Counts one node or subgraph, and its `operands`, against the limits.
    pub fn count_node(&self, operands: usize) -> Result<()> {
        self.work.add_nodes(1)?;
        self.work.add_operands(operands)
    }
}

/// Normalises a domain name. The standard domain is both `ai.onnx` and the empty string.
pub fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn opsets(imports: &[OperatorSetId]) -> Result<Opsets<'_>> {
    let opsets: Opsets = imports.iter().map(|import| (domain(&import.domain), import.version)).collect_small();
    if let Some(version) = opsets.get("") {
        let known = (1..=NEWEST_OPSET).contains(version);
        ensure!(known, Unsupported, "opset {version} is not supported; the newest is {NEWEST_OPSET}");
    }
    Ok(opsets)
}
