//! Fixtures, editable copies of them, and comparisons. Tensor files go through the `safetensors` crate.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anetrain_engine::{Engine, Options};
use anetrain_graph::{Input, Params};
use anetrain_models::{Hub, Model, Result, Tuning};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const GQA: &str = "llama-gqa-odd-sizes/model";
pub const LLAMA3: &str = "llama3-rope/model";
pub const QWEN2: &str = "qwen2-bias/model";
pub const QWEN3: &str = "qwen3-lora/model";
pub const ADAPTER: &str = "qwen3-lora/adapter";

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/reference").join(path)
}

pub fn offline() -> Hub {
    Hub::from_vars(|name| {
        [("HF_HUB_OFFLINE", "1"), ("HF_HOME", "/nonexistent")]
            .into_iter()
            .find(|(n, _)| *n == name)
            .map(|(_, v)| v.into())
    })
}

pub fn open(path: impl AsRef<Path>) -> Result<Model> {
    Model::open(path.as_ref().to_str().unwrap(), None, &offline())
}

/// A copy of a fixture's folder.
pub fn copy(path: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(path)).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Sets the keys of `changes` in a JSON file.
pub fn edit(path: impl AsRef<Path>, changes: &Value) {
    let mut json = read_json(&path);
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

/// A copy of a model with changes to its config.
pub fn with_config(path: &str, changes: &Value) -> TempDir {
    let folder = copy(path);
    edit(folder.path().join("config.json"), changes);
    folder
}

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn read_tensors(path: impl AsRef<Path>) -> Tensors {
    let widen = |view: &TensorView<'_>| -> Vec<f32> {
        let (halves, words) = (view.data().as_chunks().0.iter(), view.data().as_chunks().0.iter());
        match view.dtype() {
            Dtype::BF16 => halves.map(|&b| half::bf16::from_le_bytes(b).to_f32()).collect(),
            Dtype::F16 => halves.map(|&b| half::f16::from_le_bytes(b).to_f32()).collect(),
            _ => words.map(|&b| f32::from_le_bytes(b)).collect(),
        }
    };
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, (view.shape().into(), widen(&view)))).collect()
}

/// Rewrites a tensor file, in f32, as `change` leaves it.
pub fn edit_tensors(path: impl AsRef<Path>, change: impl FnOnce(&mut Tensors)) {
    let mut tensors = read_tensors(&path);
    change(&mut tensors);
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// The logits of one fixed sequence of 64 tokens.
pub fn logits(model: &Model) -> Vec<f32> {
    logits_with(model, model.load(Tuning::Frozen, 0).unwrap())
}

pub fn logits_with(model: &Model, params: Params) -> Vec<f32> {
    let positions: Vec<i32> = (0..64).collect();
    let ids: Vec<i32> = positions.iter().map(|p| (p * 37 + 5) % model.config().vocab as i32).collect();
    let graph = model.logits_graph(params.schema(), 1, 64);
    let mut engine = Engine::new(params, None, Options::default());
    let graph = engine.load(graph).unwrap();
    engine
        .run(graph, &[("ids", Input::Index(&ids)), ("positions", Input::Index(&positions))])
        .unwrap()
        .get("logits")
        .to_vec()
}

/// The length of the difference over the length of `theirs`; NaN if either has one.
pub fn distance(ours: &[f32], theirs: &[f32]) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    let squares = |(a, b): (&f32, &f32)| (f64::from(a - b).powi(2), f64::from(*b).powi(2));
    let (gap, size) =
        ours.iter().zip(theirs).map(squares).fold((0.0, 0.0), |sum, x| (sum.0 + x.0, sum.1 + x.1));
    (gap / size).sqrt()
}

#[track_caller]
pub fn assert_close(ours: &[f32], theirs: &[f32], limit: f64, what: &str) {
    let distance = distance(ours, theirs);
    assert!(distance <= limit, "{what} is off by {distance:e} of its size");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("accepted; expected an error with {words:?}") };
    assert!(error.to_string().contains(words), "no {words:?} in: {error}");
}
