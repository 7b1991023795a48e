//! Attention: head sizes, lengths, masks, and operands that are views of one projection.

use vkserve::testing::graph::{Op, ValueId};
use vkserve::testing::plan::Kernel;
use vkserve::{DType, Tensor};

use crate::barriers;
use crate::builder::{Builder, Distribution, ORDINARY, PLAIN, Placement, Table, VIEWS};

const MASKED: f32 = f32::NEG_INFINITY;

pub fn add(table: &mut Table) {
    sizes(table);
    masks(table);
    views(table);
    repeats(table);
    hidden_blocks(table);
    packed_sequences(table);
}

pub fn attention(width: usize) -> Op {
    Op::Attention { scale: (width as f32).sqrt().recip(), zero_masked_rows: false }
}

/// Queries, keys and values for two batches of `heads`.
pub fn operands(g: &mut Builder, heads: usize, [queries, keys, width]: [usize; 3]) -> Vec<ValueId> {
    [queries, keys, keys].map(|length| g.input(&[2, heads, length, width])).to_vec()
}

/// `[queries, keys]`, with `blocked` wherever `hidden` says so.
pub fn mask([queries, keys]: [usize; 2], blocked: f32, hidden: impl Fn(usize, usize) -> bool) -> Tensor {
    let values = (0..queries * keys).map(|at| if hidden(at / keys, at % keys) { blocked } else { 0.0 });
    Tensor::new([queries, keys], values.collect()).unwrap()
}

/// Self-attention of `x`, `[batch, length, heads * width]`, with the heads as views of one fused projection.
pub fn self_attention(g: &mut Builder, x: ValueId, [heads, width]: [usize; 2], mask: Option<ValueId>) -> ValueId {
    let all = heads * width;
    let projected = g.linear(x, [all, 3 * all], PLAIN);
    let [q, k, v] = [0, all as i64, 2 * all as i64].map(|start| {
        let part = g.slice(projected, 2, [start, start + all as i64, 1]);
        let part = g.reshape(part, &[0, 0, heads as i64, width as i64]);
        Some(g.transpose(part, &[0, 2, 1, 3]))
    });
    let out = g.node(attention(width), &[q, k, v, mask]);
    let out = g.transpose(out, &[0, 2, 1, 3]);
    g.reshape(out, &[0, 0, all as i64])
}

/// Each case has the lengths of its sequences, how far a query sees back and ahead, the heads of queries and of keys,
/// the head size, and the radius of a bias.
fn packed_sequences(table: &mut Table) {
    const ALL: i32 = 1000;
    let cases: [(&[i32], _, _, _, _); 8] = [
        (&[1], [ALL, ALL], [2, 2], 32, None),
        (&[3, 70, 1, 1, 9, 135, 6], [ALL, ALL], [2, 2], 64, None),
        (&[64, 128, 64], [ALL, ALL], [1, 1], 32, None),
        (&[5, 150, 20], [ALL, ALL], [2, 2], 64, Some(9)),
        (&[40, 7, 90], [ALL, 0], [4, 2], 128, None),
        (&[170, 11], [8, 8], [2, 2], 32, None),
        (&[9, 2, 21], [ALL, ALL], [3, 1], 13, Some(3)),
        (&[4, 30], [3, -1], [2, 2], 32, None),
    ];
    for (lengths, [back, ahead], [heads, kv_heads], width, radius) in cases {
        let case = table.add(format!("packed attention over {lengths:?} within {back} and {ahead}"), move |g| {
            let mut ranges = Vec::new();
            for length in lengths {
                let start = ranges.len() as i32 / 2;
                let end = start + length;
                ranges.extend((start..end).flat_map(|query| [start.max(query - back), end.min(query + ahead + 1)]));
            }
            let tokens = ranges.len() / 2;
            let mut inputs = [heads, kv_heads, kv_heads].map(|heads| g.input(&[tokens, heads, width])).to_vec();
            inputs.push(g.input_per_round(|_, _| Tensor::new([tokens, 2], ranges.clone()).unwrap()));
            inputs.extend(radius.map(|radius| g.constant(&[heads, 2 * radius + 1])));
            g.op(Op::VarlenAttention { scale: (width as f32).sqrt().recip() }, &inputs)
        });
        if width > 64 {
            case.placement = Placement::NeedsSharedMemory;
        }
    }
}

fn sizes(table: &mut Table) {
    let widths = [1, 5, 8, 15, 16, 24, 32, 40, 64, 80, 128].map(|width| [19, 21, width]);
    let lengths = [
        [1, 1, 32],
        [1, 257, 32],
        [3, 63, 32],
        [65, 3, 32],
        [64, 64, 32],
        [70, 130, 32],
        [140, 65, 16],
        [130, 150, 64],
        [130, 70, 96],
        [0, 5, 32],
        [3, 0, 32],
    ];
    for sizes @ [queries, keys, width] in widths.into_iter().chain(lengths) {
        table.add(format!("attention of {queries} to {keys}, heads of {width}"), move |g| {
            let inputs = operands(g, if queries > 60 { 1 } else { 2 }, sizes);
            g.op(attention(width), &inputs)
        });
    }
    let shapes: [(&str, [&[usize]; 3]); 5] = [
        ("values of another width", [&[2, 9, 32], &[2, 20, 32], &[2, 20, 12]]),
        ("no leading axes", [&[9, 16], &[11, 16], &[11, 48]]),
        ("keys shared by the heads", [&[2, 3, 9, 16], &[2, 1, 11, 16], &[2, 1, 11, 16]]),
        ("keys shared by groups of heads", [&[2, 2, 3, 5, 16], &[2, 2, 1, 7, 16], &[2, 2, 1, 7, 16]]),
        ("queries shared by the batch", [&[4, 16], &[3, 11, 16], &[3, 11, 16]]),
    ];
    for (name, shapes) in shapes {
        table.add(format!("attention with {name}"), move |g| {
            let inputs = shapes.map(|shape| g.input(shape));
            g.op(attention(16), &inputs)
        });
    }
    table.add("attention with large scores", |g| {
        let inputs = [9, 70, 70].map(|length| g.random_input(&[2, length, 16], Distribution::Whole(DType::F32, -4, 4)));
        g.op(Op::Attention { scale: 2.0, zero_masked_rows: false }, &inputs)
    });
}

fn masks(table: &mut Table) {
    let shapes: [&[usize]; 8] =
        [&[], &[35], &[18, 35], &[18, 1], &[2, 1, 1, 35], &[2, 1, 18, 35], &[3, 18, 35], &[2, 3, 18, 35]];
    for shape in shapes {
        table.add(format!("attention with the mask {shape:?}"), move |g| {
            let inputs = [operands(g, 3, [18, 35, 16]), vec![g.input(shape)]].concat();
            g.op(attention(16), &inputs)
        });
    }
    table.add("attention with a mask that widens the batch", |g| {
        let inputs = [g.input(&[5, 16]), g.input(&[7, 16]), g.input(&[7, 16]), g.input(&[3, 1, 7])];
        g.op(attention(16), &inputs)
    });
    table.add("attention with a constant causal mask", |g| {
        let causal = g.graph.add_constant(mask([70, 70], MASKED, |query, key| key > query));
        let inputs = [operands(g, 1, [70, 70, 16]), vec![causal]].concat();
        g.op(attention(16), &inputs)
    });
    table.add("attention with whole tiles of the first keys masked", |g| {
        let padding = g.input_per_round(|_, round| mask([1, 150], MASKED, |_, key| key < 140 - 70 * round));
        let inputs = [operands(g, 1, [9, 150, 16]), vec![padding]].concat();
        g.op(attention(16), &inputs)
    });
    for zero_masked_rows in [false, true] {
        table.add(format!("attention with rows wholly masked, zeroed {zero_masked_rows}"), move |g| {
            let rows = g.input_per_round(|_, round| mask([9, 20], MASKED, |query, key| query % 4 == round || key == 3));
            let inputs = [operands(g, 1, [9, 20, 16]), vec![rows]].concat();
            g.op(Op::Attention { scale: 0.25, zero_masked_rows }, &inputs)
        });
    }
}

fn views(table: &mut Table) {
    for (heads, width) in [(2, 32), (3, 10)] {
        table.add(format!("attention over a fused projection, {heads} heads of {width}"), move |g| {
            let x = g.varying([&[2, 13, heads * width], &[1, 37, heads * width]]);
            let mask = g.varying([&[2, 1, 1, 13], &[1, 1, 1, 37]]);
            self_attention(g, x, [heads, width], Some(mask))
        });
    }
    for view in VIEWS {
        table.add(format!("attention of views, {view:?}"), move |g| {
            let inputs = [[2, 9, 16], [2, 12, 16], [2, 12, 16], [2, 9, 12]].map(|shape| g.viewed(view, &shape));
            g.op(attention(16), &inputs)
        });
    }
}

/// The projection of `x`, `[batch, length, 16]`, to `heads` of 16. Its axes are those of `shape`, in `order`.
fn projected_heads(g: &mut Builder, x: ValueId, heads: usize, shape: &[i64], order: &[usize]) -> ValueId {
    let x = g.linear(x, [16, 16 * heads], PLAIN);
    let x = g.reshape(x, shape);
    g.transpose(x, order)
}

fn repeats(table: &mut Table) {
    for is_merged in [false, true] {
        table.add(format!("attention with repeated key heads, merged {is_merged}"), move |g| {
            let x = g.input(&[2, 19, 16]);
            let mut inputs = [6, 2, 2].map(|heads| projected_heads(g, x, heads, &[0, 0, 2, -1, 16], &[0, 2, 3, 1, 4]));
            if is_merged {
                for input in &mut inputs {
                    let repeated = g.expand(*input, &[2, 2, 3, 19, 16]);
                    *input = g.reshape(repeated, &[2, 6, 19, 16]);
                }
            }
            g.op(attention(16), &inputs)
        });
        table.add(format!("attention with a repeated mask for each window, merged {is_merged}"), move |g| {
            let x = g.input(&[6, 9, 16]);
            let mut mask = g.constant(&[3, 2, 9, 9]);
            let (shape, order): (&[i64], &[usize]) =
                if is_merged { (&[6, 9, 2, 16], &[0, 2, 1, 3]) } else { (&[2, 3, 9, 2, 16], &[0, 1, 3, 2, 4]) };
            let [queries, keys, values] = [(); 3].map(|()| projected_heads(g, x, 2, shape, order));
            if is_merged {
                mask = g.expand(mask, &[2, 3, 2, 9, 9]);
                mask = g.reshape(mask, &[6, 2, 9, 9]);
            }
            g.op(attention(16), &[queries, keys, values, mask])
        });
    }
}

#[test]
fn repeated_keys_values_and_masks_are_not_copied() {
    let mut table = Table::default();
    repeats(&mut table);
    for case in &table.0 {
        for plan in barriers::plans(case) {
            let mut steps = plan.steps().skip_while(|step| !matches!(step.kernel, Kernel::Gemm(_)));
            let after_projections = &steps.find(|step| !matches!(step.kernel, Kernel::Gemm(_))).unwrap().kernel;
            let is_attention = matches!(after_projections, Kernel::Attention { .. } | Kernel::WindowAttention { .. });
            assert!(is_attention, "{}: {after_projections:?}", case.name);
        }
    }
}

/// A kernel may skip keys that the mask hides from all its queries, but only if that changes no result.
fn hidden_blocks(table: &mut Table) {
    for (name, spoiled) in [("key", 1), ("value", 2)] {
        table.add(format!("attention with a hidden {name} that is not a number"), move |g| {
            let mut inputs = operands(g, 1, [9, 260, 16]);
            inputs[spoiled] = g.input_per_round(|g, _| {
                let mut numbers = g.random(&[2, 1, 260, 16], ORDINARY).as_slice::<f32>().unwrap().to_vec();
                numbers[150 * 16 + 3] = f32::NAN;
                Tensor::new([2, 1, 260, 16], numbers).unwrap()
            });
            inputs.push(g.graph.add_constant(mask([1, 260], MASKED, |_, key| (50..200).contains(&key))));
            g.op(attention(16), &inputs)
        });
    }
    table.add("attention with hidden keys, of which one query sees one", |g| {
        let hides = |query, key| key > 20 && (query, key) != (8, 150);
        let mask = g.graph.add_constant(mask([9, 260], -3e38, hides));
        let inputs = [operands(g, 1, [9, 260, 16]), vec![mask]].concat();
        g.op(attention(16), &inputs)
    });
    table.add("attention with hidden keys, whose finite mask hides all from one query", |g| {
        let mask = g.graph.add_constant(mask([9, 260], -3e38, |query, key| key > 20 || query == 8));
        let inputs = [operands(g, 1, [9, 260, 16]), vec![mask]].concat();
        g.op(attention(16), &inputs)
    });
}
