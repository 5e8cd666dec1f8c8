//! A task's command line. A task takes out the flags that it knows, and passes the rest on or refuses them.

use std::ffi::OsString;
use std::str::FromStr;

use crate::Result;

pub(crate) struct Flags(Vec<OsString>);

impl Flags {
    pub(crate) fn new(args: impl IntoIterator<Item = OsString>) -> Self {
        Self(args.into_iter().collect())
    }

    /// Takes out a flag that has no value, and tells whether it was there.
    pub(crate) fn switch(&mut self, name: &str) -> bool {
        self.0.extract_if(.., |arg| arg == name).count() > 0
    }

    /// Takes out `-h` and `--help`.
    pub(crate) fn help(&mut self) -> bool {
        self.switch("-h") | self.switch("--help")
    }

    /// Takes out `NAME VALUE` or `NAME=VALUE`.
    pub(crate) fn value<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(at) = self.0.iter().position(|arg| arg.to_string_lossy().split('=').next() == Some(name)) else {
            return Ok(None);
        };
        let text = match self.0.remove(at).to_string_lossy().split_once('=') {
            Some((_, text)) => text.to_owned(),
            None if at < self.0.len() => self.0.remove(at).to_string_lossy().into_owned(),
            None => return Err(format!("{name} needs a value")),
        };
        text.parse().map(Some).map_err(|_| format!("`{text}` is not a valid value for {name}"))
    }

    /// What no call has taken out.
    pub(crate) fn rest(self) -> Vec<OsString> {
        self.0
    }

    /// Refuses what no call has taken out.
    pub(crate) fn finish(self) -> Result {
        self.0.first().map_or(Ok(()), |arg| Err(format!("unexpected argument `{}`: try --help", arg.display())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        Flags::new(line.split(' ').map(OsString::from))
    }

    #[test]
    fn known_flags_leave_and_the_rest_keep_their_order() {
        let mut flags = flags("--steps 3 --ranks 4 --json --seed=7 --ranks-lost x");
        assert_eq!(flags.value("--ranks"), Ok(Some(4)));
        assert_eq!(flags.value("--seed"), Ok(Some(7)));
        assert_eq!(flags.value::<u8>("--ranks"), Ok(None));
        assert!(flags.switch("--json") && !flags.switch("--json"));
        assert_eq!(flags.rest(), ["--steps", "3", "--ranks-lost", "x"]);
    }

    #[test]
    fn mistakes_name_the_flag() {
        assert_eq!(flags("--ranks").value::<u8>("--ranks"), Err("--ranks needs a value".into()));
        assert_eq!(flags("--ranks x").value::<u8>("--ranks"), Err("`x` is not a valid value for --ranks".into()));
        assert_eq!(flags("--typo").finish(), Err("unexpected argument `--typo`: try --help".into()));
    }
}
