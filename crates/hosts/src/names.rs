//! Host names, and ranges of them such as `n[01-04,7]`.

use std::net::IpAddr;

use crate::MAX_HOSTS;

/// The limit of DNS.
const MAX_NAME_BYTES: usize = 253;

/// Splits at the commas that are not inside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    list.split(move |character| {
        is_inside = character == '[' || is_inside && character != ']';
        character == ',' && !is_inside
    })
}

/// Every name in a list such as `a,n[1-4]`, in order.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for pattern in split(list) {
        names.extend(expand_one(pattern, MAX_HOSTS - names.len())?);
    }
    Ok(names)
}

fn expand_one(pattern: &str, limit: usize) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((stem, tail)) = rest.split_once('[') {
        let (ranges, tail) = tail.split_once(']').ok_or(format!("`{pattern}` lacks a `]`"))?;
        let numbers = numbers(ranges, limit / names.len())?;
        let extend = |name| numbers.iter().map(move |number| format!("{name}{stem}{number}"));
        check_length(&names[0], stem)?;
        (names, rest) = (names.iter().flat_map(extend).collect(), tail);
    }
    check_length(&names[0], rest)?;
    names.iter_mut().for_each(|name| name.push_str(rest));
    match names.iter().find(|name| !is_valid(name)) {
        Some(name) => Err(format!("`{}` is not a host name", name.escape_debug())),
        None if names.len() > limit => Err(too_many()),
        None => Ok(names),
    }
}

fn check_length(start: &str, more: &str) -> Result<(), String> {
    let fits = start.len() + more.len() <= MAX_NAME_BYTES;
    fits.then_some(()).ok_or(format!("a host name is longer than {MAX_NAME_BYTES} characters"))
}

fn numbers(ranges: &str, limit: usize) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let read = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() <= 10);
        let bounds = read(first).zip(read(last)).filter(|(first, last)| first <= last);
        let (from, to) = bounds.ok_or(format!("`{range}` is not a rising range such as 1-4"))?;
        if (to - from) as usize + numbers.len() >= limit {
            return Err(too_many());
        }
        numbers.extend((from..=to).map(|number| format!("{number:00$}", first.len())));
    }
    Ok(numbers)
}

pub(crate) fn too_many() -> String {
    format!("there are more than {MAX_HOSTS} hosts")
}

/// Also for users' names. None can be taken for an option, or means anything to a shell.
pub(crate) fn is_valid(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    !name.is_empty() && !name.starts_with('-') && name.bytes().all(is_plain)
        || name.parse::<IpAddr>().is_ok()
}

/// The inverse of [`expand`].
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    /// Neighbours with one stem, and their ranges as written.
    type Run<'a> = (&'a str, Vec<(&'a str, &'a str)>);
    let mut runs: Vec<Run> = Vec::new();
    for name in names {
        let (stem, digits) =
            name.split_at(name.trim_end_matches(|it: char| it.is_ascii_digit()).len());
        match runs.last_mut() {
            _ if digits.is_empty() || digits.len() > 9 => runs.push((name, Vec::new())),
            Some((last_stem, ranges)) if *last_stem == stem && !ranges.is_empty() => {
                let (first, last) = ranges.last_mut().expect("it is not empty");
                let next = last.parse::<u32>().map(|it| format!("{:01$}", it + 1, first.len()));
                match next.is_ok_and(|next| next == digits) {
                    true => *last = digits,
                    false => ranges.push((digits, digits)),
                }
            }
            _ => runs.push((stem, vec![(digits, digits)])),
        }
    }
    let range = |&(first, last): &(&str, &str)| match first == last {
        true => first.to_owned(),
        false => format!("{first}-{last}"),
    };
    let run = |(stem, ranges): Run| match ranges[..] {
        [] => stem.to_owned(),
        [(first, last)] if first == last => format!("{stem}{first}"),
        _ => format!("{stem}[{}]", ranges.iter().map(range).collect::<Vec<_>>().join(",")),
    };
    runs.into_iter().map(run).collect::<Vec<_>>().join(",")
}

/// Whether two names are the same, or one is the other without its domain.
pub fn same(one: &str, other: &str) -> bool {
    let is_short_for = |short: &str, long: &str| {
        long.parse::<IpAddr>().is_err()
            && long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    one.eq_ignore_ascii_case(other) || is_short_for(one, other) || is_short_for(other, one)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_multiply() {
        assert_eq!(expand("a_b,n[08-10,7]").unwrap(), ["a_b", "n08", "n09", "n10", "n7"]);
        assert_eq!(expand("r[1-2]n[9-10].x").unwrap().join(" "), "r1n9.x r1n10.x r2n9.x r2n10.x");
        assert_eq!(fold(["n8", "n9", "n10", "n12", "a", "b01"]), "n[8-10,12],a,b01");
    }

    #[test]
    fn what_is_no_name_or_too_much_is_refused() {
        for list in ["", "a,", "n[1", "n]", "n[4-1]", "n[]", "n[a-c]", "-oX", "a;b", "a b"] {
            assert!(expand(list).is_err(), "{list}");
        }
        for list in ["n[0-4000000000]", "n[1-999][1-999][1-999]", "n[1-65536],a"] {
            assert_eq!(expand(list), Err(too_many()));
        }
    }

    #[test]
    fn a_domain_may_be_left_out() {
        assert!(same("n1", "N1.example.org") && same("n1.example.org", "n1"));
        assert!(!same("n1.a", "n1.b") && !same("n1", "n10") && !same("10", "10.0.0.1"));
    }

    proptest! {
        #[test]
        fn folding_loses_nothing(names in prop::collection::vec("(n|gpu-|)[019]{1,3}|[ab]", 1..30)) {
            prop_assert_eq!(expand(&fold(names.iter().map(String::as_str))), Ok(names));
        }
    }
}
