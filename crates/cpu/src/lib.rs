//! Runs tensor graphs in fp32 on the CPU.
