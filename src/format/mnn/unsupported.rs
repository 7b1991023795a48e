//! Finds all the unsupported operators of an MNN model, so that one error can list them.

use std::collections::{BTreeSet, HashSet};

use super::net::{MnnNet, MnnOperator};
use super::ops;
use crate::error::{Result, ensure};
use crate::format::table::comma_separated;

pub fn check(net: &MnnNet) -> Result<()> {
    let mut missing = BTreeSet::new();
    let mut is_quantised = false;
    let mut bodies = vec![&net.main];
    let mut seen = HashSet::new();
    while let Some(body) = bodies.pop() {
        for operator in body.needed() {
            if let Some(name) = quantised(operator)? {
                is_quantised = true;
                missing.insert(name);
            } else {
                missing.extend(describe_unsupported(operator)?);
            }
            for name in ops::subgraphs(operator)?.into_iter().filter(|name| seen.insert(name.clone())) {
                bodies.push(net.subgraph(&name)?);
            }
        }
    }
    let mut causes = Vec::new();
    if !missing.is_empty() {
        causes.push(format!("unsupported operators: {}", comma_separated(&missing)));
    }
    if is_quantised {
        causes.push("that form of quantisation is not supported: quantise the float model with mnnquant, or with the converter's --weightQuantBits".into());
    }
    ensure!(causes.is_empty(), Unsupported, "{}", causes.join("; "));
    Ok(())
}

fn quantised(MnnOperator { kind, params, .. }: &MnnOperator) -> Result<Option<String>> {
    let has_integer_weights = match *kind {
        "InnerProduct" => params.table(7)?.is_present(),
        // Early quantisers kept a convolution's codes in a table of another kind.
        _ => ops::is_convolution(kind) && params.table(4)?.span(0, 1)?.bytes > 0,
    };
    Ok(if has_integer_weights {
        Some(format!("{kind} (quantised weights)"))
    } else {
        ["Quant", "quant", "Int8"].iter().any(|word| kind.contains(word)).then(|| kind.to_string())
    })
}

/// Describes `operator` for the error message, if it is not supported.
fn describe_unsupported(operator: &MnnOperator) -> Result<Option<String>> {
    let MnnOperator { kind, code, params, .. } = operator;
    let form = match *kind {
        "" => return Ok(Some(format!("number {code}"))),
        // These are custom operators, whose parameters hold their name.
        "Extra" | "Plugin" => Some(params.string(0)?.chars().take(64).collect()),
        _ if ops::find(kind).is_none() => return Ok(Some(kind.to_string())),
        _ if operator.has_own_file => Some("weights in a file of its own".into()),
        "UnaryOp" => ops::unsupported_unary(params.int(0, 0)?),
        "BinaryOp" => ops::unsupported_binary(params.int(0, 0)?),
        "Reduction" => ops::unsupported_reduction(params.byte(0, 0)?),
        "While" => ops::unsupported_loop(operator)?,
        _ => None,
    };
    Ok(form.map(|form| format!("{kind} ({form})")))
}
