//! The parts of Python that transformers shows to a template.

use std::fmt::Write;

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use serde_json::Value as Json;

const MAX_DEPTH: usize = 140;

/// The filter that charges fuel for all that a value holds, and refuses one that is nested too deeply.
pub(super) const WEIGHED: &str = "_weighed";

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    // To Jinja, whatever has a length and items is a sequence, and `None` is not iterable.
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter(WEIGHED, |state: &State, value: Value| {
        weight(state, &mut std::iter::once(value.clone()), 0).map(|_| value)
    });
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: &Value| {
        Err::<Value, _>(invalid(message.as_str().unwrap_or("it raised an exception")))
    });
}

/// The methods of Python's strings and lists: `pycompat`'s, and some that it lacks.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    prepay(state, value, name, args)?;
    let missing = || invalid("index: the value is not there");
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    match (value.as_str(), name, args.first().and_then(Value::as_str)) {
        (Some(text), "removeprefix", Some(part)) => Ok(text.strip_prefix(part).unwrap_or(text).into()),
        (Some(text), "removesuffix", Some(part)) => Ok(text.strip_suffix(part).unwrap_or(text).into()),
        (Some(text), "partition", Some(part)) => {
            Ok(triple(text.split_once(part).map_or([text, "", ""], |(a, b)| [a, part, b])))
        }
        (Some(text), "rpartition", Some(part)) => {
            Ok(triple(text.rsplit_once(part).map_or(["", "", text], |(a, b)| [a, part, b])))
        }
        (Some(text), "rsplit", Some(part)) => {
            let most =
                args.get(1).and_then(Value::as_usize).map_or(usize::MAX, |splits| splits.saturating_add(1));
            Ok(text.rsplitn(most, part).collect::<Vec<_>>().into_iter().rev().map(Value::from).collect())
        }
        (Some(text), "index", Some(part)) if args.len() == 1 => {
            Ok(text[..text.find(part).ok_or_else(missing)?].chars().count().into())
        }
        (None, "index", _) if value.kind() == ValueKind::Seq && args.len() == 1 => {
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            Ok(value.try_iter()?.position(|item| item == args[0]).ok_or_else(missing)?.into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Fuel is charged for a method's result once it exists. These can build far more than they are given, so they pay
/// first.
fn prepay(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<(), Error> {
    let Some(text) = value.as_str() else { return Ok(()) };
    let fuel = match (name, args.first().and_then(Value::as_str)) {
        ("split" | "rsplit", Some(part)) => text.matches(part).count(),
        ("split" | "splitlines", _) => text.matches(char::is_whitespace).count(),
        ("join", _) => weight(state, &mut args.iter().cloned(), 0)?,
        ("format", _) => {
            let fields =
                text.split('{').skip(1).map(|field| field.split_once('}').map_or(field, |(field, _)| field));
            let widths = fields
                .flat_map(|field| field.split(|c: char| !c.is_ascii_digit()))
                .filter_map(|n| n.parse().ok());
            let arguments =
                weight(state, &mut args.iter().cloned(), 0)?.saturating_mul(text.matches('{').count());
            widths.fold(arguments, |fuel, width: usize| fuel.saturating_add(width / 64))
        }
        _ => 0,
    };
    state.consume_fuel(fuel as u64)
}

/// The fuel to write these values out.
fn weight(state: &State, values: &mut dyn Iterator<Item = Value>, depth: usize) -> Result<usize, Error> {
    if depth > MAX_DEPTH {
        return Err(invalid("a value is nested too deeply"));
    }
    values
        .map(|value| {
            state.consume_fuel(1)?;
            match value.kind() {
                ValueKind::Seq | ValueKind::Iterable => weight(state, &mut value.try_iter()?, depth + 1),
                ValueKind::Map => {
                    let mut entries =
                        value.try_iter()?.flat_map(|key| [value.get_item(&key).unwrap_or_default(), key]);
                    weight(state, &mut entries, depth + 1)
                }
                _ => Ok(1 + value.as_str().map_or(0, str::len) / 64),
            }
        })
        .sum()
}

pub(super) fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}

pub(super) fn to_jinja(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => match number.as_i128() {
            Some(integer) => i64::try_from(integer).map_or(Value::from(integer), Value::from),
            None => Value::from(number.as_f64()),
        },
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(to_jinja).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), to_jinja(value))))
        }
    }
}

pub(super) fn strftime(seconds: i64, format: &str) -> Result<String, Error> {
    let time = chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default();
    let mut text = String::new();
    write!(text, "{}", time.format(format)).map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}

/// `json.dumps`, with `ensure_ascii` off unless asked for. Jinja's own filter would escape HTML and sort keys.
fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none()).map(|indent| {
        indent.as_str().map_or_else(|| " ".repeat(indent.as_usize().unwrap_or(0).min(64)), str::to_owned)
    });
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut dump =
        Dump { state, paid_bytes: 0, text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    dump.value(value, 0)?;
    Ok(dump.text)
}

struct Dump<'a> {
    state: &'a State<'a, 'a>,
    /// How much of `text` has been charged to the template's fuel.
    paid_bytes: usize,
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Dump<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("tojson: the value is nested too deeply"));
        }
        self.pay(0)?;
        match value.kind() {
            ValueKind::None => self.text.push_str("null"),
            ValueKind::Bool => self.text.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.text.push_str(&value.to_string()),
            ValueKind::Number => self.text.push_str(&float_repr(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            kind => return Err(invalid(format!("tojson: a value of type {kind} is not JSON"))),
        }
        Ok(())
    }

    /// A list that holds itself twice over, 40 times, is small until it is written out.
    fn pay(&mut self, coming_bytes: usize) -> Result<(), Error> {
        let bytes = self.text.len() - std::mem::replace(&mut self.paid_bytes, self.text.len()) + coming_bytes;
        self.state.consume_fuel(1 + bytes as u64 / 16)
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::new();
        for item in value.try_iter()? {
            self.pay(0)?;
            items.push(item);
        }
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (at, item) in items.iter().enumerate() {
            if at > 0 {
                self.text.push_str(&self.comma);
            }
            self.new_line(depth + 1)?;
            if is_map {
                if matches!(item.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
                    return Err(invalid("tojson: a key must be text or a number"));
                }
                self.string(&item.to_string());
                self.text.push_str(&self.colon);
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        self.pay(self.indent.as_ref().map_or(0, |indent| indent.len() * depth))?;
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.push_str(&indent.repeat(depth));
        }
        Ok(())
    }

    fn string(&mut self, text: &str) {
        for character in Json::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                self.text
                    .extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(character);
            }
        }
    }
}

/// Python's `repr`. Rust's `Debug` turns to exponents at the same sizes, but writes them more briefly.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
