//! Checks the code that only a Mac runs, on Linux and with no Apple SDK. It uses the oldest supported Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools;

const MACOS: &str = "aarch64-apple-darwin";
const ARM_LINUX: &str = "aarch64-unknown-linux-gnu";
/// The system's libraries, by the name that the linker looks for and the one that they load under.
const LIBRARIES: [(&str, &str); 5] =
    [("System", "System.B"), ("c", "System.B"), ("m", "System.B"), ("objc", "objc.A"), ("iconv", "iconv.2")];
const FRAMEWORKS: [(&str, &str); 7] = [
    ("Accelerate", "A"),
    ("CoreFoundation", "A"),
    ("Foundation", "C"),
    ("IOKit", "A"),
    ("IOSurface", "A"),
    ("Metal", "A"),
    ("Security", "A"),
];
/// A 64-bit Mach-O file for arm64.
const MACH_O_ARM64: [u8; 8] = [0xcf, 0xfa, 0xed, 0xfe, 0x0c, 0, 0, 1];

/// Arguments of `cargo xtask cross`.
#[derive(clap::Args)]
pub struct Args {
    /// Which check
    check: Check,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// Lint and link all code and tests for arm64 macOS
    Macos,
    /// Run the CPU's and the simulator's kernel tests on NEON; needs qemu-user and gcc-aarch64-linux-gnu
    Neon,
}

/// Runs one check.
pub fn run(args: &Args) -> Result<()> {
    match args.check {
        Check::Macos => macos(),
        Check::Neon => neon(),
    }
}

/// With clippy as the compiler of our own crates, one unoptimised build both lints and links.
///
/// The libraries are empty, so every import is left for load time and a misspelt C function goes unnoticed.
fn macos() -> Result<()> {
    let flags = "-C opt-level=0 -C linker=rust-lld -C link-arg=-undefined -C link-arg=dynamic_lookup";
    let build = tools::cross_cargo()?
        .args("build --quiet --locked --workspace --all-targets --keep-going --color never".split(' '))
        .args(["--target", MACOS])
        .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
        .env("SDKROOT", empty_sdk()?)
        .env("CARGO_TARGET_AARCH64_APPLE_DARWIN_RUSTFLAGS", flags)
        .output()?;
    // Every warning fails the check. `-D warnings` would too, but would hide those of the crates that come later.
    let messages = String::from_utf8_lossy(&build.stderr);
    eprint!("{messages}");
    ensure!(build.status.success(), "the build for {MACOS} failed");
    ensure!(!messages.lines().any(|line| line.starts_with("warning")), "clippy has warnings for {MACOS}");
    let binary = fs::read(tools::cross_dir().join(MACOS).join("debug/anetrain"))?;
    let holds = |text: &str| binary.windows(text.len()).any(|window| window == text.as_bytes());
    ensure!(binary.starts_with(&MACH_O_ARM64), "the binary is not for arm64 macOS");
    ensure!(holds("AppleNeuralEngine.framework"), "the binary lacks the Apple driver");

    let tree = "tree --package anetrain --edges no-dev --target all --prefix none";
    let shipped = tools::output(tools::cargo().args(tree.split(' ')))?;
    ensure!(!shipped.contains("anetrain-standin"), "the binary depends on the stand-in classes");
    println!("linted and linked for {MACOS}, with the Apple driver and without the stand-in classes");
    Ok(())
}

/// A folder of text stubs that export nothing.
fn empty_sdk() -> Result<PathBuf> {
    let sdk = tools::cross_dir().join("sdk");
    let libraries =
        LIBRARIES.map(|(name, real)| (format!("usr/lib/lib{name}"), format!("/usr/lib/lib{real}.dylib")));
    let frameworks = FRAMEWORKS.map(|(name, version)| {
        let folder = format!("System/Library/Frameworks/{name}.framework");
        (format!("{folder}/{name}"), format!("/{folder}/Versions/{version}/{name}"))
    });
    for (file, install_name) in libraries.into_iter().chain(frameworks) {
        let path = sdk.join(file + ".tbd");
        fs::create_dir_all(path.parent().unwrap_or(&sdk))?;
        let stub = format!("tbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: '{install_name}'");
        fs::write(path, format!("--- !tapi-tbd\n{stub}\n...\n"))?;
    }
    Ok(sdk)
}

fn neon() -> Result<()> {
    let libc = tools::output(Command::new("aarch64-linux-gnu-gcc").arg("-print-file-name=libc.so.6"))?;
    let libc = fs::canonicalize(libc.trim()).context("install libc6-dev-arm64-cross")?;
    let root = libc.parent().and_then(Path::parent).context("the C library has no root")?;
    let setting = |name: &str| format!("CARGO_TARGET_{}_{name}", ARM_LINUX.to_uppercase().replace('-', "_"));
    for tests in ["--package anetrain-cpu --tests", "--package anetrain-ane --lib kernels"] {
        tools::run(
            tools::cross_cargo()?
                .args(["test", "--quiet", "--locked", "--target", ARM_LINUX])
                .args(tests.split(' '))
                .env(setting("LINKER"), "aarch64-linux-gnu-gcc")
                .env(setting("RUNNER"), "qemu-aarch64 -cpu max")
                .env(setting("RUSTFLAGS"), "-C target-feature=+fp16")
                .env("QEMU_LD_PREFIX", root),
        )?;
    }
    Ok(())
}
