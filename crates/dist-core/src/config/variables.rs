//! Typed values from environment variables. A malformed one is reported by name.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::{Transport, invalid};
use crate::error::Result;

/// An environment. A variable that is empty or blank counts as unset, as templates often leave one so.
pub struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
}

impl<'a> Variables<'a> {
    /// That of this process.
    pub fn of_process() -> Self {
        Self { lookup: &|name| std::env::var_os(name) }
    }

    #[cfg(test)]
    pub(super) fn new(lookup: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { lookup }
    }

    /// Whether the variable exists, even if it is empty.
    pub(super) fn exists(&self, name: &str) -> bool {
        (self.lookup)(name).is_some()
    }

    /// The value, empty or not. Every setting is read through this. An error never repeats the value.
    pub fn value(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = (self.lookup)(name) else { return Ok(None) };
        Ok(Some(clean(value.to_str().ok_or_else(|| invalid(name, "is not valid UTF-8"))?).to_owned()))
    }

    /// The value, unless it is empty.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        Ok(self.value(name)?.filter(|value| !value.is_empty()))
    }

    /// A file to write, unless that is switched off.
    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let file = self.parse(name, "the name of a file, or 0", |text| match as_switch(text) {
            None => Some(Some(text.into())),
            Some(on) => (!on).then_some(None),
        });
        Ok(file?.flatten())
    }

    pub(super) fn number(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(name, &expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    /// A TCP port.
    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        self.parse(name, "a port from 1 to 65535", |text| text.parse().ok().filter(|&port| port != 0))
    }

    pub(super) fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, "a number of seconds, such as 30 or 0.5", |text| {
            Duration::try_from_secs_f64(text.parse().ok()?).ok()
        })
    }

    /// On or off.
    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parse(name, "1 or 0", as_switch)
    }

    pub(super) fn transport(&self, name: &str) -> Result<Option<Transport>> {
        self.parse(name, "auto, shm or tcp", |text| {
            let all = [Transport::Auto, Transport::Shm, Transport::Tcp];
            all.into_iter().find(|transport| text.eq_ignore_ascii_case(&transport.to_string()))
        })
    }

    pub(super) fn parse<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        parse(&text).map(Some).ok_or_else(|| invalid(name, format!("expected {expected}, not {text:?}")))
    }
}

/// A value without what editors, pasting and files of variables leave around it: blanks, line ends, byte order marks,
/// and the quotes that no shell has taken off.
pub fn clean(value: &str) -> &str {
    let is_padding = |letter: char| letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}');
    let value = value.trim_matches(is_padding);
    let unquoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.unwrap_or(value).trim_matches(is_padding)
}

fn as_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}
