//! What a user reads when the text is wrong.

use anetrain_mil::{Diagnostic, Program, check_all_chips};
use insta::assert_snapshot;

use crate::common::{COMPILED_1_3, expand};

/// Each error, with its place and the text there.
fn errors(text: &str) -> String {
    let found = text.parse::<Program>().map_or_else(|error| vec![error.into()], |it| check_all_chips(&it));
    let show = |found: &Diagnostic| {
        let line = text.lines().nth(found.span.line - 1).unwrap_or_default();
        let marked: String = line.chars().skip(found.span.column - 1).take(found.span.length).collect();
        format!("<{marked}> {found}\n")
    };
    found.iter().filter(|found| found.is_error()).map(show).collect()
}

fn errors_of_each(statements: &[&str]) -> String {
    statements.iter().map(|statement| errors(&expand(&format!("T x; {statement}; y")))).collect()
}

#[test]
fn faults_of_syntax() {
    let whole =
        ["", "{}", "program(1.3) {}", "program(one) {", "program(1.3) /* {", "program(1.3) { func main() {"];
    let missing_semicolon = expand("T x; T y = relu(x=x); y").replace("x);", "x)");
    let texts = whole.into_iter().chain([missing_semicolon.as_str()]).map(errors).collect::<String>();
    let statements = errors_of_each(&[
        "T y = relu(x)",
        "y = relu(x=x)",
        "tensor<float16, [1]> y = relu(x=x)",
        "H[-1] y = relu(x=x)",
        "T y = mul(x=x, y=0.5)",
        "T y = mul(x=x, y=fp16(0.5f))",
        "T y = mul(x=x, y=H[2]([1, 2, 3]))",
        "T y = mul(x=x, y=H[2,2]([[1, 2, 3], [4]]))",
        "T y = mul(x=x, y=int8(128))",
        "T y = mul(x=x y=x)",
        "T y = relu(x=x)[name=\"y\"]",
        "T y = relu(x=x)[name=string(\"y)]",
        "T y = relu(x=x)[name=string(“y”)]",
        "T y = add(x=x, y=T (BLOBFILE(path=string(\"w\"))))",
    ]);
    assert_snapshot!(texts + &statements);
}

#[test]
fn faults_of_names_and_types() {
    let statements = errors_of_each(&[
        "T y = relu(x=z)",
        "T z = relu(x=x)",
        "T y = relu(x=x); T y = tanh(x=x)",
        "T y = rellu(x=x)",
        "T y = relu(input=x)",
        "T y = relu(x=x, alpha=x)",
        "T y = relu(x=x, x=x)",
        "T y = matmul(transpose_x=true, x=x, y=x)",
        "H[1,1,64,32] y = relu(x=x)",
        "T y = add(x=x, y=fp32(1))",
        "T y = add(x=x, y=H[2]([1, 2]))",
        "T y = matmul(x=x, y=H[32,64](@w:64@))",
        "T y = reshape(shape=I[1,1,64,65], x=x)",
        "T y = transpose(perm=I[0,1,2,2], x=x)",
        "T y = softmax(axis=int32(4), x=x)",
        "T y = slice_by_size(begin=I[0,0,1,0], size=I[1,1,64,64], x=x)",
        "T y = conv(PLAIN, weight=H[1,2,1,1](@w:64@), x=x)",
        "T y = gelu(mode=string(\"FAST\"), x=x)",
        "T y = const()[name=string(\"y\")]",
    ]);
    assert_snapshot!(statements);
}

#[test]
fn what_only_core_ml_can_run() {
    assert_snapshot!(errors(COMPILED_1_3));
}
