//! Statically shaped tensor graphs with reverse-mode autodiff.
