//! Repeatable test data, and the measure by which results are compared.

use half::f16;

/// fp16 values spread evenly between `-reach` and `reach`, from SplitMix64.
pub fn uniform(seed: u64, length: usize, reach: f32) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x2545_f491_4f6c_dd1d);
    let mut next = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        f16::from_f32(((bits >> 40) as f32 / (1 << 23) as f32 - 1.0) * reach).to_f32()
    };
    (0..length).map(|_| next()).collect()
}
