//! Which axes of the outputs are trimmed back after padding.

use vkserve::ErrorKind;
use vkserve::testing::graph::{Op, PadMode};
use vkserve::testing::optimize::padded_axes;

use super::cases::{join, to};
use crate::net::{Function, Net, optimize_graph};

/// Returns the output axes to trim, for an input `[N,L,D]` that is padded along L.
fn trimmed(build: Function) -> vkserve::Result<Vec<usize>> {
    let net = Net::new(0);
    build(net.input(&[-2, -4, -6])).output();
    Ok(padded_axes(&optimize_graph(net.graph.into_inner()), &[(0, 1)])?.remove(0))
}

#[test]
fn axes_of_the_padded_length_are_found() {
    let cases: &[(&[usize], Function)] = &[
        (&[1], |x| x.softmax(2)),
        (&[2], |x| x.transpose(&[0, 2, 1])),
        (&[1, 2], |x| x.matmul(x.transpose(&[0, 2, 1]))),
        (&[], |x| x.mean(&[1])),
        (&[], |x| to(x, &[0, -1]).mean(&[1])),
        (&[1], |x| x + x.net.weight(&[9, 1]).then(Op::Slice, &[x.net.list(&[0]), x.sizes(&[1])])),
        (&[], |x| x.net.number(1.0).then(Op::Expand, &[x.sizes(&[0, 2]) + x.net.list(&[0, 1])])),
    ];
    for (index, (expected, build)) in cases.iter().enumerate() {
        assert_eq!(trimmed(*build).as_deref(), Ok(*expected), "case {index}");
    }
}

#[test]
fn an_axis_that_follows_the_length_in_another_way_is_an_error() {
    let cases: &[Function] = &[
        |x| to(x, &[0, -1]),
        |x| join(1, &[x, x]),
        |x| x.then(Op::Pad(PadMode::Constant), &[x.net.list(&[0, 1, 0, 0, 0, 0])]),
        |x| x.then(Op::Slice, &[0, 3, 1].map(|entry| x.net.list(&[entry]))),
        |x| x.net.weight(&[9, 1]).then(Op::Slice, &[x.net.list(&[0]), x.sizes(&[1])]),
        |x| x.net.number(1.0).then(Op::Expand, &[x.sizes(&[1]) + x.net.list(&[1])]),
        |x| x.then(Op::NonZero, &[]),
        |x| x.then(Op::Squeeze, &[]),
    ];
    for (index, build) in cases.iter().enumerate() {
        let error = trimmed(*build).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "case {index}");
        assert!(error.to_string().contains("output \"output0\" cannot be trimmed"), "case {index}: {error}");
    }
}

#[test]
fn inputs_share_the_length_only_if_all_are_padded() {
    let net = Net::new(0);
    (net.input(&[-2, -4, 3]) + net.input(&[-2, -4, 1])).output();
    let graph = net.graph.into_inner();
    assert_eq!(padded_axes(&graph, &[(0, 1), (1, 1)]), Ok(vec![vec![1]]));
    let error = padded_axes(&graph, &[(0, 1)]).unwrap_err().to_string();
    assert!(error.ends_with(&format!("; pad {} too, if it has that length", graph.inputs()[1].info)), "{error}");
    for padded in [(0, 1), (0, 2), (0, 3), (2, 1)] {
        assert_eq!(padded_axes(&graph, &[padded]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
