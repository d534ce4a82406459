//! Running a graph on the CPU and on the reference, and comparing the two.

use std::sync::{Arc, LazyLock};

use anetrain_cpu::{Arena, Gradients, Isa, Program};
use anetrain_graph::{Activations, Builder, Data, Feed, Graph, Params, Tensor, reference};
use half::{bf16, f16};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::ThreadPool;

/// Relative to a tensor's largest value. An f32 sum of a thousand terms is off by about a tenth of this.
const TOLERANCE: f64 = 2e-5;

pub fn pool(isa: Isa, threads: usize) -> ThreadPool {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .start_handler(move |_| isa.use_on_this_thread())
        .build()
        .unwrap()
}

/// For each instruction set, a pool of one thread and one of five.
static POOLS: LazyLock<Vec<(Isa, [ThreadPool; 2])>> =
    LazyLock::new(|| Isa::available().into_iter().map(|isa| (isa, [pool(isa, 1), pool(isa, 5)])).collect());

pub fn on_each_isa(test: impl Fn(Isa) + Sync) {
    POOLS.iter().for_each(|(isa, [_, pool])| pool.install(|| test(*isa)));
}

/// Values in `-1..1`.
pub fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Trainable,
    F32,
    F16,
    Bf16,
    I8,
}

pub const STORAGES: [Storage; 5] =
    [Storage::Trainable, Storage::F32, Storage::F16, Storage::Bf16, Storage::I8];

/// Adds a parameter of random values up to `size`, or of whole numbers up to 2.
pub fn add(params: &mut Params, name: &str, shape: &[usize], size: f32, storage: Storage) {
    let values = random(shape.iter().product(), params.schema().iter().len() as u64).into_iter();
    let data = match storage {
        Storage::Trainable | Storage::F32 => Data::F32(values.map(|x| x * size).collect()),
        Storage::F16 => Data::F16(values.map(|x| f16::from_f32(x * size)).collect()),
        Storage::Bf16 => Data::Bf16(values.map(|x| bf16::from_f32(x * size)).collect()),
        Storage::I8 => Data::I8(values.map(|x| (x * 3.0) as i8).collect()),
    };
    params.insert(name, shape, data, storage == Storage::Trainable);
}

/// Trainable parameters named `a`, `b` and so on.
pub fn trainable(shapes: &[&[usize]]) -> Params {
    let mut params = Params::default();
    for (name, shape) in ('a'..).zip(shapes) {
        add(&mut params, &name.to_string(), shape, 1.0, Storage::Trainable);
    }
    params
}

/// A graph that outputs what `function` gives, and differentiates a function of that.
pub fn differentiated(params: &Params, function: impl for<'g> Fn(&'g Builder) -> Tensor<'g>) -> Graph {
    let b = Builder::new(params.schema());
    let y = function(&b);
    b.output("y", y);
    b.backward(((y + 0.3) * y).sum(), Activations::Keep);
    b.finish()
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f64], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1e-2, |scale: f64, x| scale.max(x.abs()));
    for (i, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(found) - expected).abs() <= TOLERANCE * scale,
            "{what}[{i}] is {found}, not {expected}"
        );
    }
}

/// Every output and then every gradient of a run on stale memory, which must not matter.
pub fn results(program: &Program, params: &Params, feed: &Feed<'_>) -> Vec<Vec<f32>> {
    let (mut arena, mut gradients) = (stale_arena(program), Gradients::new(params.schema()));
    params.schema().trainable().for_each(|(id, _)| gradients.get_mut(id).fill(f32::NAN));
    gradients.clear();
    program.run(&mut arena, feed, &mut params.clone(), &mut gradients).unwrap();
    let outputs = program.graph().outputs().iter().map(|&(_, value)| program.read(&arena, value));
    outputs.chain(params.schema().trainable().map(|(id, _)| gradients.get(id))).map(<[f32]>::to_vec).collect()
}

/// An arena large enough for a program, and full of NaN.
pub fn stale_arena(program: &Program) -> Arena {
    let (mut params, mut arena) = (Params::default(), Arena::default());
    let b = Builder::new(params.schema());
    b.output("y", b.fill(f32::NAN, &[program.arena_bytes() / 4 + 1]));
    let mut gradients = Gradients::new(params.schema());
    Program::new(b.finish().into(), params.schema())
        .run(&mut arena, &[], &mut params, &mut gradients)
        .unwrap();
    arena
}

/// Holds a graph's outputs and gradients to the reference's, and to the same bits for any number of threads.
#[track_caller]
pub fn check(graph: Graph, params: &Params, feed: &Feed<'_>) {
    let judge = reference::evaluate(&graph, params, feed);
    let outputs = graph.outputs().iter().map(|(name, value)| (name.clone(), judge.value(*value).to_vec()));
    let gradients = params.schema().trainable().map(|(id, info)| {
        let mut gradient = judge.gradient(id).to_vec();
        gradient.resize(info.elements(), 0.0);
        (format!("gradient of {} {:?}", info.name, info.shape), gradient)
    });
    let expected: Vec<_> = outputs.chain(gradients).collect();
    let program = Program::new(Arc::new(graph), params.schema());
    for (isa, pools) in POOLS.iter() {
        let [alone, together] = pools.each_ref().map(|pool| pool.install(|| results(&program, params, feed)));
        for (found, (name, expected)) in alone.iter().zip(&expected) {
            assert_close(found, expected, &format!("{isa}: {name}"));
        }
        assert!(alone == together, "{isa}: results depend on the number of threads");
    }
}

/// The positions of sequences of these lengths, one after another.
pub fn positions(lengths: &[usize]) -> Vec<i32> {
    lengths.iter().flat_map(|&length| 0..length as i32).collect()
}

/// Indices below `limit`.
pub fn indices(len: usize, limit: usize, seed: u64) -> Vec<i32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(0..limit as i32)).collect()
}
