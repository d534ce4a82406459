//! Prints the syntax tree as MIL text, one statement a line, with floats in exact hexadecimal.

use std::fmt::{self, Display, Formatter, Write};

use crate::{
    Attribute, AttributeValue, Binding, Block, Data, Form, Literal, Operand, Program, Statement, Type,
};

/// The line of the function in a printed program that has attributes.
pub(crate) const FUNCTION_LINE: usize = 4;

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Printer { out: f, bare_scalars: self.version != "1.0" }.program(self)
    }
}

impl Display for Literal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Printer { out: f, bare_scalars: true }.literal(self)
    }
}

struct Printer<'a> {
    out: &'a mut dyn Write,
    /// `program(1.0)` writes the type `bool` as `tensor<bool, []>`.
    bare_scalars: bool,
}

impl Printer<'_> {
    fn program(&mut self, program: &Program) -> fmt::Result {
        writeln!(self.out, "program({})", program.version)?;
        if !program.attributes.is_empty() {
            self.attributes(&program.attributes)?;
            writeln!(self.out)?;
        }
        writeln!(self.out, "{{")?;
        for function in &program.functions {
            write!(self.out, "    func {}<{}>", function.name, function.opset)?;
            self.block(&function.body, &function.attributes, 1)?;
            writeln!(self.out, ";")?;
        }
        writeln!(self.out, "}}")
    }

    fn block(&mut self, block: &Block, attributes: &[Attribute], depth: usize) -> fmt::Result {
        self.enclosed(["(", ")"], &block.inputs, Self::binding)?;
        self.attributes(attributes)?;
        writeln!(self.out, " {{")?;
        for statement in &block.statements {
            self.statement(statement, depth + 1)?;
        }
        self.indent(depth)?;
        self.enclosed(["} -> (", ")"], &block.outputs, |p, (name, _)| p.out.write_str(name))
    }

    fn statement(&mut self, statement: &Statement, depth: usize) -> fmt::Result {
        self.indent(depth)?;
        if !statement.results.is_empty() {
            self.enclosed(["", " = "], &statement.results, Self::binding)?;
        }
        self.out.write_str(&statement.op)?;
        if let Some(opset) = &statement.opset {
            write!(self.out, "<{opset}>")?;
        }
        self.enclosed(["(", ")"], &statement.arguments, |p, argument| {
            write!(p.out, "{} = ", argument.key)?;
            let marks = if argument.is_list { ["(", ")"] } else { ["", ""] };
            p.enclosed(marks, &argument.values, |p, operand| match operand {
                Operand::Name(name) => p.out.write_str(name),
                Operand::Literal(literal) => p.literal(literal),
            })
        })?;
        self.attributes(&statement.attributes)?;
        for (name, block) in &statement.blocks {
            writeln!(self.out)?;
            self.indent(depth + 1)?;
            self.out.write_str(name)?;
            self.block(block, &[], depth + 1)?;
        }
        writeln!(self.out, ";")
    }

    fn attributes(&mut self, attributes: &[Attribute]) -> fmt::Result {
        if attributes.is_empty() {
            return Ok(());
        }
        self.enclosed(["[", "]"], attributes, |p, attribute| {
            write!(p.out, "{} = ", attribute.key)?;
            match &attribute.value {
                AttributeValue::Literal(literal) => p.literal(literal),
                AttributeValue::Text(text) => p.out.write_str(text),
            }
        })
    }

    fn binding(&mut self, binding: &Binding) -> fmt::Result {
        self.ty(&binding.ty)?;
        write!(self.out, " {}", binding.name)
    }

    fn ty(&mut self, ty: &Type) -> fmt::Result {
        if !self.bare_scalars && ty.shape.is_empty() && ty.form == Form::Tensor {
            return write!(self.out, "tensor<{}, []>", ty.dtype);
        }
        write!(self.out, "{ty}")
    }

    fn literal(&mut self, literal: &Literal) -> fmt::Result {
        self.ty(&literal.ty)?;
        self.out.write_char('(')?;
        let shape = &literal.ty.shape;
        match &literal.data {
            Data::Float(values) => self.nested(shape, values, |p, value| p.float(*value))?,
            Data::Int(values) => self.nested(shape, values, |p, value| write!(p.out, "{value}"))?,
            Data::Bool(values) => self.nested(shape, values, |p, value| write!(p.out, "{value}"))?,
            Data::String(values) => self.nested(shape, values, |p, value| p.string(value))?,
            Data::File { path, offset } => {
                self.out.write_str("BLOBFILE(path = ")?;
                self.literal(&Literal::string(path))?;
                self.out.write_str(", offset = ")?;
                self.ty(&Type::scalar(crate::DType::Uint64))?;
                write!(self.out, "({offset}))")?;
            }
        }
        self.out.write_char(')')
    }

    /// Writes row-major `values` with one level of brackets for each axis.
    fn nested<T>(
        &mut self,
        shape: &[usize],
        values: &[T],
        element: fn(&mut Self, &T) -> fmt::Result,
    ) -> fmt::Result {
        match shape {
            [] => self.enclosed(["", ""], values, element),
            [_, ..] if values.is_empty() => self.out.write_str("[]"),
            [rows, inner @ ..] => {
                let rows = values.chunks((values.len() / (*rows).max(1)).max(1));
                self.enclosed(["[", "]"], rows, |p, row| p.nested(inner, row, element))
            }
        }
    }

    fn string(&mut self, text: &str) -> fmt::Result {
        write!(self.out, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    }

    /// As C's `%a` writes it, which is what Apple's compiler emits.
    fn float(&mut self, value: f64) -> fmt::Result {
        if value.is_nan() {
            return self.out.write_str("nan");
        }
        let sign = if value.is_sign_negative() { "-" } else { "" };
        if value.is_infinite() {
            return write!(self.out, "{sign}inf");
        }
        let biased = (value.abs().to_bits() >> 52) as i32;
        let exponent = if value == 0.0 { 0 } else { biased.max(1) - 1023 };
        let digits = format!("{:013x}", value.to_bits() & ((1 << 52) - 1));
        let digits = digits.trim_end_matches('0');
        let point = if digits.is_empty() { "" } else { "." };
        write!(self.out, "{sign}0x{}{point}{digits}p{exponent:+}", biased.min(1))
    }

    fn enclosed<T>(
        &mut self,
        [open, close]: [&str; 2],
        items: impl IntoIterator<Item = T>,
        mut each: impl FnMut(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        self.out.write_str(open)?;
        for (index, item) in items.into_iter().enumerate() {
            self.out.write_str(if index == 0 { "" } else { ", " })?;
            each(self, item)?;
        }
        self.out.write_str(close)
    }

    fn indent(&mut self, depth: usize) -> fmt::Result {
        self.out.write_str(&"    ".repeat(depth))
    }
}
