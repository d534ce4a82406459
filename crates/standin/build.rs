//! Off a Mac, objc2 asks the linker for GNUstep's libraries. Empty archives answer for them, and this
//! crate exports the symbols.

use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple") {
        return;
    }
    let folder = env::var("OUT_DIR").expect("Cargo sets OUT_DIR");
    for library in ["objc", "gnustep-base"] {
        fs::write(format!("{folder}/lib{library}.a"), "!<arch>\n").expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-search=native={folder}");
}
