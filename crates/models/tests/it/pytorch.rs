//! Logits and every gradient against PyTorch's, on the CPU and through the simulator.

use std::fs;

use anetrain_ane::{Chip, Device, Profile};
use anetrain_engine::{Engine, Options};
use anetrain_graph::{Activations, Input};
use anetrain_models::Tuning;

use crate::common::{assert_close, fixture, open, read_json, read_tensors};

/// fp32 sums in another order differ by a few units in the last place, which two layers amplify.
const FP32: f64 = 2e-5;
/// The same for fp16, which has 13 bits fewer.
const FP16: f64 = 1e-2;

fn check(case: &str, chip: Option<Chip>, activations: Activations) {
    let case = fixture(case);
    let flags = &read_json(case.join("case.json"))["flags"];
    let [batch, length] = ["batch-size", "seq-len"].map(|flag| flags[flag].as_u64().unwrap() as usize);
    let tokens: Vec<i32> = fs::read(case.join("tokens.bin"))
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .map(|&b| u16::from_le_bytes(b).into())
        .collect();
    let count = batch * length;
    let positions: Vec<i32> = (0..count).map(|t| (t % length) as i32).collect();
    let feed = [
        ("ids", Input::Index(&tokens[..count])),
        ("positions", Input::Index(&positions)),
        ("targets", Input::Index(&tokens[1..=count])),
    ];

    let (folder, tuning) =
        if case.join("adapter").exists() { ("adapter", Tuning::Lora) } else { ("model", Tuning::Full) };
    let model = open(case.join(folder)).unwrap();
    let params = model.load(tuning, 0).unwrap();
    let schema = model.schema(tuning);
    assert!(schema.iter().eq(params.schema().iter()));
    let device = chip.map(|chip| Device::simulator(Profile::new(chip), Vec::new()));
    let mut engine = Engine::new(params, device, Options::default());
    let forward = engine.load(model.logits_graph(&schema, batch, length)).unwrap();
    let step = engine.load(model.loss_graph(&schema, batch, length, Some(activations))).unwrap();

    let (mut expected, limit) =
        (read_tensors(case.join("first_step.safetensors")), if chip.is_some() { FP16 } else { FP32 });
    let logits = engine.run(forward, &feed).unwrap().get("logits").to_vec();
    assert_close(&logits, &expected.remove("logits").unwrap().1, limit, "logits");
    engine.gradients(&[(step, &feed)], |_, _| {}).unwrap();
    for (id, info) in schema.trainable() {
        let mean: Vec<f32> = engine.gradient(id).iter().map(|sum| sum / count as f32).collect();
        assert_close(&mean, &expected.remove(&format!("grad.{}", info.name)).unwrap().1, limit, &info.name);
    }
    assert!(expected.is_empty(), "no gradient for {:?}", expected.keys());
    assert_eq!(engine.plan(step).stepped_down(), [""; 0]);
    assert_eq!(engine.counters().dispatches > 0, chip.is_some());
}

macro_rules! cases {
    ($($name:ident: $case:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_the_cpu() {
                check($case, None, Activations::Keep);
                check($case, None, Activations::Recompute);
            }

            #[test]
            fn on_the_simulator() {
                check($case, Some(Chip::M1), Activations::Keep);
                check($case, Some(Chip::M4), Activations::Recompute);
            }
        }
    )*};
}

cases! {
    grouped_queries_of_odd_sizes_in_bf16: "llama-gqa-odd-sizes",
    llama3_rope_in_shards: "llama3-rope",
    qwen2_biases_in_f16: "qwen2-bias",
    qwen3_with_a_peft_adapter: "qwen3-lora",
}

#[test]
fn decoding_through_the_cache_gives_pytorchs_logits() {
    let case = fixture("qwen3-lora");
    let model = open(case.join("adapter")).unwrap();
    let mut params = model.load(Tuning::Frozen, 0).unwrap();
    model.add_kv_cache(&mut params, 32).unwrap();
    let graph = model.decode_graph(params.schema(), 1);
    let mut engine = Engine::new(params, None, Options::default());
    let graph = engine.load(graph).unwrap();
    let expected = read_tensors(case.join("first_step.safetensors")).remove("logits").unwrap().1;
    let tokens = fs::read(case.join("tokens.bin")).unwrap();
    for ((position, &id), expected) in
        (0..32).zip(tokens.as_chunks().0).zip(expected.chunks(model.config().vocab))
    {
        let (id, position) = ([u16::from_le_bytes(id).into()], [position]);
        let feed = [("ids", &id), ("positions", &position), ("slots", &position), ("last", &[0])]
            .map(|(name, values)| (name, Input::Index(values)));
        assert_close(engine.run(graph, &feed).unwrap().get("logits"), expected, FP32, "logits");
    }
}
