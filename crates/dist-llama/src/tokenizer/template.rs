//! A chat template, rendered as transformers does, and where the assistant speaks in its text.

use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// What `{% generation %}` and its end become, with which some templates mark the assistant's turns.
const MARKS: [char; 2] = ['\u{fdd1}', '\u{fdd2}'];
const PLACEHOLDER: &str = "\u{fdd3}";
const DATE: [(&str, &str); 5] = [("%Y", "2025"), ("%m", "01"), ("%d", "01"), ("%b", "Jan"), ("%B", "January")];

pub(crate) struct Conversation {
    pub(crate) messages: Vec<Value>,
    pub(crate) tools: Option<Value>,
}

/// `None` if it is missing or null.
pub(crate) fn field(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub(super) struct Template(Environment<'static>);

impl Template {
    /// `names` has variables such as `eos_token`.
    pub(super) fn new(source: &str, names: Vec<(String, String)>) -> Result<Self> {
        let mut source = source.replace("\r\n", "\n");
        for (tag, replacement) in [("generation", "filter generation"), ("endgeneration", "endfilter")] {
            for start in ["{% ", "{%- ", "{%", "{%-"] {
                for end in [" %}", " -%}", "%}", "-%}"] {
                    source = source.replace(&format!("{start}{tag}{end}"), &format!("{start}{replacement}{end}"));
                }
            }
        }
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("generation", |turn: &str| format!("{}{turn}{}", MARKS[0], MARKS[1]));
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |reason: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason))
        });
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        // A run must give the same tokens on any day. A template that asks whether it can know has a date of its own.
        if !source.contains("strftime_now is") {
            environment.add_function("strftime_now", |format: String| {
                DATE.iter().fold(format, |text, (code, value)| text.replace(code, value))
            });
        }
        names.into_iter().for_each(|(key, name)| environment.add_global(key, name));
        environment.add_template_owned("chat", source)?;
        Ok(Self(environment))
    }

    fn marked(&self, messages: &[Value], tools: &Option<Value>, add_generation_prompt: bool) -> Result<String> {
        let variables = context! { messages => messages.to_vec(), tools => tools.clone(), add_generation_prompt };
        self.0.get_template("chat")?.render(variables).context("the model's chat template refuses it")
    }

    pub(super) fn render(
        &self,
        messages: &[Value],
        tools: &Option<Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        Ok(self.marked(messages, tools, add_generation_prompt)?.replace(MARKS, ""))
    }

    /// The text, and the bytes of each of the assistant's turns. `special` has the special tokens' names.
    pub(super) fn with_turns(&self, all: &Conversation, special: &[String]) -> Result<(String, Vec<Range<usize>>)> {
        let (mut text, mut turns) = (String::new(), Vec::new());
        for (number, piece) in self.marked(&all.messages, &all.tools, false)?.split(MARKS).enumerate() {
            turns.extend((number % 2 == 1).then_some(text.len()..text.len() + piece.len()));
            text += piece;
        }
        let of_role = |role: &'static str| {
            (0..all.messages.len()).filter(move |at| field(&all.messages[*at], "role") == Some(role.into()))
        };
        for at in of_role("system").filter(|at| field(&all.messages[*at], "content").is_some_and(|it| it.is_true())) {
            ensure!(
                self.with_placeholder(all, at, "system")? != text,
                "the model's chat template leaves out its system message: put that text into the user's"
            );
        }
        if turns.is_empty() {
            for at in of_role("assistant") {
                let turn = self.turn(all, at, (&text, turns.last().map_or(0, |last| last.end)), special)?;
                turns.push(turn);
            }
        }
        Ok((text, turns))
    }

    fn with_placeholder(&self, all: &Conversation, at: usize, role: &str) -> Result<String> {
        let mut messages = all.messages.clone();
        messages[at] = context! { role, content => PLACEHOLDER };
        self.render(&messages, &all.tools, false)
    }

    /// What message `at` adds to the prompt for it, within the `text` of the whole conversation and after byte `from`.
    fn turn(
        &self,
        all: &Conversation,
        at: usize,
        (text, from): (&str, usize),
        special: &[String],
    ) -> Result<Range<usize>> {
        let Conversation { messages, tools } = all;
        let prefix = |count: usize, is_prompt| {
            self.render(&messages[..count], tools, is_prompt).ok().filter(|it| text.starts_with(it))
        };
        if let Some((before, after)) = prefix(at, true).zip(prefix(at + 1, false)) {
            return Ok(before.len()..after.len());
        }
        // Some templates rewrite earlier turns. There it is what depends on the message, and the token that ends it.
        let Ok(other) = self.with_placeholder(all, at, "assistant") else {
            // Only a call may stand before a tool's answer. It reads as it would at the end.
            let (before, after) =
                (self.render(&messages[..at], tools, true)?, self.render(&messages[..=at], tools, false)?);
            let own = after.strip_prefix(&before).unwrap_or_default();
            let start = text[from..].find(own).filter(|_| !own.is_empty());
            let start = from + start.with_context(|| format!("the chat template hides where message {} is", at + 1))?;
            return Ok(start..start + own.len());
        };
        let start = common_bytes(text.chars(), other.chars());
        let end = text.len() - common_bytes(text[start..].chars().rev(), other[start..].chars().rev());
        let rest = text[end..].trim_start();
        let last = special.iter().find(|name| rest.starts_with(*name));
        Ok(start..last.map_or(end, |name| text.len() - rest.len() + name.len()))
    }
}

fn common_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(same, _)| same.len_utf8()).sum()
}

/// Python's `json.dumps`. Jinja's own filter escapes for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let (indent, mut json) = (options.get::<Option<usize>>("indent")?.map(|it| " ".repeat(it)), Vec::new());
    match &indent {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(indent.as_bytes())))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// A space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
