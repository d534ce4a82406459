//! The programs behind published timings, rebuilt from their authors' descriptions.

use crate::{Builder, Conv, DType, Program, Var};

/// A builder whose weights are baked, or are inputs.
struct Net {
    b: Builder,
    baked: bool,
}

impl Net {
    fn new(baked: bool) -> Self {
        Self { b: Builder::new(), baked }
    }

    fn input(&self, shape: &[usize]) -> Var {
        let name = format!("x{}", self.b.nodes.borrow().len());
        self.b.input(&name, DType::Fp16, shape)
    }

    /// Each constant gets an offset of its own, or the builder would merge them.
    fn constant(&self, dtype: DType, shape: &[usize]) -> Var {
        let offset = 64 * (1 + self.b.nodes.borrow().len() as u64);
        self.b.file_constant(dtype, shape, offset)
    }

    fn weight(&self, shape: &[usize]) -> Var {
        if self.baked { self.constant(DType::Fp16, shape) } else { self.input(shape) }
    }

    /// From `[1, channels, 1, tokens]` to `[1, outputs, 1, tokens]`.
    fn project(&self, x: Var, outputs: usize) -> Var {
        let (b, shape) = (&self.b, self.b.shape(x));
        let (channels, tokens) = (shape[1], shape[3]);
        if self.baked {
            return b.conv(x, self.weight(&[outputs, channels, 1, 1]), Conv::default());
        }
        let x = b.reshape(x, &[1, 1, channels, tokens]);
        b.reshape(
            b.matmul(self.weight(&[1, 1, outputs, channels]), x, false, false),
            &[1, outputs, 1, tokens],
        )
    }

    fn norm(&self, x: Var) -> Var {
        let (b, channels) = (&self.b, self.b.shape(x)[1]);
        let mean = b.mul(b.reduce_sum(b.mul(x, x), 1), 1.0 / channels as f32);
        b.mul(b.mul(x, b.pow(b.add(mean, 1e-5), -0.5)), self.weight(&[1, channels, 1, 1]))
    }

    /// The block's result, then the values that a backward pass needs.
    fn attention(&self, x: Var, heads: usize) -> Vec<Var> {
        let (b, shape) = (&self.b, self.b.shape(x));
        let (width, tokens, normed) = (shape[1], shape[3], self.norm(x));
        let [q, k, v] = [(); 3].map(|()| self.project(normed, width));
        let swap = |x| b.transpose(x, &[0, 1, 3, 2]);
        let split = |x| swap(b.reshape(x, &[1, heads, width / heads, tokens]));
        let scores = b.mul(b.matmul(split(q), split(k), false, true), 0.125);
        let weights = b.softmax(b.add(scores, self.weight(&[1, 1, tokens, tokens])), 3);
        let mixed = b.reshape(swap(b.matmul(weights, split(v), false, false)), &shape);
        vec![self.project(mixed, width), q, k, v, mixed, normed]
    }

    /// The block's result, then the values that a backward pass needs.
    fn mlp(&self, x: Var, hidden: usize) -> Vec<Var> {
        let (b, normed) = (&self.b, self.norm(x));
        let [gate, up] = [(); 2].map(|()| self.project(normed, hidden));
        let gated = b.mul(b.mul(gate, b.sigmoid(gate)), up);
        vec![self.project(gated, b.shape(x)[1]), gate, up, gated, normed]
    }

    fn finish(&self, y: Var) -> Program {
        self.b.finish(&[("y", y)])
    }
}

/// `depth` baked convolutions in a row, each with a square kernel of `taps` and as many outputs as inputs.
pub(super) fn convs(depth: usize, channels: usize, [height, width]: [usize; 2], taps: usize) -> Program {
    let net = Net::new(true);
    let conv = Conv { pad: vec![(taps / 2, taps / 2); 2], ..Conv::default() };
    let layer = |x, _| net.b.conv(x, net.weight(&[channels, channels, taps, taps]), conv.clone());
    net.finish((0..depth).fold(net.input(&[1, channels, height, width]), layer))
}

/// `depth` 1×1 convolutions of 512 channels at 64×64, with int8 weights and int8 between them.
pub(super) fn int8_convs(depth: usize) -> Program {
    let net = Net::new(true);
    let b = &net.b;
    let layer = |x, index| {
        let x = if index == 0 { x } else { b.dequantize(b.quantize(x, 0.125), 0.125) };
        b.conv(x, b.dequantize(net.constant(DType::Int8, &[512, 512, 1, 1]), 0.125), Conv::default())
    };
    net.finish((0..depth).fold(net.input(&[1, 512, 64, 64]), layer))
}

/// One row times a baked square matrix.
pub(super) fn row_product(size: usize, dtype: DType) -> Program {
    let net = Net::new(true);
    let weight = net.constant(dtype, &[size, size]);
    let weight = if dtype == DType::Int8 { net.b.dequantize(weight, 0.125) } else { weight };
    net.finish(net.b.matmul(net.input(&[1, size]), weight, false, false))
}

/// maderix/ANE's two forward programs for a layer of Stories110M, each with its taps joined to its result.
pub(super) fn stories_layer_with_taps() -> [Program; 2] {
    [true, false].map(|is_attention| {
        let net = Net::new(true);
        let x = net.input(&[1, 768, 1, 256]);
        let values = if is_attention { net.attention(x, 12) } else { net.mlp(x, 2048) };
        net.finish(net.b.concat(&values, 1))
    })
}

/// The sizes of a decoder; with no heads it has only its MLP blocks.
#[derive(Clone, Copy)]
pub(super) struct Decoder {
    pub(super) width: usize,
    pub(super) hidden: usize,
    pub(super) heads: usize,
    pub(super) tokens: usize,
    pub(super) baked: bool,
}

impl Decoder {
    /// The forward pass of some layers as one program.
    pub(super) fn forward(self, layers: usize) -> Program {
        let net = Net::new(self.baked);
        let layer = |x, _| {
            let x = if self.heads == 0 { x } else { net.b.add(x, net.attention(x, self.heads)[0]) };
            net.b.add(x, net.mlp(x, self.hidden)[0])
        };
        net.finish((0..layers).fold(net.input(&[1, self.width, 1, self.tokens]), layer))
    }
}
