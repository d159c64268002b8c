//! Node names in Slurm's form, such as `gpu[017,090-093]`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use common::{Invalid, require};
use itertools::Itertools;

const MOST_HOSTS: usize = 200_000;
/// As in the DNS.
const LONGEST_NAME: usize = 253;

/// Every name in a file.
pub fn read(file: &Path) -> Result<Vec<String>, files::Error> {
    expand(&files::read_text(file)?).map_err(|cause| files::Error::new(file, cause))
}

/// What sorts gpu9 before gpu10.
pub fn order(host: &str) -> (String, usize, String) {
    (host.trim_end_matches(|c: char| c.is_ascii_digit()).into(), host.len(), host.into())
}

/// Every name in a text, with spaces, commas or lines between them. A `#` starts a comment.
pub fn expand(text: &str) -> Result<Vec<String>, Invalid> {
    let mut hosts = Vec::new();
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let mut is_inside = false;
        let names = line.split('#').next().unwrap_or_default().split(|c: char| {
            is_inside = (is_inside || c == '[') && c != ']';
            !is_inside && (c == ',' || c.is_whitespace())
        });
        // MPI's host files have words such as slots=8.
        for name in names.filter(|name| !name.is_empty() && !name.contains('=')) {
            let names = expand_one(name, MOST_HOSTS - hosts.len());
            hosts.extend(
                names.map_err(|Invalid(cause)| Invalid(format!("line {number}: {cause}")))?,
            );
        }
    }
    Ok(hosts.into_iter().unique().collect())
}

fn expand_one(name: &str, room: usize) -> Result<Vec<String>, Invalid> {
    let bad = || {
        Invalid(format!("{:?} is no name such as gpu7 or gpu[001-016,020]", format!("{name:.80}")))
    };
    let too_many = || Invalid(format!("there are more than {MOST_HOSTS} hosts"));
    let mut parts = name.split('[');
    let mut names = vec![parts.next().unwrap_or_default().to_owned()];
    let require_short = |length: usize| {
        require!(length <= LONGEST_NAME, "a name is longer than {LONGEST_NAME} letters");
        Ok(())
    };
    require_short(names[0].len())?;
    require!(!names[0].contains(']') && !name.contains(char::is_control), "{}", bad());
    for part in parts {
        let (ranges, suffix) =
            part.split_once(']').filter(|(_, suffix)| !suffix.contains(']')).ok_or_else(bad)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (from, to) = first
                .parse::<usize>()
                .ok()
                .zip(last.parse::<usize>().ok())
                .filter(|(from, to)| from <= to && first.len() < 20)
                .ok_or_else(bad)?;
            require!(
                (to - from).saturating_add(numbers.len()) < room / names.len(),
                "{}",
                too_many()
            );
            numbers
                .extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
        }
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        require_short(longest(&names) + longest(&numbers) + suffix.len())?;
        names = names
            .iter()
            .cartesian_product(&numbers)
            .map(|(start, number)| format!("{start}{number}{suffix}"))
            .collect();
    }
    if names.len() > room { Err(too_many()) } else { Ok(names) }
}

/// The shortest usual form of these names, in order.
pub fn compress<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    let mut groups: BTreeMap<(&str, bool), BTreeSet<(usize, u64)>> = BTreeMap::new();
    for host in hosts {
        let prefix = host.trim_end_matches(|c: char| c.is_ascii_digit());
        match host[prefix.len()..].parse() {
            Ok(number) => drop(
                groups
                    .entry((prefix, true))
                    .or_default()
                    .insert((host.len() - prefix.len(), number)),
            ),
            Err(_) => drop(groups.entry((host, false)).or_default()),
        }
    }
    let group = |((prefix, _), numbers): ((&str, bool), BTreeSet<(usize, u64)>)| {
        let text = |(width, number): (usize, u64)| format!("{number:0width$}");
        let runs = numbers.iter().map(|&only| (only, only)).coalesce(|(first, last), (next, _)| {
            let follows =
                last.1.checked_add(1).is_some_and(|number| text((first.0, number)) == text(next));
            if follows { Ok((first, next)) } else { Err(((first, last), (next, next))) }
        });
        let ranges = runs
            .map(|(first, last)| [first, last].into_iter().dedup().map(text).join("-"))
            .join(",");
        if numbers.len() > 1 { format!("{prefix}[{ranges}]") } else { format!("{prefix}{ranges}") }
    };
    groups.into_iter().map(group).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_compress_as_slurm_writes_them_and_expand_again() {
        for list in
            ["gpu[017,090-093]", "a,n[8-11],x7", "n[1,01-02,099-100]", "login,r1n[1-2],r2n1"]
        {
            assert_eq!(compress(expand(list).unwrap().iter().rev().map(String::as_str)), list);
        }
        assert_eq!(
            expand("r[1-2]n[1, 3] # two racks\r\n\r\nb slots=8,b").unwrap(),
            ["r1n1", "r1n3", "r2n1", "r2n3", "b"]
        );
    }

    #[test]
    fn a_bad_or_endless_list_is_refused() {
        for list in ["n[1-", "n[3-1]", "n[a]", "n]", "n[0-99999999999]", "a[1-999]b[1-999]"] {
            assert!(
                expand(&format!("fine\n{list}")).unwrap_err().0.starts_with("line 2: "),
                "{list}"
            );
        }
    }
}
