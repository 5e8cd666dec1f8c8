//! Slurm's compressed host lists, such as `gpu[08-10,15],login2`.

/// The first host of a list, in written order, or `None` if its first entry is malformed.
pub(super) fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        host.push_str(plain);
        if tail.is_empty() || tail.starts_with(',') {
            return Some(host).filter(|host| !host.is_empty());
        }
        let (ranges, after) = tail.strip_prefix('[')?.split_once(']')?;
        let lows: Option<Vec<&str>> = ranges.split(',').map(lower_bound).collect();
        // Slurm pads every number of a range to the width of its lower bound, so that is the first as written.
        host.push_str(lows?.first()?);
        rest = after;
    }
}

/// The `08` of `08-10` or of `08`.
fn lower_bound(range: &str) -> Option<&str> {
    let (low, high) = range.split_once('-').unwrap_or((range, range));
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    (number(low)? <= number(high)?).then_some(low)
}

#[cfg(test)]
mod tests {
    use super::first_host;

    #[test]
    fn gives_the_first_host_as_slurm_expands_it() {
        let lists = [
            ("gpu[08-10,15],login2", "gpu08"),
            ("login2,gpu[08-10]", "login2"),
            ("n[9-11]", "n9"),
            ("n[098-100]", "n098"),
            ("r[1-2]n[01-02]", "r1n01"),
            ("a-b-[3,1]", "a-b-3"),
            ("n[1-2]-ib", "n1-ib"),
            ("solo", "solo"),
        ];
        for (list, first) in lists {
            assert_eq!(first_host(list).as_deref(), Some(first), "{list}");
        }
    }

    #[test]
    fn refuses_a_malformed_list() {
        for list in ["", ",a", "n[3-1]", "n[1-2", "n]", "n[]", "n[a]", "n[1,]", "n[+1]", "n[[1]]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}
