//! Tokenizers, chat templates, dataset readers and batches.
