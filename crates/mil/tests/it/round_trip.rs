//! Printing and parsing undo each other, for any tree and for any graph of the builder.

use anetrain_mil::{
    Argument, Attribute, AttributeValue, Binary, Binding, Block, Builder, Conv, DType, Data, Form, Function,
    GeluMode, Literal, Op, Operand, Program, Reduce, Slice, Span, Statement, Type, Typed, Unary, Var,
};
use proptest::{collection::vec, option, prelude::*, sample::select};

use crate::common::{parse, seeded};

/// Identifiers, among them words that have a meaning elsewhere in the grammar.
fn name() -> impl Strategy<Value = String> + Clone {
    let words = [
        "x", "_", "t10", "a_b@c", "state", "tensor", "fp16", "func", "list", "dict", "BLOBFILE", "inf",
        "true",
    ];
    select(words.to_vec()).prop_map(str::to_owned)
}

fn text() -> impl Strategy<Value = String> {
    vec(prop_oneof![select(&['"', '\\', '\n', '\r', '\t', 'n', '/', '*'][..]), any::<char>()], 0..6)
        .prop_map(String::from_iter)
}

fn ty() -> impl Strategy<Value = Type> {
    let extents = || vec(prop_oneof![0..70usize, Just(Type::DYNAMIC)], 0..5);
    let form = prop_oneof![
        4 => Just(Form::Tensor),
        1 => Just(Form::State),
        1 => (0..9usize).prop_map(Form::List),
        1 => (extents(), extents()).prop_map(|(strides, interleave)| Form::Buffer { strides, interleave }),
    ];
    (select(DType::ALL), extents(), form).prop_map(|(dtype, shape, form)| Type { dtype, shape, form })
}

fn literal() -> BoxedStrategy<Literal> {
    let of_type = |(dtype, shape): (DType, Vec<usize>)| {
        let ty = Type::tensor(dtype, &shape);
        let count = ty.elements();
        let float =
            prop_oneof![any::<f64>(), -7e4..7e4, -1e-4..1e-4].prop_map(move |value| dtype.round(value));
        let inline = match (dtype, dtype.int_range()) {
            (DType::Bool, _) => vec(any::<bool>(), count).prop_map(Data::Bool).boxed(),
            (DType::String, _) => vec(text(), count).prop_map(Data::String).boxed(),
            (_, Some((least, most))) => vec(least..=most, count).prop_map(Data::Int).boxed(),
            (_, None) => vec(float, count).prop_map(Data::Float).boxed(),
        };
        let file = (text(), 0..1u64 << 63).prop_map(|(path, offset)| Data::File { path, offset });
        prop_oneof![5 => inline, 1 => file].prop_map(move |data| Literal { ty: ty.clone(), data })
    };
    (select(DType::ALL), vec(0..4usize, 0..4)).prop_flat_map(of_type).boxed()
}

fn attributes() -> impl Strategy<Value = Vec<Attribute>> {
    let metadata = AttributeValue::Text(r#"dict<string, string>({{"a", "})"}})"#.to_owned());
    let value = prop_oneof![4 => literal().prop_map(AttributeValue::Literal), 1 => Just(metadata)];
    vec((name(), value).prop_map(|(key, value)| Attribute { key, value, span: Span::default() }), 0..3)
}

fn bindings() -> impl Strategy<Value = Vec<Binding>> {
    vec((name(), ty()).prop_map(|(name, ty)| Binding { name, ty, span: Span::default() }), 0..3)
}

fn block(depth: usize) -> BoxedStrategy<Block> {
    let span = Span::default();
    let operand = prop_oneof![name().prop_map(Operand::Name), literal().prop_map(Operand::Literal)];
    let argument = (name(), vec(operand, 0..3), any::<bool>()).prop_map(move |(key, values, is_list)| {
        Argument { key, is_list: is_list || values.len() != 1, values, span }
    });
    let blocks = match depth {
        0 => Just(Vec::new()).boxed(),
        _ => vec((prop_oneof![Just(String::new()), name()], block(depth - 1)), 0..2).boxed(),
    };
    let op = select(&["add", "const", "write_state", "cond"][..]).prop_map(str::to_owned);
    let statement = (bindings(), op, option::of(name()), vec(argument, 0..3), attributes(), blocks).prop_map(
        move |(results, op, opset, arguments, attributes, blocks)| Statement {
            results,
            op,
            opset,
            arguments,
            attributes,
            blocks,
            span,
        },
    );
    let outputs = vec(name().prop_map(move |name| (name, span)), 0..3);
    (bindings(), vec(statement, 0..4), outputs)
        .prop_map(|(inputs, statements, outputs)| Block { inputs, statements, outputs })
        .boxed()
}

fn program() -> impl Strategy<Value = Program> {
    let function = (name(), name(), attributes(), block(1)).prop_map(|(name, opset, attributes, body)| {
        Function { name, opset, attributes, body, span: Span::default() }
    });
    (select(&["1.0", "1.3"][..]), attributes(), vec(function, 1..3)).prop_map(
        |(version, attributes, functions)| Program { version: version.to_owned(), attributes, functions },
    )
}

/// An op that fits `x`, chosen by some random numbers, with its operands.
fn step(b: &Builder, x: Var, [kind, m, n]: [usize; 3]) -> (Op, Vec<Var>) {
    let (shape, axis, flag) = (b.shape(x), m % 4, n % 2 == 0);
    let with = |value: usize, others: usize| -> Vec<_> {
        (0..4).map(|at| if at == axis { value } else { others }).collect()
    };
    let weight = |shape: &[usize]| b.file_constant(DType::Fp16, shape, 64);
    let unary = Unary::ALL[m % Unary::ALL.len()];
    let op = match kind {
        0 if unary != Unary::LogicalNot => Op::Unary(unary),
        1 => return (Op::Binary(Binary::ALL[m % 7]), vec![x, if flag { x } else { b.scalar(n as f32) }]),
        2 => return (Op::Matmul { transpose_x: flag, transpose_y: !flag }, vec![x, x]),
        3 => return (Op::Concat { axis, interleave: flag }, vec![x, x]),
        4 => return (Op::Linear, vec![x, weight(&[3, shape[3]]), weight(&[3])]),
        5 => {
            let pad = vec![(m % 2, n % 3), (2, 2)];
            let conv =
                Conv { strides: vec![1 + m % 2, 1], dilations: vec![1, 1 + n % 2], pad, groups: shape[1] };
            return (Op::Conv(conv), vec![x, weight(&[shape[1], 1, 1, 3])]);
        }
        6 => Op::Reshape(vec![shape[3], 1, shape[0] * shape[1], shape[2]]),
        7 => Op::Transpose((0..4).map(|at| (at + m) % 4).collect()),
        8 => Op::Tile(with(2, 1)),
        9 => Op::Softmax { axis },
        10 => Op::Reduce { kind: Reduce::ALL[n % Reduce::ALL.len()], axes: vec![axis], keep_dims: true },
        11..=13 => {
            let (begin, stride) = (n % shape[axis], [1, 2, -1, -3][m / 4 % 4]);
            let room = if stride > 0 { shape[axis] - 1 - begin } else { begin };
            let mut slice = Slice::block(&with(begin, 0), &shape);
            (slice.size[axis], slice.stride[axis]) = (1 + room / isize::unsigned_abs(stride), stride);
            Op::Slice(slice)
        }
        14 => Op::Gelu(GeluMode::ALL[m % 3]),
        15 => Op::Clip { alpha: -0.5, beta: n as f32 },
        16 => Op::Log { epsilon: 0.125 },
        _ => Op::Rsqrt { epsilon: 0.25 },
    };
    (op, vec![x])
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_tree_survives_printing_and_parsing(program in program()) {
        prop_assert_eq!(parse(&program.to_string()), program);
    }

    #[test]
    fn the_text_of_a_graph_decodes_to_the_same_ops(choices in vec([0..18usize, 0..1000, 0..1000], 1..12)) {
        let b = Builder::new();
        let (mut x, mut built) = (b.input("x", DType::Fp16, &[2, 3, 5, 8]), Vec::new());
        for choice in choices {
            let (op, operands) = step(&b, x, choice);
            x = b.apply(op.clone(), &operands);
            built.push((op, b.ty(x)));
        }
        let program = b.finish(&[("y", x)]);
        let parsed = parse(&program.to_string());
        prop_assert_eq!(&parsed, &program);
        let typed = Typed::new(&parsed.functions[0]).unwrap();
        let decoded: Vec<_> = typed.steps.iter().map(|step| (step.op.clone(), typed[step.result].ty.clone())).collect();
        prop_assert_eq!(decoded, built);
        // Findings on a program that was never parsed must name the lines of its printed text.
        let lines = |it: &Program| it.functions[0].body.statements.iter().map(|it| it.span.line).collect::<Vec<_>>();
        prop_assert_eq!(lines(&program), lines(&parsed));
    }
}

#[test]
fn every_fp16_value_is_printed_exactly() {
    let values = (0..=u16::MAX).map(half::f16::from_bits).filter(|value| !value.is_nan()).map(f64::from);
    let values: Vec<_> = values.collect();
    let literal = Literal::floats(DType::Fp16, &[values.len()], values.clone());
    let program = parse(&format!("program(1.3) {{ func f<a>() {{ f()[val = {literal}]; }} -> (); }}"));
    let Data::Float(read) = &program.functions[0].body.statements[0].attribute("val").unwrap().data else {
        panic!("floats")
    };
    assert!(read.iter().map(|value| value.to_bits()).eq(values.iter().map(|value| value.to_bits())));
}
