//! Training, evaluation and generation for the Llama family.
