//! Compares two training runs: each step's loss and gradient norm, and how each tensor moved.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// Tensors by name.
pub type Weights = BTreeMap<String, Vec<f32>>;

/// How far apart two runs are, or may be.
#[derive(Clone, Copy, Debug)]
pub struct Distance {
    /// The largest relative error of any step's loss.
    pub loss: f64,
    /// The same for the gradient's norm.
    pub grad_norm: f64,
    /// The least cosine between any tensor's two changes.
    pub cosine: f64,
}

impl Distance {
    /// What a device may differ by from PyTorch: fp32's rounding on the CPU, and fp16's elsewhere.
    pub fn limit(device: &str) -> Self {
        match device {
            "cpu" => Self { loss: 1e-4, grad_norm: 2e-3, cosine: 0.999 },
            _ => Self { loss: 3e-3, grad_norm: 3e-2, cosine: 0.95 },
        }
    }

    /// The distance between two runs that began at `start`.
    pub fn between(ours: &Run, theirs: &Run, start: &Weights) -> Result<Self> {
        let (steps, expected) = (ours.steps.len(), theirs.steps.len());
        ensure!(steps == expected && steps > 0, "{steps} steps were logged, not {expected}");
        let worst = |key: &str| {
            let error = |(a, b): (&Value, &Value)| Some((a[key].as_f64()? / b[key].as_f64()? - 1.0).abs());
            let errors = ours.steps.iter().zip(&theirs.steps).map(error);
            errors.map(|error| error.filter(|e| e.is_finite()).unwrap_or(f64::INFINITY)).fold(0.0, f64::max)
        };
        ensure!(!theirs.weights.is_empty(), "there are no tensors to compare");
        let mut cosine: f64 = 1.0;
        // Softmax all but cancels a key bias, so Adam turns its gradient's rounding noise into whole steps.
        for (name, theirs) in theirs.weights.iter().filter(|(name, _)| !name.ends_with("k_proj.bias")) {
            let [ours, start] =
                [&ours.weights, start].map(|all| all.get(name).filter(|t| t.len() == theirs.len()));
            let (ours, start) = ours.zip(start).with_context(|| format!("{name} is missing or misshapen"))?;
            cosine = cosine.min(cosine_of_changes(start, ours, theirs));
        }
        Ok(Self { loss: worst("loss"), grad_norm: worst("grad_norm"), cosine })
    }

    /// Whether no figure is worse than `limit`'s.
    pub fn is_within(&self, limit: Self) -> bool {
        self.loss <= limit.loss && self.grad_norm <= limit.grad_norm && self.cosine >= limit.cosine
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.1e}, gradient norm {:.1e}, cosine {:.6}", self.loss, self.grad_norm, self.cosine)
    }
}

fn cosine_of_changes(start: &[f32], a: &[f32], b: &[f32]) -> f64 {
    let dot = |x: &[f32], y: &[f32]| -> f64 {
        start.iter().zip(x).zip(y).map(|((s, x), y)| f64::from(x - s) * f64::from(y - s)).sum()
    };
    Some(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()).filter(|cosine| cosine.is_finite()).unwrap_or(-1.0)
}

/// What a run logged and saved.
pub struct Run {
    /// Each update's record.
    pub steps: Vec<Value>,
    /// The trained tensors at the end.
    pub weights: Weights,
}

impl Run {
    /// Reads a run folder that was saved in f32.
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(Self { steps: records(folder, "loss")?, weights: weights(folder)? })
    }
}

/// The whole lines of a run's `metrics.jsonl` that have `key`.
pub fn records(folder: &Path, key: &str) -> Result<Vec<Value>> {
    let path = folder.join("metrics.jsonl");
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let records: Vec<Value> = lines.map(serde_json::from_str).collect::<Result<_, _>>()?;
    Ok(records.into_iter().filter(|record| record.get(key).is_some()).collect())
}

/// The tensors of a safetensors file, or of all those in a folder.
pub fn weights(path: &Path) -> Result<Weights> {
    let mut all = Weights::new();
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == "safetensors") {
                all.append(&mut weights(&file)?);
            }
        }
        return Ok(all);
    }
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    for (name, tensor) in SafeTensors::deserialize(&bytes)?.iter() {
        let halves = tensor.data().as_chunks().0.iter();
        let values = match tensor.dtype() {
            Dtype::F32 => tensor.data().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            Dtype::BF16 => halves.map(|&b| half::bf16::from_le_bytes(b).to_f32()).collect(),
            Dtype::F16 => halves.map(|&b| half::f16::from_le_bytes(b).to_f32()).collect(),
            other => anyhow::bail!("{}: {name} is {other}", path.display()),
        };
        all.insert(name.to_owned(), values);
    }
    Ok(all)
}
