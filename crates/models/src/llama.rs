//! The Llama family as graphs. Biases, q/k norms, adapters and an untied head are there when the
//! schema has their parameters. So is W8A8: a projection with `inv_step [inputs]` and `out_scale [outputs]`
//! beside a weight of whole numbers computes `round(x · inv_step) · weightᵀ · out_scale`.

use anetrain_graph::{Activations, Builder, Data, Graph, ParamInfo, Params, Rope, Schema, Tensor, Unary};

use crate::config::{EMBEDDING, HEAD};
use crate::lora::factor_names;
use crate::{Config, Dtype, Lora, Model, Result};

impl Model {
    /// The loss of a micro-batch of `batch` lanes of `seq_len` tokens, `T` in all.
    ///
    /// Inputs: `ids [T]`, `positions [batch, seq_len]` and `targets [T]`. Output: `loss`, the sum over
    /// the targets that are not negative. With `backward`, it also accumulates that sum's gradients.
    pub fn loss_graph(
        &self,
        schema: &Schema,
        batch: usize,
        seq_len: usize,
        backward: Option<Activations>,
    ) -> Graph {
        let b = Builder::new(schema);
        let loss = Network::new(self, &b, batch, seq_len).loss();
        b.output("loss", loss);
        if let Some(activations) = backward {
            b.backward(loss, activations);
        }
        b.finish()
    }

    /// Every token's logits. Inputs: `ids [T]` and `positions [batch, seq_len]`. Output: `logits [T, V]`.
    pub fn logits_graph(&self, schema: &Schema, batch: usize, seq_len: usize) -> Graph {
        let b = Builder::new(schema);
        let net = Network::new(self, &b, batch, seq_len);
        b.output("logits", net.norm("model.norm", net.layers()).linear(net.head()));
        b.finish()
    }

    /// Shows what each projection reads, and how much the loss depends on what it writes.
    ///
    /// Inputs: as for [`Model::loss_graph`], with one lane. Each projection's input is an output, under
    /// the projection's name. A trainable parameter of zeros named `{projection}.probe`, `[T, outputs]`,
    /// receives the gradient of that projection's result.
    pub fn probe_graph(&self, schema: &Schema, tokens: usize) -> Graph {
        let b = Builder::new(schema);
        let net = Network { observe: true, ..Network::new(self, &b, 1, tokens) };
        b.backward(net.loss(), Activations::Keep);
        b.finish()
    }

    /// Feeds `T = tokens` tokens of one sequence through the caches of [`Model::add_kv_cache`].
    ///
    /// Inputs: `ids [T]`, `positions [1, T]`, `slots [1, T]` (each token's row in the caches, or -1 for
    /// padding) and `last [1]` (the token whose logits are wanted). Output: `logits [1, V]`.
    pub fn decode_graph(&self, schema: &Schema, tokens: usize) -> Graph {
        let b = Builder::new(schema);
        let net =
            Network { slots: Some(b.indices("slots", &[1, tokens])), ..Network::new(self, &b, 1, tokens) };
        let last = net.layers().embed(b.indices("last", &[1]));
        b.output("logits", net.norm("model.norm", last).linear(net.head()));
        b.finish()
    }

    /// Adds empty key and value caches for `length` tokens, as frozen f32 parameters.
    pub fn add_kv_cache(&self, params: &mut Params, length: usize) -> Result<()> {
        for info in self.kv_caches(length) {
            let zeros: Data = Dtype::F32.zeros(&info.name, length.saturating_mul(info.shape[1]))?;
            params.insert(&info.name, &info.shape, zeros, false);
        }
        Ok(())
    }

    /// The parameters that [`Model::add_kv_cache`] adds, for planning without them.
    pub fn kv_caches(&self, length: usize) -> impl Iterator<Item = ParamInfo> + use<> {
        let config = self.config();
        let shape = [length, config.kv_heads * config.head_dim];
        let names =
            (0..config.layers).flat_map(|layer| cache_names(&format!("model.layers.{layer}.self_attn")));
        names.map(move |name| ParamInfo { name, shape: shape.into(), trainable: false, element_bytes: 4 })
    }
}

fn cache_names(attention: &str) -> [String; 2] {
    [format!("{attention}.key_cache"), format!("{attention}.value_cache")]
}

/// What all layers of one graph share.
struct Network<'g> {
    b: &'g Builder,
    config: &'g Config,
    lora_scale: f32,
    ids: Tensor<'g>,
    positions: Tensor<'g>,
    rope: Rope<'g>,
    /// When decoding, each token's row in the caches.
    slots: Option<Tensor<'g>>,
    /// Whether each projection's input is an output of the graph, under the projection's name.
    observe: bool,
}

impl<'g> Network<'g> {
    fn new(model: &'g Model, b: &'g Builder, batch: usize, seq_len: usize) -> Self {
        let config = model.config();
        let ids = b.indices("ids", &[batch * seq_len]);
        let positions = b.indices("positions", &[batch, seq_len]);
        let rope = b.rope(positions, &config.rope.frequencies(config.head_dim));
        let lora_scale = model.lora().map_or(1.0, Lora::scale);
        Self { b, config, lora_scale, ids, positions, rope, slots: None, observe: false }
    }

    fn loss(&self) -> Tensor<'g> {
        let targets = self.b.indices("targets", &self.ids.shape());
        self.norm("model.norm", self.layers()).head_loss(self.head(), targets)
    }

    /// The residual stream `[T, hidden]` after the last layer.
    fn layers(&self) -> Tensor<'g> {
        let embedded = self.b.param(EMBEDDING).embed(self.ids).checkpoint();
        (0..self.config.layers).fold(embedded, |x, layer| self.layer(&format!("model.layers.{layer}"), x))
    }

    fn layer(&self, at: &str, x: Tensor<'g>) -> Tensor<'g> {
        let h = self.norm(&format!("{at}.input_layernorm"), x);
        let x = (x + self.attention(&format!("{at}.self_attn"), h)).checkpoint();
        let h = self.norm(&format!("{at}.post_attention_layernorm"), x);
        (x + self.mlp(&format!("{at}.mlp"), h)).checkpoint()
    }

    fn attention(&self, at: &str, x: Tensor<'g>) -> Tensor<'g> {
        let [q, k, v] = ["q_proj", "k_proj", "v_proj"].map(|name| self.linear(at, name, x));
        let q = self.rope.rotate(self.head_norm(at, "q_norm", q));
        let k = self.rope.rotate(self.head_norm(at, "k_norm", k));
        let mixed = match self.slots {
            None => q.attend(k, v, self.positions, self.config.head_dim),
            Some(slots) => {
                let [keys, values] = cache_names(at).map(|name| self.b.param(&name));
                keys.store(k, slots);
                values.store(v, slots);
                q.attend_cached(keys, values, slots, self.config.head_dim)
            }
        };
        self.linear(at, "o_proj", mixed)
    }

    fn mlp(&self, at: &str, x: Tensor<'g>) -> Tensor<'g> {
        let gate = self.linear(at, "gate_proj", x);
        let up = self.linear(at, "up_proj", x);
        self.linear(at, "down_proj", gate.swiglu(up))
    }

    fn linear(&self, at: &str, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let module = format!("{at}.{name}");
        if self.observe {
            self.b.output(&module, x);
        }
        let part = |part: &str| self.b.find_param(&format!("{module}.{part}"));
        let weight = self.b.param(&format!("{module}.weight"));
        let mut y = match (part("inv_step"), part("out_scale")) {
            (Some(inv_step), Some(out_scale)) => {
                (x * inv_step).map(Unary::RoundInt8).linear(weight) * out_scale
            }
            _ => x.linear(weight),
        };
        for term in [part("bias"), part("probe")].into_iter().flatten() {
            y = y + term;
        }
        match factor_names(&module).map(|name| self.b.find_param(&name)) {
            [Some(a), Some(b)] => y + (x.linear(a) * self.lora_scale).linear(b),
            _ => y,
        }
    }

    fn norm(&self, module: &str, x: Tensor<'g>) -> Tensor<'g> {
        x.rms_norm(self.b.param(&format!("{module}.weight")), self.config.norm_eps as f32)
    }

    fn head_norm(&self, at: &str, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let gain = self.b.find_param(&format!("{at}.{name}.weight"));
        gain.map_or(x, |gain| x.rms_norm(gain, self.config.norm_eps as f32))
    }

    fn head(&self) -> Tensor<'g> {
        self.b.param(if self.config.tied { EMBEDDING } else { HEAD })
    }
}
