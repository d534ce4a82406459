//! MIL arithmetic that keeps track of each tensor's exponent, and of the ports that it needs.

use anetrain_mil::{Builder, DType, Op, Unary, Var};

use crate::kernel::{Content, InPort, OutPort};
use crate::layout::PORT_WIDTH;
use crate::range::form::Form;
use crate::table::Table;

/// A monitor divides by this before it squares, so that only a row norm past fp16's range overflows (R34).
const MONITOR_DIVISOR: f32 = 256.0;

/// A tensor that holds its true value times `2^exponent`.
#[derive(Clone, Debug)]
pub(super) struct Scaled {
    pub var: Var,
    pub exponent: Form,
}

impl Scaled {
    /// Another tensor at the same scale.
    pub fn with(&self, var: Var) -> Self {
        Self { var, exponent: self.exponent.clone() }
    }
}

#[derive(Default)]
pub(super) struct Emit {
    pub mil: Builder,
    pub inputs: Vec<(Var, InPort)>,
    /// Each output, with the tensor that it tells about.
    pub outputs: Vec<(Var, Var, OutPort)>,
    pub equations: Vec<Form>,
    pub flops: u64,
}

impl Emit {
    pub fn shape(&self, x: &Scaled) -> [usize; 4] {
        self.mil.shape(x.var).try_into().expect("every tensor has rank 4 (R9)")
    }

    /// A new input port, whose exponent is a new variable.
    pub fn port(&mut self, content: Content, dtype: DType, shape: [usize; 4]) -> Scaled {
        let variable = self.inputs.len();
        let var = self.mil.input(&format!("port{variable}"), dtype, &shape);
        let bytes = shape.iter().product::<usize>() * dtype.size_bytes();
        self.inputs.push((var, InPort { content, shape, bytes, variable }));
        Scaled { var, exponent: Form::variable(variable) }
    }

    /// An unscaled table, made from the operand `source` if it needs one.
    pub fn table(&mut self, table: Table, source: Option<usize>) -> Scaled {
        let (shape, content) = (table.port_shape(), Content::Table(table, source));
        let known = self.inputs.iter().find(|(_, port)| port.content == content).map(|(var, _)| *var);
        Scaled {
            var: known.unwrap_or_else(|| self.port(content, DType::Fp16, shape).var),
            exponent: Form::default(),
        }
    }

    /// A positive number that takes whatever scale it is added at.
    pub fn number(&mut self, value: f32) -> Scaled {
        let table = Table::Number(value.to_bits());
        let row = self.port(Content::Table(table.clone(), None), DType::Fp16, table.port_shape());
        row.with(self.mil.slice_by_size(row.var, &[0; 4], &[1; 4]))
    }

    pub fn require(&mut self, x: &Scaled, exponent: &Form) {
        self.equations.push(&x.exponent - exponent);
    }

    /// A function that does not commute with scaling, and so needs true values.
    pub fn function(&mut self, function: Unary, x: &Scaled) -> Scaled {
        self.require(x, &Form::default());
        Scaled { var: self.mil.apply(Op::Unary(function), &[x.var]), exponent: Form::default() }
    }

    pub fn add(&mut self, a: &Scaled, b: &Scaled) -> Scaled {
        self.require(b, &a.exponent);
        a.with(self.mil.add(a.var, b.var))
    }

    pub fn sub(&mut self, a: &Scaled, b: &Scaled) -> Scaled {
        self.require(b, &a.exponent);
        a.with(self.mil.sub(a.var, b.var))
    }

    pub fn mul(&self, a: &Scaled, b: &Scaled) -> Scaled {
        Scaled { var: self.mil.mul(a.var, b.var), exponent: &a.exponent + &b.exponent }
    }

    pub fn times(&self, x: &Scaled, factor: f32) -> Scaled {
        x.with(self.mil.mul(x.var, factor))
    }

    /// The same true value, stored `2^by` times as large.
    pub fn lift(&self, x: &Scaled, by: i32) -> Scaled {
        Scaled { var: self.mil.mul(x.var, 2f32.powi(by)), exponent: &x.exponent + &Form::constant(by) }
    }

    pub fn matmul(&mut self, a: &Scaled, b: &Scaled, transpose_a: bool, transpose_b: bool) -> Scaled {
        let y = Scaled {
            var: self.mil.matmul(a.var, b.var, transpose_a, transpose_b),
            exponent: &a.exponent + &b.exponent,
        };
        let depth = self.shape(a)[if transpose_a { 2 } else { 3 }];
        self.flops += 2 * (depth * self.shape(&y).iter().product::<usize>()) as u64;
        y
    }

    pub fn sum(&self, x: &Scaled, axis: usize) -> Scaled {
        if self.shape(x)[axis] == 1 { x.clone() } else { x.with(self.mil.reduce_sum(x.var, axis)) }
    }

    pub fn reshape(&self, x: &Scaled, shape: [usize; 4]) -> Scaled {
        x.with(self.mil.reshape(x.var, &shape))
    }

    /// Swaps the last two axes, which is the only transpose with a wide record (R22).
    pub fn transpose(&self, x: &Scaled) -> Scaled {
        match self.shape(x) {
            [n, c, h, w] if h == 1 || w == 1 => self.reshape(x, [n, c, w, h]),
            _ => x.with(self.mil.transpose(x.var, &[0, 1, 3, 2])),
        }
    }

    /// The indices `from..to` of the channel axis, where slices are exact on every chip (R20).
    pub fn channels(&self, x: &Scaled, from: usize, to: usize) -> Scaled {
        let [n, _, h, w] = self.shape(x);
        x.with(self.mil.slice_by_size(x.var, &[0, from, 0, 0], &[n, to - from, h, w]))
    }

    /// Joins tensors of one scale along the channel axis (R18).
    pub fn join(&self, parts: &[Scaled]) -> Scaled {
        parts[0].with(self.mil.concat(&Vec::from_iter(parts.iter().map(|part| part.var)), 1))
    }

    /// Tells the host how large a tensor is. The device turns `inf - inf` and `0 · inf` into zero, so an
    /// overflow inside a program need not show in its results.
    pub fn monitor(&mut self, x: &Scaled) {
        let [n, c, h, _] = self.shape(x);
        if !(n * c * h).is_multiple_of(PORT_WIDTH) {
            return self.output(x, x.var, None, None);
        }
        let small = self.times(x, MONITOR_DIVISOR.recip());
        let squares = self.mil.reduce_sum(self.mil.mul(small.var, small.var), 3);
        self.output(&self.as_port(&x.with(squares)), x.var, None, Some(MONITOR_DIVISOR));
    }

    /// Shows the host a small tensor as it is.
    pub fn report(&mut self, x: &Scaled) {
        self.output(&self.as_port(x), x.var, None, None);
    }

    fn as_port(&self, x: &Scaled) -> Scaled {
        self.reshape(x, [1, 1, self.shape(x).iter().product::<usize>() / PORT_WIDTH, PORT_WIDTH])
    }

    /// Makes `x` an output port that tells about the tensor `subject`.
    pub fn output(&mut self, x: &Scaled, subject: Var, result: Option<usize>, root_times: Option<f32>) {
        // Each port needs a tensor of its own (R8).
        let taken = self.inputs.iter().any(|(var, _)| *var == x.var)
            || self.outputs.iter().any(|(var, ..)| *var == x.var);
        let var = if taken { self.mil.mul(x.var, 1.0) } else { x.var };
        let port =
            OutPort { result, shape: self.shape(x), exponent: x.exponent.clone(), root_times, order: 0 };
        self.outputs.push((var, subject, port));
    }
}
