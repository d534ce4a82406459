//! Fixtures, a shorthand for MIL, and seeded property tests.

use anetrain_mil::Program;
use proptest::test_runner::{Config, RngSeed};

/// The fixtures are model-written, in the dialects of Apple's compiler and of projects that format their own text.
pub const COMPILED_1_0: &str = include_str!("../fixtures/compiled-1.0.mil");
pub const COMPILED_1_3: &str = include_str!("../fixtures/compiled-1.3.mil");
pub const BY_HAND: &str = include_str!("../fixtures/by-hand.mil");
pub const MANY_OPS: &str = include_str!("../fixtures/many-ops.mil");
pub const FIXTURES: [&str; 4] = [COMPILED_1_0, COMPILED_1_3, BY_HAND, MANY_OPS];

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[track_caller]
pub fn parse(text: &str) -> Program {
    text.parse().unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

/// Expands `inputs; statement; ..; outputs` to a program with the inputs on line 1, each statement on a line of
/// its own and the outputs on the last. `T` is a 64 × 64 fp16 type, `H[..]` any fp16 type, `I[..]` a vector of
/// int32, `@path:offset@` a place in a weight file, and `PLAIN` the attributes of a plain convolution.
pub fn expand(short: &str) -> String {
    let mut text = short.replace("T ", "H[1,1,64,64] ").replace(
        "PLAIN",
        "dilations=I[1,1], groups=int32(1), pad=I[0,0,0,0], pad_type=string(\"valid\"), strides=I[1,1]",
    );
    let mut replace = |open: &str, close: char, with: &dyn Fn(&str) -> String| {
        while let Some((before, rest)) = text.split_once(open) {
            let (inside, after) = rest.split_once(close).unwrap();
            text = format!("{before}{}{after}", with(inside));
        }
    };
    replace("H[", ']', &|shape| format!("tensor<fp16, [{shape}]>"));
    replace("I[", ']', &|list| format!("tensor<int32, [{}]>([{list}])", list.split(',').count()));
    replace("@", '@', &|place| {
        let (path, offset) = place.split_once(':').unwrap();
        format!("BLOBFILE(path=string(\"{path}\"), offset=uint64({offset}))")
    });
    let parts: Vec<_> = text.split(';').map(str::trim).collect();
    let [inputs, statements @ .., outputs] = parts.as_slice() else { panic!("no outputs in {short}") };
    let statements: String = statements.iter().map(|statement| format!("{statement};\n")).collect();
    format!("program(1.3) {{ func main<ios18>({inputs}) {{\n{statements}}} -> ({outputs}); }}\n")
}
