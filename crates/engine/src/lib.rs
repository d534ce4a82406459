//! Plans and runs tensor graphs on the Neural Engine and its host.
