//! Typed values from environment variables. A malformed one is reported by name.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::{Transport, invalid};
use crate::error::Result;

/// An environment. A variable that is empty or blank counts as unset, as templates often leave one so.
pub(super) struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
}

impl<'a> Variables<'a> {
    pub(super) fn new(lookup: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { lookup }
    }

    /// Whether the variable exists, even if it is empty.
    pub(super) fn exists(&self, name: &str) -> bool {
        (self.lookup)(name).is_some()
    }

    /// The exact value, empty or not. An error never repeats it.
    pub(super) fn secret(&self, name: &str) -> Result<Option<String>> {
        (self.lookup)(name)
            .map(|value| value.into_string().map_err(|_| invalid(name, "is not valid UTF-8")))
            .transpose()
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<String>> {
        Ok(self.secret(name)?.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()))
    }

    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        (self.lookup)(name).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    pub(super) fn number(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(name, &expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    pub(super) fn port(&self, name: &str) -> Result<Option<u16>> {
        self.parse(name, "a port from 1 to 65535", |text| text.parse().ok().filter(|&port| port != 0))
    }

    pub(super) fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, "a number of seconds, such as 30 or 0.5", |text| {
            Duration::try_from_secs_f64(text.parse().ok()?).ok()
        })
    }

    pub(super) fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parse(name, "1 or 0", |text| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        })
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
