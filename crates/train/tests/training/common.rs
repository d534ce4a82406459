//! A very small model with its data, and runs of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anetrain_ane::{Chip, Device, Profile};
use anetrain_data::Tokenizer;
use anetrain_models::{Hub, Model, Tuning};
use anetrain_train::{Backend, Event, Outcome, Result, Schedule, Settings, Trainer, Update};
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn sim() -> Backend {
    Device::simulator(Profile::new(Chip::M1), Vec::new()).into()
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(path)
}

/// A folder with `model`, a one-layer Llama over bytes, and `text.txt`.
pub struct Lab(TempDir);

impl Lab {
    pub fn new() -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        lab.write_model(|_, _| {});
        lab.write(
            "text.txt",
            &(0..60).map(|n| format!("{n} and {} is {}. ", n % 7, n + n % 7)).collect::<String>(),
        );
        lab
    }

    /// Writes the model anew, after `edit` has seen each tensor.
    pub fn write_model(&self, edit: impl Fn(&str, &mut [f32])) {
        let (folder, tokenizer) = (self.path("model"), Tokenizer::bytes());
        fs::create_dir_all(&folder).unwrap();
        let config = json!({
            "model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1,
            "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": tokenizer.vocab_size(),
            "max_position_embeddings": 256, "tie_word_embeddings": false, "eos_token_id": 256,
        });
        self.write("model/config.json", &config.to_string());
        let model = Model::open(folder.to_str().unwrap(), None, &Hub::from_env()).unwrap();
        let (mut tensors, mut rng) = (Vec::new(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
        for (_, info) in model.schema(Tuning::Full).iter() {
            let mean = if info.shape.len() == 1 { 1.0 } else { 0.0 };
            let mut values: Vec<f32> =
                (0..info.elements()).map(|_| mean + rng.random_range(-0.3..0.3)).collect();
            edit(&info.name, &mut values);
            tensors.push((info.name.clone(), info.shape.clone(), values));
        }
        let views = tensors.iter().map(|(name, shape, values)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        fs::write(folder.join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
        tokenizer.save(&folder).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    pub fn rows(&self, rows: impl IntoIterator<Item = Value>) -> PathBuf {
        self.write("rows.jsonl", &rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
    }

    /// Ten shuffled steps on the text, with validation, into the folder `out`.
    pub fn settings(&self, out: &str) -> Settings {
        let mut settings =
            Settings::new(self.path("model").to_str().unwrap(), self.path("text.txt"), self.path(out));
        (settings.shape.seq_len, settings.shape.batch_size) = (Some(16), Some(2));
        (settings.steps, settings.lr, settings.weight_decay) = (Some(10), Some(3e-3), Some(0.1));
        settings
    }

    /// One pass over `data` in order, at a constant rate and without validation.
    pub fn in_order(&self, out: &str, data: &Path) -> Settings {
        let mut settings = self.settings(out);
        (settings.data, settings.shape.seq_len, settings.steps, settings.epochs) =
            (data.into(), None, None, Some(1.0));
        (settings.no_shuffle, settings.valid_fraction, settings.schedule) =
            (true, Some(0.0), Some(Schedule::Constant));
        settings
    }

    pub fn resume(&self, out: &str) -> Settings {
        Settings::resume(self.path(out)).unwrap()
    }

    /// The bytes of a run's saved model or adapter.
    pub fn weights(&self, out: &str) -> Vec<u8> {
        let read = |name: &str| fs::read(self.path(out).join(name));
        read("adapter_model.safetensors").or_else(|_| read("model.safetensors")).unwrap()
    }

    /// The step and `key` of each line of a run's metrics that has it.
    pub fn logged(&self, out: &str, key: &str) -> Vec<(u64, Value)> {
        let text = fs::read_to_string(self.path(out).join("metrics.jsonl")).unwrap();
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter_map(|line| Some((line["step"].as_u64().unwrap(), line.get(key)?.clone()))).collect()
    }

    /// The steps of a run's checkpoints.
    pub fn checkpoints(&self, out: &str) -> Vec<u64> {
        let names =
            fs::read_dir(self.path(out).join("state")).unwrap().map(|entry| entry.unwrap().file_name());
        let step = |name: &str| name.strip_prefix("step-")?.strip_suffix(".ckpt")?.parse().ok();
        let mut steps: Vec<_> = names.filter_map(|name| step(name.to_str()?)).collect();
        steps.sort_unstable();
        steps
    }

    #[track_caller]
    pub fn assert_same(&self, a: &str, b: &str) {
        for key in ["loss", "grad_norm", "lr", "valid_loss"] {
            assert_eq!(self.logged(a, key), self.logged(b, key), "{key}");
        }
        assert!(self.weights(a) == self.weights(b), "the weights differ");
    }
}

/// All that a run gave.
pub struct Ran {
    pub result: Result<Outcome>,
    pub updates: Vec<Update>,
    /// Its notices and warnings, a line each.
    pub said: String,
}

impl Ran {
    /// Runs `trainer`, and shows each event to `also`.
    pub fn of(trainer: Trainer<'_>, mut also: impl FnMut(&Event)) -> Self {
        let (mut updates, mut said) = (Vec::new(), String::new());
        let result = trainer.run(|event| {
            also(&event);
            match event {
                Event::Update(update) => updates.push(update),
                Event::Notice(text) | Event::Warning(text) => said += &format!("{text}\n"),
                _ => {}
            }
        });
        Self { result, updates, said }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.result.is_ok(), "{}\n{}", self.result.as_ref().unwrap_err(), self.said);
        self
    }

    #[track_caller]
    pub fn fails(self, message: &str) -> Self {
        let error = self.result.as_ref().expect_err("the run should fail").to_string();
        assert!(error.contains(message), "no {message:?} in: {error}");
        self
    }

    #[track_caller]
    pub fn says(self, message: &str) -> Self {
        assert!(self.said.contains(message), "no {message:?} in: {}", self.said);
        self
    }
}

pub fn train(settings: Settings, backend: &Backend) -> Ran {
    Ran::of(Trainer::new(settings).on(backend.clone()), |_| {})
}

/// Trains until `when` holds of an event, and then asks for a stop.
pub fn train_until(settings: Settings, backend: &Backend, mut when: impl FnMut(&Event) -> bool) -> Ran {
    let stop = AtomicBool::new(false);
    Ran::of(Trainer::new(settings).on(backend.clone()).stop_on(&stop), |event| {
        stop.fetch_or(when(event), Ordering::Relaxed);
    })
}

pub fn step(step: u64) -> impl Fn(&Event) -> bool {
    move |event| matches!(event, Event::Update(update) if update.step == step)
}

#[track_caller]
pub fn assert_close(ours: &[Update], theirs: &[Update], tolerance: f64) {
    assert_eq!(ours.len(), theirs.len());
    for (a, b) in ours.iter().zip(theirs) {
        let close = |a: f64, b: f64| (a / b - 1.0).abs() <= tolerance;
        assert!(
            close(a.loss, b.loss) && close(a.grad_norm, b.grad_norm) && a.targets == b.targets,
            "{a:?}\n{b:?}"
        );
    }
}
