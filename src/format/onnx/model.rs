//! What holds for a whole file: its functions, the versions of its operator sets, and how much of it has been lowered.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};

use super::ops::{self, NEWEST_OPSET};
use super::proto::{FunctionProto, ModelProto, NodeProto, OperatorSetId};
use super::weights::Weights;
use crate::error::{Result, ensure, error};
use crate::format::limits::{self, MAX_NODES};

/// The version of each domain.
pub type Opsets<'a> = HashMap<&'a str, i64>;

pub struct Function<'a> {
    pub proto: &'a FunctionProto,
    pub opsets: Opsets<'a>,
}

pub struct Model<'a> {
    pub weights: &'a Weights<'a>,
    pub opsets: Opsets<'a>,
    /// Some operator has computed an activation that the file declares as f16.
    pub computes_in_f16: Cell<bool>,
    /// How often each node that counts them has been lowered, by its address.
    pub repetitions: RefCell<HashMap<*const NodeProto, u32>>,
    /// By domain, name and overload.
    functions: HashMap<[&'a str; 3], Function<'a>>,
    nodes: Cell<usize>,
    operands: Cell<usize>,
}

impl<'a> Model<'a> {
    pub fn new(proto: &'a ModelProto, weights: &'a Weights<'a>) -> Result<Self> {
        let function = |proto: &'a FunctionProto| {
            let function = Function { proto, opsets: opsets(&proto.opset_import)? };
            Ok(([domain(&proto.domain), &proto.name, &proto.overload], function))
        };
        let functions = proto.functions.iter().map(function).collect::<Result<_>>()?;
        let (computes_in_f16, repetitions, nodes, operands) = Default::default();
        Ok(Self {
            weights,
            opsets: opsets(&proto.opset_import)?,
            computes_in_f16,
            repetitions,
            functions,
            nodes,
            operands,
        })
    }

    /// The function that `node` calls. An operator of ours goes before a function of the same name.
    pub fn function(&self, node: &'a NodeProto) -> Option<&Function<'a>> {
        let function = self.functions.get(&[domain(&node.domain), &node.op_type, &node.overload]);
        function.filter(|_| ops::find(domain(&node.domain), &node.op_type).is_none())
    }

    /// The version of `node`'s domain, where `own` are the imports of the function around it.
    pub fn opset(&self, node: &NodeProto, own: &Opsets) -> Result<i64> {
        let domain = domain(&node.domain);
        let missing =
            || error!(InvalidModel, "the model imports no opset for domain \"{domain}\"; it may be truncated");
        own.get(domain).or(self.opsets.get(domain)).copied().ok_or_else(missing)
    }

    /// Counts one more node or body with `operands` names, as calls and loops can multiply those of a small file.
    pub fn count(&self, operands: usize) -> Result<()> {
        self.nodes.set(self.nodes.get() + 1);
        self.operands.set(self.operands.get() + operands);
        limits::check_nodes(self.nodes.get())?;
        let most = 16 * MAX_NODES;
        ensure!(self.operands.get() <= most, Unsupported, "the model has more operands than the limit of {most}");
        Ok(())
    }

    /// Fails with a list of all the operators that `nodes` need and that we lack.
    pub fn check_operators(&self, nodes: &'a [NodeProto]) -> Result<()> {
        let mut unknown = BTreeSet::new();
        let mut called = HashSet::new();
        let mut pending = vec![nodes];
        while let Some(nodes) = pending.pop() {
            for node in nodes {
                pending.extend(node.subgraphs().map(|graph| graph.node.as_slice()));
                let domain = domain(&node.domain);
                let name = &node.op_type;
                if let Some(function) = self.function(node) {
                    let first_call = called.insert(std::ptr::from_ref(function));
                    pending.extend(first_call.then_some(function.proto.node.as_slice()));
                } else if ops::find(domain, name).is_none() {
                    unknown.insert(if domain.is_empty() { name.clone() } else { format!("{domain}.{name}") });
                }
            }
        }
        let unknown = Vec::from_iter(unknown);
        ensure!(unknown.is_empty(), Unsupported, "unsupported operators: {}", unknown.join(", "));
        Ok(())
    }
}

/// The standard domain has two names.
pub fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn opsets(imports: &[OperatorSetId]) -> Result<Opsets<'_>> {
    let opsets: Opsets = imports.iter().map(|import| (domain(&import.domain), import.version)).collect();
    if let Some(version) = opsets.get("") {
        let known = (1..=NEWEST_OPSET).contains(version);
        ensure!(known, Unsupported, "opset {version} is not supported; the newest is {NEWEST_OPSET}");
    }
    Ok(opsets)
}
