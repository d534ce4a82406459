//! Feeds, tasks, arenas and gradient sums.

use std::sync::Arc;

use anetrain_cpu::{Arena, Gradients, Program, Task};
use anetrain_graph::{Activations, Builder, Feed, Input, Kind, NodeId, Op, ParamId, Params, reference};

use crate::harness::{Storage, add, assert_close, differentiated, stale_arena, trainable};
use crate::transformer::{Batch, graph, parameters};

#[test]
fn bad_feeds_are_refused_by_name() {
    let params = parameters(Storage::Trainable);
    let program = Program::new(graph(&params, 3, Activations::Keep).into(), params.schema());
    let refusal = |feed: &Feed<'_>| program.begin(&mut Arena::default(), feed).unwrap_err().to_string();
    let good = ["ids", "positions", "targets"].map(|name| (name, Input::Index(&[0, 1, 0])));
    let cases = [
        (0, Input::Real(&[0.0; 3]), "`ids` must hold indices"),
        (0, Input::Index(&[0; 4]), "`ids` has 4 elements, but its shape [3] needs 3"),
        (0, Input::Index(&[0, 67, 0]), "element 1 of the input `ids` is 67, which is not one of the 67 rows"),
        (0, Input::Index(&[0, 0, -1]), "element 2 of the input `ids` is -1"),
        (1, Input::Index(&[1, 2, 3]), "element 0 of the input `positions` is 1, but a position"),
        (1, Input::Index(&[0, 1, 3]), "element 2 of the input `positions` is 3"),
        (1, Input::Index(&[0, i32::MIN, 0]), "element 1 of the input `positions`"),
        (2, Input::Index(&[-5, 66, 67]), "element 2 of the input `targets` is 67"),
    ];
    for (index, input, expected) in cases {
        let mut feed = good;
        feed[index].1 = input;
        assert!(refusal(&feed).contains(expected), "{}", refusal(&feed));
    }
    assert_eq!(refusal(&good[..2]), "the input `targets` is missing");
    assert_eq!(refusal(&[&good[..], &good[..1]].concat()), "the input `ids` is given more than once");
}

#[test]
fn a_sequence_cannot_run_on_into_the_next_lane() {
    let params = trainable(&[&[4, 2]]);
    let graph = differentiated(&params, |b| {
        b.param("a").attend(b.param("a"), b.param("a"), b.indices("at", &[2, 2]), 2)
    });
    let program = Program::new(graph.into(), params.schema());
    let begin = |at: &[i32]| program.begin(&mut Arena::default(), &[("at", Input::Index(at))]);
    assert!(begin(&[0, 1, 0, 1]).is_ok() && begin(&[0, 1, 2, 3]).is_err());
}

#[test]
fn an_arena_that_cannot_be_had_is_an_error() {
    let params = Params::default();
    let b = Builder::new(params.schema());
    b.output("y", b.fill(0.0, &[1 << 30, 1 << 28]));
    let error =
        Program::new(b.finish().into(), params.schema()).begin(&mut Arena::default(), &[]).unwrap_err();
    assert!(error.to_string().contains("not enough memory"), "{error}");
}

/// The reference stands in for another device, which takes every `period`th node.
#[test]
fn external_tasks_find_their_values_intact() {
    let (mut params, batch) = (parameters(Storage::Bf16), Batch::new());
    let graph = Arc::new(graph(&params, Batch::TOKENS, Activations::Keep));
    let judge = reference::evaluate(&graph, &params, &batch.feed());
    for period in [2, 3, 5, 7] {
        let nodes = graph.nodes().iter().enumerate().filter(|(_, node)| !node.inputs.is_empty());
        let tasks = nodes.map(|(i, node)| match i % period == 0 && !node.op.has_effect() {
            true => Task::External { reads: node.inputs.clone(), writes: node.outputs.clone() },
            false => Task::Node(NodeId(i)),
        });
        let program = Program::with_tasks(graph.clone(), params.schema(), tasks.collect());
        let (mut arena, mut gradients) = (stale_arena(&program), Gradients::new(params.schema()));
        program.begin(&mut arena, &batch.feed()).unwrap();
        let mut completed = 0;
        for (index, task) in program.tasks().iter().enumerate() {
            program.run_task(index, &mut arena, &mut params, &mut gradients);
            for &id in program.completed_gradients(index) {
                assert_close(gradients.get(id), judge.gradient(id), "a completed gradient");
                completed += 1;
            }
            let Task::External { reads, writes } = task else { continue };
            // Writing first shows that nothing written overlaps anything read.
            for &value in writes {
                program
                    .write(&mut arena, value)
                    .iter_mut()
                    .zip(judge.value(value))
                    .for_each(|(y, &x)| *y = x as f32);
            }
            for &value in reads.iter().chain(writes).filter(|&&value| graph.param_of(value).is_none()) {
                let found = match graph.ty(value).kind {
                    Kind::Real => program.read(&arena, value).to_vec(),
                    Kind::Index => program.indices(&arena, value).iter().map(|&i| i as f32).collect(),
                };
                assert_close(&found, judge.value(value), &format!("{value:?}"));
            }
        }
        assert_eq!(completed, params.schema().trainable().count());
    }
}

#[test]
#[should_panic(expected = "before any writes it")]
fn a_task_cannot_read_what_none_has_written() {
    let params = trainable(&[&[2]]);
    let graph = differentiated(&params, |b| b.param("a").tanh().sigmoid());
    let node = graph.nodes().iter().position(|node| node.op == Op::Unary(anetrain_graph::Unary::Sigmoid));
    Program::with_tasks(graph.into(), params.schema(), vec![Task::Node(NodeId(node.unwrap()))]);
}

#[test]
fn gradients_add_up_over_runs_until_cleared() {
    let (mut params, batch) = (parameters(Storage::Trainable), Batch::new());
    let schema = params.schema().clone();
    let program = Program::new(graph(&params, Batch::TOKENS, Activations::Keep).into(), &schema);
    let judge = reference::evaluate(program.graph(), &params, &batch.feed());
    let (mut arena, mut gradients) = (Arena::default(), Gradients::new(&schema));
    for _ in 0..2 {
        program.run(&mut arena, &batch.feed(), &mut params, &mut gradients).unwrap();
    }
    let mut squares = 0.0;
    for (id, info) in schema.iter() {
        let twice: Vec<f64> = judge.gradient(id).iter().map(|g| 2.0 * g).collect();
        assert_close(gradients.get(id), &twice, &info.name);
        squares += twice.iter().map(|g| g * g).sum::<f64>();
    }
    assert_close(&[gradients.sum_squares() as f32], &[squares], "the sum of squares");
    gradients.clear();
    assert_eq!(gradients.sum_squares(), 0.0);
    assert!(gradients.get(ParamId(0)).iter().all(|&g| g == 0.0));
    assert!(gradients.get_mut(ParamId(1)).iter().all(|&g| g == 0.0));
    assert_eq!([gradients.target(ParamId(0)).1, gradients.target(ParamId(0)).1], [true, false]);
}

#[test]
fn the_sum_of_squares_covers_large_gradients_without_overflow() {
    let params = trainable(&[&[3], &[700_001]]);
    let mut gradients = Gradients::new(params.schema());
    gradients.get_mut(ParamId(1)).fill(2_f32.powi(100));
    assert_eq!(gradients.sum_squares(), 700_001.0 * 2_f64.powi(200));
    gradients.get_mut(ParamId(0))[2] = f32::NAN;
    assert!(gradients.sum_squares().is_nan());
}

#[test]
fn a_weight_gradient_needs_no_temporary() {
    let mut params = Params::default();
    add(&mut params, "table", &[5000, 64], 1.0, Storage::Trainable);
    add(&mut params, "w", &[64, 64], 1.0, Storage::Trainable);
    let graph =
        differentiated(&params, |b| b.param("table").embed(b.indices("ids", &[1])).linear(b.param("w")));
    assert!(Program::new(graph.into(), params.schema()).arena_bytes() < 64 * 64 * 4);
}

#[test]
fn a_chain_of_elementwise_ops_needs_one_buffer() {
    let params = Params::default();
    let b = Builder::new(params.schema());
    b.output("y", (b.input("x", &[1024]).tanh() + 1.0).reshape(&[32, 32]).softmax().relu());
    assert_eq!(Program::new(b.finish().into(), params.schema()).arena_bytes(), 4096);
}
