//! The Llama family as tensor graphs, and its file formats.
