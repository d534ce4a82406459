//! The Neural Engine driver interface, and a strict simulator behind it.
