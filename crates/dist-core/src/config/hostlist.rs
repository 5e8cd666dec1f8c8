//! Slurm's compressed host lists, such as `gpu[08-10,15],login2`.

use super::MAX_RANKS;

/// The hosts of a list, in written order and at least one, or `None` if it is malformed or longer than any job.
pub(super) fn expand(list: &str) -> Option<Vec<String>> {
    let (mut hosts, mut entry, mut rest) = (Vec::new(), vec![String::new()], list);
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        entry.iter_mut().for_each(|host| host.push_str(plain));
        if let Some((ranges, after)) = tail.strip_prefix('[').and_then(|tail| tail.split_once(']')) {
            let numbers = expand_ranges(ranges).filter(|all| hosts.len() + entry.len() * all.len() <= MAX_RANKS)?;
            entry = entry.iter().flat_map(|host| numbers.iter().map(move |number| format!("{host}{number}"))).collect();
            rest = after;
        } else if entry[0].is_empty() {
            return None;
        } else {
            hosts.extend(std::mem::replace(&mut entry, vec![String::new()]));
            if tail.is_empty() {
                return Some(hosts);
            }
            rest = tail.strip_prefix(',')?;
        }
    }
}

/// The numbers of `08-10,15`. Slurm pads those of a range to the width of its lower bound.
fn expand_ranges(ranges: &str) -> Option<Vec<String>> {
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let (width, low, high) = (low.len(), number(low)?, number(high)?);
        if high.checked_sub(low)? >= (MAX_RANKS - numbers.len()) as u64 {
            return None;
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn gives_the_hosts_as_slurm_expands_them() {
        let lists = [
            ("gpu[08-10,15],login2", "gpu08 gpu09 gpu10 gpu15 login2"),
            ("login2,gpu[08-09]", "login2 gpu08 gpu09"),
            ("n[9-11]", "n9 n10 n11"),
            ("n[098-100]", "n098 n099 n100"),
            ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
            ("a-b-[3,1]", "a-b-3 a-b-1"),
            ("n[1-2]-ib", "n1-ib n2-ib"),
            ("solo", "solo"),
        ];
        for (list, hosts) in lists {
            assert_eq!(expand(list).unwrap().join(" "), hosts, "{list}");
        }
    }

    #[test]
    fn refuses_a_malformed_list() {
        for list in [
            "",
            ",a",
            "n[3-1]",
            "n[1-2",
            "n]",
            "n[]",
            "n[a]",
            "n[1,]",
            "n[+1]",
            "n[[1]]",
            "n[0-65536]",
            "[0-999][0-999]",
        ] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
