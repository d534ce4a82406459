//! The dialects that the parser takes, and its limits.

use anetrain_mil::{Chip, DType, Data, Form, Op, Program, Type, Typed, check, limits};

use crate::common::{BY_HAND, COMPILED_1_0, COMPILED_1_3, FIXTURES, MANY_OPS, expand, parse};

fn typed(text: &str, function: &str) -> Typed {
    Typed::new(parse(text).function(function).unwrap()).unwrap()
}

fn op_names(typed: &Typed) -> Vec<&str> {
    typed.steps.iter().map(|step| step.name.as_str()).collect()
}

#[test]
fn the_old_dialect_of_the_compiler() {
    let main = typed(COMPILED_1_0, "main");
    assert_eq!(op_names(&main), ["cast", "conv", "relu", "cast"]);
    assert!(matches!(&main.steps[1].op, Op::Conv(conv) if conv.pad == [(0, 0), (1, 1)]));
    let weight = main[main.steps[1].operands[1]].constant.as_ref().unwrap();
    assert_eq!(weight.data, Data::Float(vec![0.25, 0.5, 0.25, -0.75, 0.0, 1365.0 / 4096.0]));
    assert_eq!(check(&parse(COMPILED_1_0), Chip::M1), []);
}

#[test]
fn state_flexible_shapes_and_control_flow() {
    let program = parse(COMPILED_1_3);
    let [remember, embed, choose] = program.functions.as_slice() else { panic!("three functions") };
    assert_eq!(remember.body.inputs[0].ty.form, Form::State);
    assert_eq!(
        (remember.body.statements[2].op.as_str(), remember.body.statements[2].results.len()),
        ("write_state", 0)
    );
    assert_eq!(embed.body.inputs[0].ty.shape, [1, Type::DYNAMIC]);
    assert_eq!(embed.attributes.len(), 2);
    assert_eq!(choose.body.statements[1].blocks[1].1.statements[0].op, "tanh");
    assert_eq!(program.weight_paths(), ["@model_path/weights/weight.bin"]);
    assert_eq!(program.main().unwrap().name, "remember");
}

#[test]
fn text_formatted_by_hand() {
    assert_eq!(op_names(&typed(BY_HAND, "project")), ["dequantize", "matmul", "add"]);
    let main = typed(BY_HAND, "main");
    assert!(
        matches!(&main[main.inputs[0]].ty.form, Form::Buffer { strides, .. } if strides == &[512, 512, 64, 1])
    );
    assert!(matches!(&main.steps[2].op, Op::Slice(half) if half.begin == [0, 0, 4, 0]));
    assert_eq!(main.steps[2].span.line, 16);
    assert_eq!(parse(BY_HAND).main().unwrap().name, "main");
}

#[test]
fn bounds_and_padding_are_worked_out() {
    let main = typed(MANY_OPS, "main");
    let op = |name| &main.steps.iter().find(|step| step.name == name).unwrap().op;
    assert!(matches!(op("conv"), Op::Conv(conv) if conv.pad == [(0, 0), (2, 2)]));
    assert!(
        matches!(op("slice_by_index"), Op::Slice(it) if it.begin == [0, 0, 1, 11] && it.size == [1, 2, 2, 4])
    );
    assert_eq!(op("reshape"), &Op::Reshape(vec![6, 2]));
}

#[test]
fn the_sizes_of_a_split_may_lie_in_the_weight_file() {
    let split = |second| {
        let sizes = "split_sizes=tensor<int32, [2]>(@w:64@)";
        parse(&expand(&format!("H[8] x; H[3] a, H[{second}] b = split(axis=int32(0), {sizes}, x=x); a, b")))
    };
    let steps = Typed::new(&split(5).functions[0]).unwrap().steps;
    assert!(matches!(&steps[1].op, Op::Slice(part) if part.begin == [3] && part.size == [5]));
    assert!(Typed::new(&split(6).functions[0]).unwrap_err().message.contains("do not add up to 8"));
}

#[test]
fn printing_keeps_the_compilers_spelling() {
    let lines = |text: &str| text.lines().map(|line| line.trim().to_owned()).collect::<Vec<_>>();
    assert_eq!(lines(&parse(COMPILED_1_0).to_string()), lines(COMPILED_1_0));
    for text in FIXTURES {
        assert_eq!(parse(&parse(text).to_string()), parse(text));
    }
}

#[test]
fn files_as_editors_save_them() {
    let line_of_last = |program: &Program| program.main().unwrap().body.outputs[0].1.line;
    for text in FIXTURES {
        let saved = [
            format!("\u{feff}{text}"),
            text.replace('\n', "\r\n"),
            text.replace('\n', "\r"),
            text.replace('\n', " \t\n").replace("    ", "\t"),
            text.replace("    ", "\u{a0}\u{a0}"),
            text.trim_end().to_owned(),
            format!("{text}\n\n\0"),
        ];
        for variant in saved.map(|text| parse(&text)) {
            assert_eq!((line_of_last(&variant), variant), (line_of_last(&parse(text)), parse(text)));
        }
    }
}

fn value(dtype: DType, word: &str) -> f64 {
    let program = parse(&expand(&format!("; {dtype} y = const()[val={dtype}({word})]; y")));
    let Data::Float(values) = &program.functions[0].body.statements[0].attribute("val").unwrap().data else {
        panic!("floats")
    };
    values[0]
}

#[test]
fn floats_in_every_spelling() {
    let cases = [
        ("3", 3.0),
        ("+.5", 0.5),
        ("-2.", -2.0),
        ("1.5E+2", 150.0),
        ("0x1.8p+1", 3.0),
        ("-0X1.FFCP15", -65504.0),
        ("0x10", 16.0),
        ("0x0.004p-14", 2f64.powi(-24)),
        ("1e-9", 0.0),
        ("65520", f64::INFINITY),
        ("-inf", f64::NEG_INFINITY),
        // Ties go to even, and what is a tie only after rounding to fp32 is none.
        ("2049", 2048.0),
        ("2051", 2052.0),
        ("2049.00001", 2050.0),
    ];
    for (word, expected) in cases {
        assert_eq!(value(DType::Fp16, word), expected, "{word}");
    }
    assert!(value(DType::Fp16, "nan").is_nan());
    assert_eq!(value(DType::Fp32, "0.1"), f64::from(0.1f32));
    assert_eq!(value(DType::Fp64, "0x0.0000000000001p-1022"), f64::from_bits(1));
}

#[test]
fn rounding_to_fp16_agrees_with_the_half_crate() {
    for bits in (0..=u32::MAX).step_by(4099).chain((0..1 << 19).map(|high| high << 13 | 1 << 12).step_by(7)) {
        let value = f32::from_bits(bits);
        if !value.is_nan() {
            assert_eq!(DType::Fp16.round(value.into()), half::f16::from_f32(value).to_f64(), "{value:e}");
        }
    }
}

#[track_caller]
fn assert_refused(text: &str, message: &str) {
    let error = text.parse::<Program>().map(drop).unwrap_err();
    assert!(error.message.contains(message), "{error}");
}

#[test]
fn each_limit_is_met_and_then_refused() {
    let name = |bytes| expand(&format!("T {}; y", "a".repeat(bytes)));
    parse(&name(limits::WORD_BYTES));
    assert_refused(&name(limits::WORD_BYTES + 1), "at most 512 bytes");

    let string = |bytes| expand(&format!("; f()[a=string(\"{}\")]; y", "a".repeat(bytes)));
    parse(&string(limits::STRING_BYTES));
    assert_refused(&string(limits::STRING_BYTES + 1), "a string is at most");

    let rank = |axes| expand(&format!("H[{}] x; y", vec!["1"; axes].join(",")));
    parse(&rank(limits::RANK));
    assert_refused(&rank(limits::RANK + 1), "at most 16 axes");

    let extent = |length| expand(&format!("H[{length}] x; y"));
    parse(&extent(limits::EXTENT));
    assert_refused(&extent(limits::EXTENT + 1), "an extent from 0 to");

    let nested = |depth| {
        format!(
            "program(1.3) {{ func f<a>() {{ {} {} }} -> (); }}",
            "f() () {".repeat(depth),
            "} -> ();".repeat(depth)
        )
    };
    parse(&nested(limits::BLOCK_DEPTH));
    assert_refused(&nested(limits::BLOCK_DEPTH + 1), "nest at most 32 deep");
    assert_refused(&nested(100_000), "nest at most 32 deep");

    assert_refused(&" ".repeat(limits::TEXT_BYTES + 1), "at most 64 MiB");
}

#[test]
fn a_short_text_cannot_claim_much_memory() {
    assert_refused(&expand("; f(a=H[2000000000,2000000000]([1])); y"), "do not have the shape");
    assert_refused(&expand("; f(a=tensor<string, [2000000000]>([])); y"), "at most 2000000 names");
    assert_refused(&expand(&format!("; f(a=H[1]({})); y", "[".repeat(100_000))), "expected a number");
    assert_refused(
        &format!("program(1.3) [a = dict{}", "<".repeat(limits::ITEMS + 1)),
        "at most 2000000 names",
    );
}
