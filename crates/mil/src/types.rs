//! Element types and tensor types.

use std::fmt;

/// Declares an enum whose variants are spelled by fixed words in MIL text.
macro_rules! spelled {
    ($(#[$meta:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $(#[doc = concat!("`", $word, "`.")] $(#[$note])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its spelling in MIL text.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            /// The variant that MIL text spells so.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
pub(crate) use spelled;

spelled! {
    /// The type of one element.
    DType {
        Fp16 = "fp16",
        Fp32 = "fp32",
        Fp64 = "fp64",
        Bf16 = "bf16",
        Int4 = "int4",
        Int8 = "int8",
        Int16 = "int16",
        Int32 = "int32",
        Int64 = "int64",
        Uint1 = "uint1",
        Uint2 = "uint2",
        Uint3 = "uint3",
        Uint4 = "uint4",
        Uint6 = "uint6",
        Uint8 = "uint8",
        Uint16 = "uint16",
        Uint32 = "uint32",
        Uint64 = "uint64",
        Bool = "bool",
        String = "string",
    }
}

impl DType {
    /// Bits in one stored element; 0 for a string.
    pub fn bits(self) -> usize {
        match self {
            Self::String => 0,
            Self::Uint1 => 1,
            Self::Uint2 => 2,
            Self::Uint3 => 3,
            Self::Int4 | Self::Uint4 => 4,
            Self::Uint6 => 6,
            Self::Int8 | Self::Uint8 | Self::Bool => 8,
            Self::Fp16 | Self::Bf16 | Self::Int16 | Self::Uint16 => 16,
            Self::Fp32 | Self::Int32 | Self::Uint32 => 32,
            Self::Fp64 | Self::Int64 | Self::Uint64 => 64,
        }
    }

    /// Whole bytes that hold one element.
    pub fn size_bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Fp16 | Self::Fp32 | Self::Fp64 | Self::Bf16)
    }

    /// The least and greatest value of an integer type. `uint64` is cut off at `i64::MAX`.
    pub fn int_range(self) -> Option<(i64, i64)> {
        match self {
            Self::Fp16 | Self::Fp32 | Self::Fp64 | Self::Bf16 | Self::Bool | Self::String => None,
            Self::Int4 | Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64 => {
                Some((i64::MIN >> (64 - self.bits()), i64::MAX >> (64 - self.bits())))
            }
            _ => Some((0, i64::MAX >> 63usize.saturating_sub(self.bits()))),
        }
    }

    /// The nearest value of a floating-point type, ties to even. Other types leave it as it is.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::Fp16 => round_to(value, 10, 15),
            Self::Bf16 => round_to(value, 7, 127),
            Self::Fp32 => f64::from(value as f32),
            _ => value,
        }
    }
}

/// Two to a power between -1022 and 1023.
pub(crate) fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Rounds to a narrower IEEE format in one step. Going through `f32` would round twice.
fn round_to(value: f64, fraction_bits: i64, max_exponent: i64) -> f64 {
    let exponent = ((value.abs().to_bits() >> 52) as i64 - 1023).clamp(1 - max_exponent, max_exponent);
    let unit = power_of_two(exponent - fraction_bits);
    let rounded = (value / unit).round_ties_even() * unit;
    if rounded.abs() >= power_of_two(max_exponent + 1) { f64::INFINITY.copysign(value) } else { rounded }
}

/// What holds the elements of a [`Type`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Form {
    /// A dense tensor, or at rank 0 a scalar.
    #[default]
    Tensor,
    /// `tensor_buffer<..>`: a port with explicit strides.
    Buffer {
        /// The step along each axis, in elements.
        strides: Vec<usize>,
        /// The interleave factor of each axis.
        interleave: Vec<usize>,
    },
    /// `state<tensor<..>>`.
    State,
    /// `list<tensor<..>, n>`, with its length.
    List(usize),
}

/// The type of a value. `fp16` and `tensor<fp16, []>` are the same type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of each element.
    pub dtype: DType,
    /// The extent of each axis; empty for a scalar.
    pub shape: Vec<usize>,
    /// What holds the elements.
    pub form: Form,
}

impl Type {
    /// The extent written `?`, which the Neural Engine refuses.
    pub const DYNAMIC: usize = usize::MAX;
    /// Each row of a port starts on a multiple of this many bytes (R5).
    pub const ROW_ALIGN_BYTES: usize = 64;

    /// A dense tensor.
    pub fn tensor(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), form: Form::Tensor }
    }

    /// A tensor of rank 0.
    pub fn scalar(dtype: DType) -> Self {
        Self::tensor(dtype, &[])
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The extent of the last axis; 1 for a scalar.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The number of elements, saturating.
    pub fn elements(&self) -> usize {
        product(&self.shape)
    }

    /// The size when densely packed, saturating.
    pub fn size_bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.bits()).div_ceil(8)
    }

    /// The size as a port, whose rows are padded to [`Self::ROW_ALIGN_BYTES`], saturating.
    pub fn port_bytes(&self) -> usize {
        let row = self.width().saturating_mul(self.dtype.size_bytes());
        let row = row.checked_next_multiple_of(Self::ROW_ALIGN_BYTES).unwrap_or(usize::MAX);
        product(&self.shape[..self.rank().saturating_sub(1)]).saturating_mul(row)
    }

    /// Whether every extent is known.
    pub fn is_static(&self) -> bool {
        !self.shape.contains(&Self::DYNAMIC)
    }
}

/// The product of some extents, saturating.
pub(crate) fn product(extents: &[usize]) -> usize {
    extents.iter().fold(1, |all, &extent| all.saturating_mul(extent))
}

/// One extent as MIL writes it.
struct Extent(usize);

impl fmt::Debug for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == Type::DYNAMIC { f.write_str("?") } else { write!(f, "{}", self.0) }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.dtype;
        let written = |extents: &[usize]| -> Vec<_> { extents.iter().copied().map(Extent).collect() };
        let shape = written(&self.shape);
        match &self.form {
            Form::Tensor if shape.is_empty() => write!(f, "{dtype}"),
            Form::Tensor => write!(f, "tensor<{dtype}, {shape:?}>"),
            Form::State => write!(f, "state<tensor<{dtype}, {shape:?}>>"),
            Form::List(length) => write!(f, "list<tensor<{dtype}, {shape:?}>, {:?}>", Extent(*length)),
            Form::Buffer { strides, interleave } => {
                let (strides, interleave) = (written(strides), written(interleave));
                write!(f, "tensor_buffer<{dtype}, shape={shape:?}, strides={strides:?}, ")?;
                write!(f, "interleave_factors={interleave:?}>")
            }
        }
    }
}
