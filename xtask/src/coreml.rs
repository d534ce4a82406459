//! Has coremltools judge the programs and weight files that we write, and the simulator's ops.

use std::path::Path;
use std::process::Command;
use std::{fs, iter};

use anetrain_mil::{Binary, Builder, Conv, DType, GeluMode, Op, Reduce, Slice, Unary, Var, WeightWriter};
use anyhow::{Result, ensure};
use serde_json::{Map, json};

use crate::tools;

/// The flags of each plan whose programs are rebuilt.
const PLANS: &[&str] = &["--model tiny", "--model tiny --rung matmul"];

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
        for (index, flags) in PLANS.iter().enumerate() {
            emit(&binary, flags, &programs.join(format!("plan-{index}")))?;
        }
        write_sampler(&programs.join("sampler"))?;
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

fn emit(binary: &Path, flags: &str, folder: &Path) -> Result<()> {
    let mut plan = Command::new(binary);
    tools::output(
        plan.current_dir(tools::root()).arg("plan").args(flags.split(' ')).arg("--emit").arg(folder),
    )?;
    let is_program = |entry: &fs::DirEntry| entry.path().extension().is_some_and(|it| it == "mil");
    let count = fs::read_dir(folder)?.flatten().filter(is_program).count();
    ensure!(count > 0, "`plan {flags}` wrote no program");
    println!("{count:3} programs from plan {flags}");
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
