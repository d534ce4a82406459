//! A program's inputs and outputs, and how their elements lie in a surface.

use half::f16;

/// Every row of a port starts on a multiple of this many bytes (R5).
pub const ROW_ALIGN_BYTES: usize = 64;

/// The type of a port's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// IEEE binary16.
    Fp16,
    /// IEEE binary32.
    Fp32,
    /// A signed byte.
    Int8,
    /// An unsigned byte.
    Uint8,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp16 => 2,
            Self::Fp32 => 4,
            Self::Int8 | Self::Uint8 => 1,
        }
    }

    fn encode(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::Fp16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::Fp32 => bytes.copy_from_slice(&value.to_le_bytes()),
            Self::Int8 => bytes[0] = value.round() as i8 as u8,
            Self::Uint8 => bytes[0] = value.round() as u8,
        }
    }

    fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Fp16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::Fp32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::Int8 => f32::from(bytes[0] as i8),
            Self::Uint8 => f32::from(bytes[0]),
        }
    }
}

/// One input or output of a loaded program, as the device reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name in the MIL text.
    pub name: String,
    /// The type of its elements.
    pub element: Element,
    /// Extents as `[N, C, H, W]`. A lower rank is padded with leading ones.
    pub shape: [usize; 4],
    /// Bytes from one index to the next along each axis. The last is the element's size.
    pub strides: [usize; 4],
    /// The smallest surface that can be bound to it.
    pub bytes: usize,
}

impl Port {
    /// A port whose rows follow one another, each padded to a multiple of `row_align_bytes`.
    pub fn new(name: impl Into<String>, element: Element, shape: [usize; 4], row_align_bytes: usize) -> Self {
        let [n, c, h, w] = shape;
        let row = (w * element.bytes()).next_multiple_of(row_align_bytes);
        let strides = [c * h * row, h * row, row, element.bytes()];
        Self { name: name.into(), element, shape, strides, bytes: n * strides[0] }
    }

    /// The number of elements, without padding.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        let mut expected = self.element.bytes();
        (0..4).rev().all(|axis| {
            let fits = self.shape[axis] == 1 || self.strides[axis] == expected;
            expected *= self.shape[axis];
            fits
        })
    }

    /// The byte offset of each row, in row-major order.
    pub fn row_offsets(&self) -> impl Iterator<Item = usize> + use<> {
        let ([n, c, h, _], strides) = (self.shape, self.strides);
        (0..n * c * h)
            .map(move |row| row / (c * h) * strides[0] + row / h % c * strides[1] + row % h * strides[2])
    }

    /// Writes row-major `values` into a surface's bytes, rounding to the port's type.
    ///
    /// # Panics
    /// If there is not one value for each element, or `surface` is smaller than the port.
    pub fn pack(&self, values: &[f32], surface: &mut [u8]) {
        assert_eq!(values.len(), self.elements(), "values for port `{}`", self.name);
        let (width, size) = (self.shape[3], self.element.bytes());
        for (row, offset) in values.chunks(width).zip(self.row_offsets()) {
            for (value, bytes) in row.iter().zip(surface[offset..][..width * size].chunks_exact_mut(size)) {
                self.element.encode(*value, bytes);
            }
        }
    }

    /// Reads the port's elements from a surface's bytes, in row-major order.
    ///
    /// # Panics
    /// If `surface` is smaller than the port.
    pub fn unpack(&self, surface: &[u8]) -> Vec<f32> {
        let (width, size) = (self.shape[3], self.element.bytes());
        let mut values = Vec::with_capacity(self.elements());
        for offset in self.row_offsets() {
            let row = surface[offset..][..width * size].chunks_exact(size);
            values.extend(row.map(|bytes| self.element.decode(bytes)));
        }
        values
    }
}
