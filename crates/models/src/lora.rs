//! Low-rank adapters, and PEFT's files for them.

use std::path::{Path, PathBuf};

use anetrain_graph::Data;
use rand::Rng;
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::config::Projection;
use crate::error::{At, Error, Result};
use crate::files::{Fields, Object, read_json};
use crate::tensor_file::{Tensors, read_header};
use crate::{Config, Dtype, preset};

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// The layers that an adapter can change.
pub const PROJECTIONS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

const MAX_RANK: usize = 4096;

/// PEFT settings that change what an adapter computes. Each must be off or empty.
const VARIANTS: [&str; 17] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "fan_in_fan_out",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "velora_config",
    "megatron_config",
];

/// A LoRA adapter: each chosen layer computes `x·Wᵀ + scale · x·Aᵀ·Bᵀ`.
#[derive(Clone, Debug)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    rank_stabilised: bool,
    modules: Vec<Projection>,
    /// Its folder and tensors, unless it is new.
    stored: Option<(PathBuf, Tensors)>,
    pub(crate) raw: Object,
}

/// The names of a module's `A` and `B` in a PEFT file.
pub(crate) fn factor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("base_model.model.{module}.lora_{factor}.weight"))
}

impl Lora {
    /// The inner size of `B·A`.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// PEFT's `lora_alpha`.
    pub fn alpha(&self) -> f64 {
        self.alpha
    }

    /// Those of [`PROJECTIONS`] that it changes in some layer.
    pub fn targets(&self) -> Vec<&'static str> {
        PROJECTIONS.into_iter().filter(|name| self.modules.iter().any(|p| p.module.ends_with(name))).collect()
    }

    /// The folder that it was read from, unless it is new.
    pub fn folder(&self) -> Option<&Path> {
        self.stored.as_ref().map(|(folder, _)| folder.as_path())
    }

    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.rank_stabilised { rank.sqrt() } else { rank }) as f32
    }

    pub(crate) fn new(config: &Config, rank: usize, alpha: f64, targets: &[String]) -> Result<Self, String> {
        check_sizes(rank, alpha)?;
        let mut chosen: Vec<&str> = Vec::new();
        for target in targets {
            chosen.extend(expand_target(target)?);
        }
        let wanted = |p: &Projection| chosen.is_empty() || chosen.iter().any(|name| p.module.ends_with(name));
        let modules = config.all_projections().filter(wanted).collect();
        let mut lora =
            Self { rank, alpha, rank_stabilised: false, modules, stored: None, raw: Object::new() };
        // Only keys that every release of PEFT knows: old ones refuse the others.
        let settings = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("r", json!(rank)),
            ("lora_alpha", if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }),
            ("lora_dropout", json!(0.0)),
            ("target_modules", json!(lora.targets())),
            ("bias", json!("none")),
            ("fan_in_fan_out", json!(false)),
            ("inference_mode", json!(true)),
        ];
        lora.raw.extend(settings.map(|(key, value)| (key.into(), value)));
        Ok(lora)
    }

    /// Reads a PEFT folder's settings and headers, and checks them against the base model.
    pub(crate) fn open(folder: &Path, config: &Config) -> Result<Self> {
        let (settings, weights) = (folder.join(ADAPTER_CONFIG), folder.join(ADAPTER_WEIGHTS));
        let mut lora = Self::from_json(read_json(&settings)?).at(&settings)?;
        if !weights.exists() && folder.join("adapter_model.bin").exists() {
            return Err(Error::file(
                folder,
                "adapter_model.bin is a pickle; save the adapter as safetensors",
            ));
        }
        let tensors = read_header(&weights)?;
        let adapted = |p: &Projection| factor_names(&p.module).iter().any(|name| tensors.contains_key(name));
        lora.modules = config.all_projections().filter(adapted).collect();
        lora.check_tensors(&tensors).at(&weights)?;
        lora.check_targets(config).at(&settings)?;
        lora.stored = Some((folder.into(), tensors));
        Ok(lora)
    }

    fn from_json(raw: Object) -> Result<Self, String> {
        let f = Fields(&raw);
        if f.get("lora_parameters").is_some() || f.get("fine_tune_type").is_some() {
            return Err("this is an MLX adapter; only PEFT's format is supported".into());
        }
        let kind = f.need("peft_type", Fields::text)?;
        if !kind.eq_ignore_ascii_case("lora") {
            return Err(format!("`peft_type` {kind:.40} is not supported; LORA is"));
        }
        let off = |value: &Value| [json!(false), json!([]), json!({})].contains(value);
        if let Some(key) = VARIANTS.into_iter().find(|key| f.get(key).is_some_and(|value| !off(value))) {
            return Err(format!("adapters with `{key}` are not supported"));
        }
        if let Some(bias) = f.text("bias")?.filter(|bias| *bias != "none") {
            return Err(format!("adapters with `bias` {bias:.40} are not supported"));
        }
        // PiSSA, OLoRA and their kin subtract the starting adapter from the base weights.
        let start = f.get("init_lora_weights").and_then(Value::as_str);
        if let Some(start) = start.filter(|start| !["gaussian", "eva", "orthogonal"].contains(start)) {
            return Err(format!(
                "`init_lora_weights` {start:.40} changes the base model and is not supported"
            ));
        }
        let (rank, alpha) = (f.need("r", Fields::count)?, f.need("lora_alpha", Fields::number)?);
        check_sizes(rank, alpha)?;
        let rank_stabilised = f.flag("use_rslora")? == Some(true);
        Ok(Self { rank, alpha, rank_stabilised, modules: Vec::new(), stored: None, raw })
    }

    fn check_tensors(&self, found: &Tensors) -> Result<(), String> {
        let wanted: std::collections::BTreeMap<_, _> = self.tensors().into_iter().collect();
        if let Some(name) = found.keys().find(|name| !wanted.contains_key(*name)) {
            return Err(format!("{name:.200} is no LoRA factor of one of this model's projections"));
        }
        for (name, shape) in &wanted {
            let stored = &found.get(name).ok_or_else(|| format!("{name} is missing"))?.shape;
            if stored != shape {
                return Err(format!(
                    "{name} has shape {stored:?}, but this model and rank call for {shape:?}"
                ));
            }
        }
        if wanted.is_empty() { Err("holds no tensors".into()) } else { Ok(()) }
    }

    /// PEFT adapts what `target_modules` names, whatever the file holds, so the two must agree.
    fn check_targets(&self, config: &Config) -> Result<(), String> {
        let f = Fields(&self.raw);
        let Some(targets) = f.get("target_modules").and_then(Value::as_array) else { return Ok(()) };
        let narrowed = f.get("layers_to_transform").is_some() || f.get("exclude_modules").is_some();
        for projection in config.all_projections() {
            let module = &projection.module;
            let matches = |target: &str| module == target || module.ends_with(&format!(".{target}"));
            match (targets.iter().filter_map(Value::as_str).any(matches), self.modules.contains(&projection))
            {
                (false, true) => {
                    return Err(format!("`target_modules` leaves out {module}, which has factors"));
                }
                (true, false) if !narrowed => {
                    return Err(format!("the adapter has no factors for {module}; is it another model's?"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The name and shape of each factor.
    pub(crate) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let factors = |p: &Projection| {
            let [a, b] = factor_names(&p.module);
            [(a, vec![self.rank, p.inputs]), (b, vec![p.outputs, self.rank])]
        };
        self.modules.iter().flat_map(factors).collect()
    }

    /// One factor in f32. A new adapter starts as in PEFT: `A` uniform within `±1/√inputs`, `B` zero.
    pub(crate) fn factor(&self, name: &str, shape: &[usize], seed: u64) -> Result<Data> {
        if let Some((_, tensors)) = &self.stored {
            return Ok(Data::F32(tensors[name].read(name)?.to_f32()));
        }
        if name.ends_with("lora_B.weight") {
            return Dtype::F32.zeros(name, shape.iter().product());
        }
        let bound = (shape[1] as f32).sqrt().recip();
        preset::random(name, shape, Dtype::F32, seed, |rng| rng.random_range(-bound..bound))
    }

    /// `W + scale·B·A` in f32, or `None` if the stored adapter leaves the tensor `name` alone.
    pub(crate) fn merged(&self, name: &str, weight: &Data) -> Result<Option<Vec<f32>>> {
        let (Some((_, tensors)), Some(module)) = (&self.stored, name.strip_suffix(".weight")) else {
            return Ok(None);
        };
        let [a_name, b_name] = factor_names(module);
        let (Some(a), Some(b)) = (tensors.get(&a_name), tensors.get(&b_name)) else { return Ok(None) };
        let (inputs, a, b) = (a.shape[1], a.read(&a_name)?.to_f32(), b.read(&b_name)?.to_f32());
        let (scale, mut merged) = (self.scale(), weight.to_f32());
        merged.par_chunks_mut(inputs).zip(b.par_chunks(self.rank)).for_each(|(row, b_row)| {
            // The small terms are summed first, so that the weight is rounded once.
            let mut change = vec![0.0; inputs];
            for (a_row, b) in a.chunks(inputs).zip(b_row) {
                change.iter_mut().zip(a_row).for_each(|(sum, a)| *sum += b * a);
            }
            row.iter_mut().zip(change).for_each(|(w, change)| *w += scale * change);
        });
        Ok(Some(merged))
    }
}

fn check_sizes(rank: usize, alpha: f64) -> Result<(), String> {
    if !(1..=MAX_RANK).contains(&rank) {
        return Err(format!("the LoRA rank is {rank}, outside the limits of 1 to {MAX_RANK}"));
    }
    if !(alpha > 0.0 && alpha < 1e9) {
        return Err(format!("the LoRA alpha should be a positive number below 1e9, not {alpha}"));
    }
    Ok(())
}

/// The projections that one of a user's words stands for.
fn expand_target(target: &str) -> Result<&'static [&'static str], String> {
    let word = target.trim().to_ascii_lowercase();
    let short = word.trim_start_matches("self_attn.").trim_start_matches("mlp.").trim_end_matches("_proj");
    match (short, PROJECTIONS.iter().position(|name| name.strip_suffix("_proj") == Some(short))) {
        (_, Some(index)) => Ok(&PROJECTIONS[index..=index]),
        ("all" | "all-linear", _) => Ok(&PROJECTIONS),
        ("attn" | "attention" | "self_attn", _) => Ok(&PROJECTIONS[..4]),
        ("mlp", _) => Ok(&PROJECTIONS[4..]),
        _ => Err(format!(
            "`{target}` is no LoRA target; use all, attention, mlp or {}",
            PROJECTIONS.join(", ")
        )),
    }
}
