//! Every case's plans against the hazard checker and its count of steps, and proof that the checker can fail. None of
//! it needs a device.

use vkserve::testing::graph::{Binary, Op, Unary};
use vkserve::testing::plan::{Plan, PlanBuffer, Region};

use crate::builder::{Case, Table};
use crate::common::hazards;

pub fn check(family: fn(&mut Table)) {
    let mut table = Table::default();
    family(&mut table);
    for case in &table.0 {
        for plan in plans(case) {
            assert_eq!(hazards::check(&plan), Ok(()), "{}", case.name);
            let steps = plan.steps().count();
            assert_eq!(steps, case.steps.unwrap_or(steps), "the steps of {}", case.name);
        }
    }
}

pub fn plans(case: &Case) -> Vec<Plan> {
    let (graph, rounds) = case.build(false);
    hazards::plans(&graph, &rounds[0].iter().map(|input| input.shape().to_vec()).collect::<Vec<_>>())
}

/// Two branches from one input that meet again, then a chain long enough to reuse their memory.
fn diamond() -> Vec<Plan> {
    let mut table = Table::default();
    table.add("diamond", |b| {
        let x = b.input(&[4, 64]);
        let softmax = Op::Softmax { axis: 1, log: false };
        let branches = [Unary::Exp, Unary::Sin].map(|function| b.op(Op::Unary(function), &[x]));
        let branches = branches.map(|branch| b.op(softmax.clone(), &[branch]));
        let joined = b.op(Op::Binary(Binary::Mul), &branches);
        (0..3).fold(joined, |x, _| b.op(softmax.clone(), &[x]))
    });
    plans(&table.0[0])
}

#[test]
fn independent_steps_share_a_level_and_finished_ones_their_memory() {
    for plan in diamond() {
        let barriers: Vec<_> = plan.steps().map(|step| step.barrier).collect();
        assert_eq!(barriers, [false, false, true, false, true, true, true, true, true]);
        assert_eq!(plan.region_bytes[Region::Arena as usize], 4 * 4 * 64 * 4);
    }
}

#[test]
fn removing_any_one_barrier_fails_the_check() {
    for mut plan in diamond() {
        for step in 4..plan.segments[0].steps.len() {
            plan.segments[0].steps[step].barrier = false;
            let hazard = hazards::check(&plan).unwrap_err();
            assert!(
                hazard.starts_with(&format!("step {}", step + 1)) && hazard.ends_with("with no barrier"),
                "{hazard}"
            );
            plan.segments[0].steps[step].barrier = true;
        }
    }
}

#[test]
fn giving_two_live_tensors_the_same_memory_fails_the_check() {
    for mut plan in diamond() {
        for buffer in plan.buffers.iter_mut().flatten() {
            if let PlanBuffer::Placed { region: Region::Arena, bytes } = buffer {
                *bytes = 0..bytes.len();
            }
        }
        assert!(hazards::check(&plan).unwrap_err().ends_with("overwrites what step 1 uses, with no barrier"));
    }
}
