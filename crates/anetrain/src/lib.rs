//! Pretrain and fine-tune Llama and Qwen models on the Apple Neural Engine.

pub mod apple;
pub mod device;
