//! A model's sizes, as in a Hugging Face `config.json`.

use serde_json::{Value, json};

use crate::Dtype;
use crate::files::{Fields, Object};
use crate::llama2c::{NORM_EPS, ROPE_THETA};
use crate::rope::Rope;

/// The most parameters that a config may ask for: over twice those of the largest Llama.
const MAX_PARAMETERS: usize = 1 << 40;

/// A member of the Llama family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// Llama 1 to 3, SmolLM, TinyLlama and llama2.c.
    Llama,
    /// Qwen2 and Qwen2.5: queries, keys and values have biases.
    Qwen2,
    /// Qwen3: each head of the queries and keys is normalised.
    Qwen3,
}

impl Architecture {
    /// Its `model_type`, which is also its name in GGUF.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
        }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
        }
    }
}

/// The shape of a model. One that [`Model::config`](crate::Model::config) gives has been validated.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Which member of the family it is.
    pub architecture: Architecture,
    /// The rows of the embedding.
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside an MLP.
    pub intermediate: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The size of one head.
    pub head_dim: usize,
    /// The longest sequence that the model is meant for.
    pub max_positions: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// The type in which the weights are stored.
    pub dtype: Dtype,
    /// The id that starts a text.
    pub bos: Option<u32>,
    /// The ids that end a text.
    pub eos: Vec<u32>,
    pub(crate) norm_eps: f64,
    pub(crate) rope: Rope,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    /// The file as it was read, so that keys which mean nothing here are saved again.
    pub(crate) raw: Object,
}

/// One linear layer of a decoder layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Projection {
    /// As in `model.layers.0.mlp.up_proj`.
    pub module: String,
    pub outputs: usize,
    pub inputs: usize,
    pub bias: bool,
}

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

impl Config {
    /// A Llama with a tied head and llama2.c's constants.
    pub(crate) fn llama(hidden: usize, layers: usize, heads: usize, intermediate: usize) -> Self {
        Self {
            architecture: Architecture::Llama,
            vocab: 32_000,
            hidden,
            intermediate,
            layers,
            heads,
            kv_heads: heads,
            head_dim: hidden / heads.max(1),
            max_positions: 2048,
            tied: true,
            dtype: Dtype::F32,
            bos: Some(1),
            eos: vec![2],
            norm_eps: NORM_EPS,
            rope: Rope::plain(ROPE_THETA),
            attention_bias: false,
            mlp_bias: false,
            raw: Object::new(),
        }
    }

    /// Reads a `config.json`. Absent keys have transformers' defaults.
    pub(crate) fn from_json(raw: &Object) -> Result<Self, String> {
        let f = Fields(raw);
        let architecture = read_architecture(f)?;
        let (hidden, heads) =
            (f.need("hidden_size", Fields::count)?, f.need("num_attention_heads", Fields::count)?);
        let usual_head = if architecture == Architecture::Qwen3 { 128 } else { hidden / heads.max(1) };
        let usual_positions = if architecture == Architecture::Llama { 2048 } else { 32_768 };
        let dtype = f.text("dtype")?.or(f.text("torch_dtype")?);
        let config = Self {
            architecture,
            vocab: f.need("vocab_size", Fields::count)?,
            hidden,
            intermediate: f.need("intermediate_size", Fields::count)?,
            layers: f.need("num_hidden_layers", Fields::count)?,
            heads,
            kv_heads: f.count("num_key_value_heads")?.unwrap_or(heads),
            head_dim: f.count("head_dim")?.unwrap_or(usual_head),
            max_positions: f.count("max_position_embeddings")?.unwrap_or(usual_positions),
            tied: f.flag("tie_word_embeddings")?.unwrap_or(false),
            // Only a hint: the tensors' own headers decide.
            dtype: dtype.and_then(|name| name.parse().ok()).unwrap_or(Dtype::F32),
            bos: f.ids("bos_token_id")?.first().copied(),
            eos: f.ids("eos_token_id")?,
            norm_eps: f.number("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::read(f)?,
            attention_bias: architecture != Architecture::Qwen2 && f.flag("attention_bias")? == Some(true),
            mlp_bias: architecture == Architecture::Llama && f.flag("mlp_bias")? == Some(true),
            raw: raw.clone(),
        };
        config.refuse_variants(f)?;
        config.validate()?;
        Ok(config)
    }

    fn refuse_variants(&self, f: Fields<'_>) -> Result<(), String> {
        if let Some(other) =
            f.text("hidden_act")?.filter(|name| !matches!(&*name.to_ascii_lowercase(), "silu" | "swish"))
        {
            return Err(format!("the activation `{other:.60}` is not supported; `silu` is"));
        }
        if let Some(key) = ["quantization_config", "quantization"].into_iter().find(|k| f.get(k).is_some()) {
            return Err(format!("quantized checkpoints (`{key}`) are not supported; use the original model"));
        }
        let mut kinds = f.get("layer_types").and_then(Value::as_array).into_iter().flatten();
        if let Some(kind) = kinds.find(|kind| *kind != "full_attention") {
            let kind = kind.to_string();
            return Err(format!(
                "`layer_types` has {kind:.60}; a sliding window or the like is not supported"
            ));
        }
        let Some(window) = f.count("sliding_window")? else { return Ok(()) };
        let in_use = match self.architecture {
            Architecture::Llama => window < self.max_positions,
            Architecture::Qwen2 | Architecture::Qwen3 => {
                f.flag("use_sliding_window")? == Some(true)
                    && f.count("max_window_layers")?.unwrap_or(28) < self.layers
            }
        };
        if in_use {
            return Err(format!("a sliding window (`sliding_window` {window}) is not supported"));
        }
        Ok(())
    }

    /// Checks the limits. They keep every product of sizes far inside `usize`.
    pub(crate) fn validate(&self) -> Result<(), String> {
        for (key, value, limit) in [
            ("vocab_size", self.vocab, 1 << 22),
            ("hidden_size", self.hidden, 1 << 16),
            ("intermediate_size", self.intermediate, 1 << 19),
            ("num_hidden_layers", self.layers, 1 << 10),
            ("num_attention_heads", self.heads, 1 << 10),
            ("num_key_value_heads", self.kv_heads, 1 << 10),
            ("head_dim", self.head_dim, 1 << 12),
            ("max_position_embeddings", self.max_positions, 1 << 24),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(format!("`{key}` is {value}, outside the limits of 1 to {limit}"));
            }
        }
        let Self { heads, kv_heads, head_dim, norm_eps, .. } = *self;
        if heads % kv_heads != 0 {
            return Err(format!(
                "`num_attention_heads` {heads} is no multiple of `num_key_value_heads` {kv_heads}"
            ));
        }
        if head_dim % 2 != 0 {
            return Err(format!("`head_dim` is {head_dim}, but RoPE needs an even size"));
        }
        if !(1e-30..1.0).contains(&norm_eps) {
            return Err(format!("`rms_norm_eps` should be a small positive number, not {norm_eps}"));
        }
        match self.parameters() {
            count if count > MAX_PARAMETERS => {
                Err(format!("the sizes make {count} parameters, past the limit of {MAX_PARAMETERS}"))
            }
            _ => Ok(()),
        }
    }

    /// A `config.json` for weights of type `dtype`, in the spellings of both transformers 4 and 5.
    pub(crate) fn to_json(&self, dtype: Dtype) -> Object {
        let mut config = self.raw.clone();
        let mut set = |key: &str, value: Value| config.insert(key.into(), value);
        set("architectures", json!([self.architecture.class()]));
        set("model_type", self.architecture.name().into());
        set("vocab_size", self.vocab.into());
        set("hidden_size", self.hidden.into());
        set("intermediate_size", self.intermediate.into());
        set("num_hidden_layers", self.layers.into());
        set("num_attention_heads", self.heads.into());
        set("num_key_value_heads", self.kv_heads.into());
        set("head_dim", self.head_dim.into());
        set("max_position_embeddings", self.max_positions.into());
        set("hidden_act", "silu".into());
        set("rms_norm_eps", self.norm_eps.into());
        set("tie_word_embeddings", self.tied.into());
        set("bos_token_id", self.bos.into());
        set("eos_token_id", id_or_list(&self.eos));
        set("dtype", dtype.torch_name().into());
        set("torch_dtype", dtype.torch_name().into());
        self.rope.write(&mut config);
        config.sort_keys();
        config
    }

    /// The settings besides the sizes that decide what the model computes, as text that is the same in
    /// every release. It is for noticing that a config was edited.
    pub fn maths(&self) -> String {
        let mut rope = Object::new();
        self.rope.write(&mut rope);
        format!("rms_norm_eps {:e}, rope {}", self.norm_eps, rope["rope_parameters"])
    }

    /// The number of weights, without any adapter's.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// The seven linear layers of one decoder layer, in the order in which they run.
    pub(crate) fn projections(&self, layer: usize) -> [Projection; 7] {
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let qkv_bias = self.attention_bias || self.architecture == Architecture::Qwen2;
        [
            ("self_attn.q_proj", queries, self.hidden, qkv_bias),
            ("self_attn.k_proj", keys, self.hidden, qkv_bias),
            ("self_attn.v_proj", keys, self.hidden, qkv_bias),
            ("self_attn.o_proj", self.hidden, queries, self.attention_bias),
            ("mlp.gate_proj", self.intermediate, self.hidden, self.mlp_bias),
            ("mlp.up_proj", self.intermediate, self.hidden, self.mlp_bias),
            ("mlp.down_proj", self.hidden, self.intermediate, self.mlp_bias),
        ]
        .map(|(name, outputs, inputs, bias)| Projection {
            module: format!("model.layers.{layer}.{name}"),
            outputs,
            inputs,
            bias,
        })
    }

    pub(crate) fn all_projections(&self) -> impl Iterator<Item = Projection> {
        (0..self.layers).flat_map(|layer| self.projections(layer))
    }

    /// The name and shape of every tensor of a checkpoint.
    pub(crate) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = vec![(EMBEDDING.to_owned(), vec![self.vocab, self.hidden])];
        for layer in 0..self.layers {
            let gain = |name: &str, size| (format!("model.layers.{layer}.{name}.weight"), vec![size]);
            tensors.extend(["input_layernorm", "post_attention_layernorm"].map(|n| gain(n, self.hidden)));
            if self.architecture == Architecture::Qwen3 {
                tensors.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|n| gain(n, self.head_dim)));
            }
            for Projection { module, outputs, inputs, bias } in self.projections(layer) {
                tensors.push((format!("{module}.weight"), vec![outputs, inputs]));
                tensors.extend(bias.then(|| (format!("{module}.bias"), vec![outputs])));
            }
        }
        tensors.push(("model.norm.weight".into(), vec![self.hidden]));
        tensors.extend((!self.tied).then(|| (HEAD.into(), vec![self.vocab, self.hidden])));
        tensors
    }
}

fn read_architecture(f: Fields<'_>) -> Result<Architecture, String> {
    let known = [Architecture::Llama, Architecture::Qwen2, Architecture::Qwen3];
    let class = f.get("architectures").and_then(|list| list.get(0)).and_then(Value::as_str);
    let Some(name) = f.text("model_type")?.or(class) else { return Err("`model_type` is missing".into()) };
    let refusal =
        |name: &str| format!("the architecture `{name:.80}` is not supported; llama, qwen2 and qwen3 are");
    let named = |a: &Architecture| name.eq_ignore_ascii_case(a.name()) || name == a.class();
    let architecture = known.into_iter().find(named).ok_or_else(|| refusal(name))?;
    let bare = architecture.class().replace("ForCausalLM", "Model");
    match class {
        Some(class) if !class.eq_ignore_ascii_case(architecture.class()) && class != bare => {
            Err(refusal(class))
        }
        _ => Ok(architecture),
    }
}

pub(crate) fn id_or_list(ids: &[u32]) -> Value {
    match ids {
        [] => Value::Null,
        [id] => (*id).into(),
        _ => ids.into(),
    }
}
