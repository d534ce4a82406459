//! Has coremltools judge the programs and weight files that we write, and the simulator's ops.

use std::path::Path;
use std::process::Command;
use std::{fs, io, iter};

use anetrain_mil::{Binary, Builder, Conv, DType, GeluMode, Op, Reduce, Slice, Unary, Var, WeightWriter};
use anyhow::{Context, Result, ensure};
use serde_json::{Map, json};

use crate::tools;

/// Commands that write every program of a training step, given `--emit`.
const PLANS: &[&str] = &[
    "plan --model tiny",
    "plan --model tiny --rung matmul",
    "plan --model tiny --recompute --norms ane --weight-grads host",
    "plan --model fixtures/reference/llama-gqa-odd-sizes/model --seq-len 24",
    "plan --model fixtures/reference/llama3-rope/model --seq-len 24",
    "plan --model fixtures/reference/qwen2-bias/model --seq-len 24",
    "plan --model fixtures/reference/qwen3-lora/model --seq-len 24 --lora",
    "plan --model stories110m --batch-size 4 --seq-len 256 --chip m4",
    "plan --model qwen3-0.6b --batch-size 1 --seq-len 2048",
];
/// Commands whose programs no plan has. They run on the simulator, which writes what it loads to `ANETRAIN_EMIT`.
const RUNS: &[&str] = &[
    "generate --model tiny --prompt abc --max-tokens 2 --temperature 0",
    "generate --model tiny --prompt abc --max-tokens 2 --temperature 0 --int8",
    "bench int8 --quick",
];

#[derive(clap::Args)]
pub struct Args {
    /// Run one half alone
    #[arg(long)]
    only: Option<Half>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Half {
    /// Rebuild emitted programs in coremltools' builder
    Programs,
    /// Compare the simulator's ops with coremltools' and PyTorch's values
    Ops,
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, folder) = (tools::anetrain()?, tools::scratch("coreml")?);
    if args.only != Some(Half::Ops) {
        let programs = folder.join("programs");
        write_sampler(&programs.join("sampler"))?;
        for (index, words) in PLANS.iter().chain(RUNS).enumerate() {
            emit(&binary, words, &programs.join(index.to_string()))?;
        }
        tools::run(tools::python_script("coreml_programs.py")?.arg(programs))?;
    }
    if args.only != Some(Half::Programs) {
        let names = (Unary::ALL.iter().map(|op| op.name()))
            .chain(Binary::ALL.iter().map(|op| op.name()))
            .chain(Reduce::ALL.iter().map(|op| op.name()));
        tools::run(tools::python_script("coreml_ops.py")?.arg(binary).arg(folder.join("ops")).args(names))?;
    }
    Ok(())
}

fn emit(binary: &Path, words: &str, folder: &Path) -> Result<()> {
    let mut command = Command::new(binary);
    command.current_dir(tools::root()).args(words.split(' '));
    if PLANS.contains(&words) {
        command.arg("--emit").arg(folder);
    } else {
        command.args(["--device", "sim", "--chip", "m4"]).env("ANETRAIN_EMIT", folder);
    }
    let ran = command.output()?;
    ensure!(ran.status.success(), "`{words}` failed: {}", String::from_utf8_lossy(&ran.stderr));
    let path = |entry: fs::DirEntry| {
        if entry.path().is_dir() { entry.path().join("model.mil") } else { entry.path() }
    };
    let entries = fs::read_dir(folder).with_context(|| format!("`{words}` wrote no programs"))?;
    let texts = entries.map(|entry| fs::read_to_string(path(entry?))).collect::<io::Result<Vec<_>>>()?;
    let op = if words.contains("int8") { "= quantize(" } else { "= matmul(" };
    ensure!(texts.iter().any(|text| text.contains(op)), "no program of `{words}` has `{op}`");
    println!("{:3} programs from `{words}`", texts.len());
    Ok(())
}

/// One program with every op that the builder can spell, its weight file, and the values in that file.
fn write_sampler(folder: &Path) -> Result<()> {
    let (b, mut file, mut written) = (Builder::new(), WeightWriter::new(), Map::new());
    let mut baked = |dtype, shape: &[usize]| {
        let whole: Vec<_> =
            (0..shape.iter().product()).map(|at: usize| (at * 37 + written.len()) as i8).collect();
        let scale = if dtype == DType::Int8 { 1.0 } else { 1.0 / 64.0 };
        let values: Vec<_> = whole.iter().map(|&value| f32::from(value) * scale).collect();
        let offset = if dtype == DType::Int8 { file.push_int8(&whole) } else { file.push_fp16(&values) };
        written.insert(offset.to_string(), json!(values));
        b.file_constant(dtype, shape, offset)
    };
    let x = b.cast(b.input("x", DType::Fp32, &[1, 6, 4, 64]), DType::Fp16);
    let narrow = b.dequantize(baked(DType::Int8, &[5, 6, 1, 1]), baked(DType::Fp16, &[5]));
    let padded = Conv { strides: vec![2, 1], dilations: vec![1, 2], pad: vec![(0, 1), (2, 3)], groups: 2 };
    let mut results = vec![
        b.conv(b.dequantize(b.quantize(x, 0.125), 0.125), narrow, Conv::default()),
        b.apply(Op::Conv(padded), &[x, baked(DType::Fp16, &[2, 3, 3, 3]), baked(DType::Fp16, &[2])]),
        b.apply(Op::Linear, &[x, baked(DType::Fp16, &[3, 64]), baked(DType::Fp16, &[3])]),
    ];
    results.extend(unbaked_ops(&b, x));
    fs::create_dir_all(folder.join("weights"))?;
    fs::write(folder.join("model.mil"), b.finish_ordered(&results).program.to_string())?;
    fs::write(folder.join("weights/weight.bin"), file.finish())?;
    Ok(fs::write(folder.join("values.json"), json!(written).to_string())?)
}

/// `x` is `[1, 6, 4, 64]`.
fn unbaked_ops(b: &Builder, x: Var) -> Vec<Var> {
    let flags = b.cast(x, DType::Bool);
    let backwards = Slice { stride: vec![1, 2, 1, -3], ..Slice::block(&[0, 1, 2, 63], &[1, 3, 1, 22]) };
    let of_one = [
        Op::Rsqrt { epsilon: 0.5 },
        Op::Log { epsilon: 0.5 },
        Op::Inverse { epsilon: 0.5 },
        Op::LeakyRelu { alpha: 0.25 },
        Op::Clip { alpha: -1.0, beta: 1.0 },
        Op::Reshape(vec![1, 1, 24, 64]),
        Op::Transpose(vec![0, 2, 3, 1]),
        Op::Tile(vec![1, 2, 1, 1]),
        Op::Softmax { axis: 1 },
        Op::Softmax { axis: 3 },
        Op::Slice(Slice::block(&[0, 2, 0, 8], &[1, 3, 4, 16])),
        Op::Slice(Slice { squeeze: vec![false, false, true, false], ..backwards.clone() }),
        Op::Slice(backwards),
    ];
    let reductions =
        Reduce::ALL.iter().map(|&kind| Op::Reduce { kind, axes: vec![1, 3], keep_dims: kind == Reduce::Sum });
    let of_one = (of_one.into_iter().chain(reductions))
        .chain(GeluMode::ALL.iter().copied().map(Op::Gelu))
        .chain(Unary::ALL.iter().copied().map(Op::Unary));
    let of_two = [false, true].into_iter().flat_map(|flag| {
        [Op::Matmul { transpose_x: flag, transpose_y: !flag }, Op::Concat { axis: 1, interleave: flag }]
    });
    let of_two = of_two.chain(Binary::ALL.iter().copied().map(Op::Binary));
    let apply = |op: Op, count| {
        let is_logical = matches!(op, Op::Unary(Unary::LogicalNot) | Op::Binary(Binary::LogicalAnd));
        b.apply(op, &vec![if is_logical { flags } else { x }; count])
    };
    let select = iter::once(b.apply(Op::Select, &[flags, x, b.scalar(0.0)]));
    of_one.map(|op| apply(op, 1)).chain(of_two.map(|op| apply(op, 2))).chain(select).collect()
}
