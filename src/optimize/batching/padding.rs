//! Finds the axes of the outputs that grow when inputs are padded to a common length.

use super::sizes;
use crate::collections::{CollectSmall, SortedMap};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Contents, Dim, Fact, Graph, Symbols};
use crate::signature::{Axis, TensorInfo};

/// Returns, for each output, the axes that have exactly the length of the `padded` axes, which are given as
/// `(input, axis)`. Fails if an output has an axis that may depend on that length in another way, and so cannot be
/// trimmed back.
///
/// As in a merged request, the inputs whose axis 0 is dynamic are taken to have the same number of rows.
pub fn padded_axes(graph: &Graph, padded: &[(usize, usize)]) -> Result<Vec<Vec<usize>>> {
    for &(input, axis) in padded {
        let info = &graph.inputs().get(input).ok_or_else(|| error!(InvalidInput, "there is no input {input}"))?.info;
        ensure!(
            is_dynamic(info, axis),
            InvalidInput,
            "input \"{}\" cannot be padded: {info} has no dynamic axis {axis}",
            info.name()
        );
    }
    let mut symbols = Symbols::default();
    let length = symbols.fresh();
    let batch = symbols.fresh();
    let size = |input, axis| if padded.contains(&(input, axis)) { Some(length) } else { (axis == 0).then_some(batch) };
    let inputs = sizes::input_facts(graph, &mut symbols, &size);

    let mut dependence = LengthDependence { symbols, by_origin: SortedMap::new() };
    dependence.by_origin.insert(length, true);
    let mut values: Vec<_> =
        graph.facts().iter().map(|fact| TrackedValue { fact: fact.clone(), depends_on_length: false }).collect_small();
    for (port, fact) in graph.inputs().iter().zip(inputs) {
        values[port.value.0] = dependence.value(fact, false);
    }
    for node in graph.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(|value| &values[value.0].fact)).collect_small();
        let outputs =
            sizes::outputs(&node.op, &inputs, &mut dependence.symbols).map_err(|error| node.add_context(error))?;
        let depends_on_length = node.inputs.iter().flatten().any(|input| values[input.0].depends_on_length);
        for (value, fact) in node.outputs.iter().zip(outputs) {
            values[value.0] = dependence.value(fact, depends_on_length);
        }
    }

    let mut trimmed = Vec::new();
    for port in graph.outputs() {
        let name = port.info.name();
        let TrackedValue { fact, depends_on_length } = &values[port.value.0];
        let is_known = fact.shape.is_some() || !depends_on_length;
        ensure!(is_known, InvalidInput, "output \"{name}\" cannot be trimmed: its rank is not known before a request");
        let shape = fact.shape.as_deref().unwrap_or_default();
        if let Some(axis) = shape.iter().position(|&dim| dim != length && dependence.dim(dim, false)) {
            let reason = format!("axis {axis} depends on the padded length, and may not equal it");
            let hint = unpadded_input(graph, padded).map(|info| format!("; pad {info} too, if it has that length"));
            bail!(InvalidInput, "output \"{name}\" cannot be trimmed: {reason}{}", hint.unwrap_or_default());
        }
        trimmed.push((0..shape.len()).filter(|&axis| shape[axis] == length).collect_small());
    }
    Ok(trimmed)
}

fn is_dynamic(info: &TensorInfo, axis: usize) -> bool {
    matches!(info.shape().and_then(|axes| axes.get(axis)), Some(Axis::Dynamic(_)))
}

/// Finds an input that is not padded, but has a dynamic axis where a padded input has its length.
fn unpadded_input<'a>(graph: &'a Graph, padded: &[(usize, usize)]) -> Option<&'a TensorInfo> {
    let others = graph.inputs().iter().enumerate().filter(|(index, _)| padded.iter().all(|(input, _)| input != index));
    others.map(|(_, port)| &port.info).find(|info| padded.iter().any(|&(_, axis)| is_dynamic(info, axis)))
}

/// Tracks which symbols may depend on the padded length.
struct LengthDependence {
    symbols: Symbols,
    by_origin: SortedMap<Dim, bool>,
}

struct TrackedValue {
    fact: Fact,
    depends_on_length: bool,
}

impl LengthDependence {
    /// Notes whether the shape or contents of `fact` depend on the length. `inherited` says so of the values that it
    /// was computed from.
    fn value(&mut self, fact: Fact, inherited: bool) -> TrackedValue {
        let mut any = |dims: &[Dim]| dims.iter().filter(|&&dim| self.dim(dim, inherited)).count() > 0;
        let by_shape = fact.shape.as_deref().is_some_and(&mut any);
        let by_contents = if let Contents::Dims(dims) = &fact.contents { any(dims) } else { inherited };
        TrackedValue { fact, depends_on_length: by_shape || by_contents }
    }

    /// Returns true if `dim` depends on the length. A symbol that is seen for the first time does so if `inherited`.
    fn dim(&mut self, dim: Dim, inherited: bool) -> bool {
        let mut depends = false;
        for origin in self.symbols.origins(&dim) {
            depends |= *self.by_origin.get_or_insert_with(origin, || inherited);
        }
        depends
    }
}
