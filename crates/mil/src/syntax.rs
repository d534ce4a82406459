//! The syntax tree of MIL text. It holds any op under any name; [`crate::Typed`] gives them meaning.

use serde::Serialize;

use crate::{DType, Type};

/// A place in the text. All spans compare equal, so that two trees are equal when they say the same.
#[derive(Clone, Copy, Debug, Default, Eq, Serialize)]
pub struct Span {
    /// The line, from 1.
    pub line: usize,
    /// The character in that line, from 1.
    pub column: usize,
    /// The length in characters.
    pub length: usize,
}

impl PartialEq for Span {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Text that is not valid MIL: a fault of syntax, names or types.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {}: {message}", span.line)]
#[non_exhaustive]
pub struct Error {
    /// Where it is.
    pub span: Span,
    /// What is wrong.
    pub message: String,
}

impl Error {
    pub(crate) fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }
}

/// A whole MIL text. `Display` prints it.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The version in the header, such as `1.3`.
    pub version: String,
    /// The bracketed attributes after the header, such as `buildInfo`.
    pub attributes: Vec<Attribute>,
    /// One function for each procedure.
    pub functions: Vec<Function>,
}

impl Program {
    /// The function of this name.
    pub fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }

    /// The function named `main`, or else the first.
    pub fn main(&self) -> Option<&Function> {
        self.function("main").or(self.functions.first())
    }
}

/// `func name<opset>(inputs) { statements } -> (outputs);`
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    /// Its name.
    pub name: String,
    /// The op set, such as `ios18`.
    pub opset: String,
    /// The bracketed attributes after the parameters.
    pub attributes: Vec<Attribute>,
    /// Its parameters, statements and results.
    pub body: Block,
    /// Where its name is.
    pub span: Span,
}

/// The body of a function, or a branch or loop body of a control-flow op.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block {
    /// The parameters, in the order written.
    pub inputs: Vec<Binding>,
    /// The statements, in single-assignment order.
    pub statements: Vec<Statement>,
    /// The names of the results, in the order written.
    pub outputs: Vec<(String, Span)>,
}

/// A name with its declared type.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    /// The name.
    pub name: String,
    /// The type.
    pub ty: Type,
    /// Where the name is.
    pub span: Span,
}

/// `type name = op(key = value, ..)[key = value, ..];`
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// What it defines: one value, or several for an op such as `split`.
    pub results: Vec<Binding>,
    /// The name of the op.
    pub op: String,
    /// The op set, if the op names its own.
    pub opset: Option<String>,
    /// What stands in parentheses.
    pub arguments: Vec<Argument>,
    /// What stands in brackets.
    pub attributes: Vec<Attribute>,
    /// The blocks of a control-flow op, with their names, which may be empty.
    pub blocks: Vec<(String, Block)>,
    /// Where the op's name is.
    pub span: Span,
}

impl Statement {
    /// The argument with this key.
    pub fn argument(&self, key: &str) -> Option<&Argument> {
        self.arguments.iter().find(|argument| argument.key == key)
    }

    /// Every name that its arguments use.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().flat_map(|argument| &argument.values).filter_map(Operand::name)
    }

    /// The attribute with this key, if it is a literal.
    pub fn attribute(&self, key: &str) -> Option<&Literal> {
        match &self.attributes.iter().find(|attribute| attribute.key == key)?.value {
            AttributeValue::Literal(literal) => Some(literal),
            AttributeValue::Text(_) => None,
        }
    }
}

/// `key = value` or `key = (value, ..)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    /// The parameter's name.
    pub key: String,
    /// The values; exactly one unless `is_list`.
    pub values: Vec<Operand>,
    /// Whether the values stand in parentheses.
    pub is_list: bool,
    /// Where the key is.
    pub span: Span,
}

/// One value of an [`Argument`].
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// A parameter or an earlier result.
    Name(String),
    /// A constant written in place.
    Literal(Literal),
}

impl Operand {
    /// The name, unless it is a literal.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Literal(_) => None,
        }
    }
}

/// `key = value` in brackets.
#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    /// Its name.
    pub key: String,
    /// Its value.
    pub value: AttributeValue,
    /// Where the key is.
    pub span: Span,
}

/// The value of an [`Attribute`].
#[derive(Clone, Debug, PartialEq)]
pub enum AttributeValue {
    /// A scalar or tensor.
    Literal(Literal),
    /// A `dict`, `tuple` or `list`, as written. These carry metadata only.
    Text(String),
}

/// A constant with its type.
#[derive(Clone, Debug, PartialEq)]
pub struct Literal {
    /// Its type.
    pub ty: Type,
    /// Its elements, row-major.
    pub data: Data,
}

/// The elements of a [`Literal`].
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    /// Floats, already rounded to the literal's type.
    Float(Vec<f64>),
    /// Integers.
    Int(Vec<i64>),
    /// Booleans.
    Bool(Vec<bool>),
    /// Strings.
    String(Vec<String>),
    /// `BLOBFILE(path = .., offset = ..)`: a record of a weight file.
    File {
        /// The path as written, such as `@model_path/weights/weight.bin`.
        path: String,
        /// The position of the record, not of its payload.
        offset: u64,
    },
}

impl Literal {
    /// A tensor of a floating-point type; the values are rounded to it.
    pub fn floats(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let data = Data::Float(values.into_iter().map(|value| dtype.round(value)).collect());
        Self { ty: Type::tensor(dtype, shape), data }
    }

    /// A tensor of an integer type.
    pub fn ints(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        Self { ty: Type::tensor(dtype, shape), data: Data::Int(values.into_iter().collect()) }
    }

    /// A `bool` scalar.
    pub fn bool(value: bool) -> Self {
        Self { ty: Type::scalar(DType::Bool), data: Data::Bool(vec![value]) }
    }

    /// A `string` scalar.
    pub fn string(value: &str) -> Self {
        Self { ty: Type::scalar(DType::String), data: Data::String(vec![value.to_owned()]) }
    }

    /// The elements as numbers, unless they are strings or lie in a file.
    pub fn numbers(&self) -> Option<Vec<f32>> {
        match &self.data {
            Data::Float(values) => Some(values.iter().map(|&value| value as f32).collect()),
            Data::Int(values) => Some(values.iter().map(|&value| value as f32).collect()),
            Data::Bool(values) => Some(values.iter().map(|&value| f32::from(value)).collect()),
            Data::String(_) | Data::File { .. } => None,
        }
    }
}
