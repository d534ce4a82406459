//! MIL programs for the Apple Neural Engine: syntax, weight files and hardware rules.
