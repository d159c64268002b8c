//! What launchers, loggers and `grep` put ahead of a line.

use itertools::Itertools;

/// The labels of the process that wrote a line, and the line without them or any timestamp.
pub fn split(line: &str) -> (String, &str) {
    let (mut writer, mut rest) = (String::new(), line.trim_start());
    while let Some((word, after)) = first_word(rest) {
        let bare = word.trim_matches(['[', ']', '(', ')', ':']);
        let is_time = bare.starts_with(|c: char| c.is_ascii_digit())
            && (bare.contains([':', '/'])
                || bare.matches('-').count() == 2
                || bare.parse::<f64>().is_ok_and(f64::is_finite) && bare.contains('.'));
        if !is_time {
            let Some(after) = after_label(word, after) else { break };
            writer.push_str(word);
            rest = after.trim_start();
        } else {
            rest = after.trim_start();
        }
    }
    (writer, rest)
}

/// Whatever is in brackets is one word, and so is `[1,0]<stdout>:`.
fn first_word(text: &str) -> Option<(&str, &str)> {
    let end = match text.chars().next()? {
        '[' => {
            let end = text.find(']')? + 1;
            let tails = ["<stdout>:", "<stderr>:", ":", ""];
            end + tails.iter().find(|tail| text[end..].starts_with(**tail))?.len()
        }
        '(' => text.find(')')? + 1,
        _ => text.find(' ').unwrap_or(text.len()),
    };
    (end <= 200).then(|| text.split_at(end))
}

fn after_label<'a>(word: &str, after: &'a str) -> Option<&'a str> {
    let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    let is_label = match word.chars().next()? {
        // torchrun, mpirun and kubectl
        '[' => word.contains(|c: char| c.is_ascii_digit()) && !word.contains(' '),
        // Ray
        '(' => word.contains("pid="),
        // srun and pdsh. PyTorch's block has these three names of its own.
        _ if word.ends_with(':') => {
            let name = &word[..word.len() - 1];
            let opens_json = after.contains("\"context\":") || after.ends_with('{');
            let is_numbered = name.contains(|c: char| c.is_ascii_digit());
            is_name(name)
                && !["input", "output", "weight"].contains(&name)
                && (is_numbered || !opens_json)
        }
        // Docker Compose
        _ => return after.trim_start().strip_prefix('|').filter(|_| is_name(word)),
    };
    is_label.then_some(after)
}

/// The file, the number and the rest of a line from `grep -n`.
pub fn number(line: &str) -> Option<(&str, u64, &str)> {
    let starts = [0].into_iter().chain(line.match_indices([':', '-']).map(|(at, _)| at + 1));
    starts.take_while(|&at| !line[..at].contains(' ')).find_map(|at| {
        let (digits, rest) = line[at..].split_once([':', '-'])?;
        Some((&line[..at.saturating_sub(1)], digits.parse().ok()?, rest))
    })
}

/// Whether the lines start with numbers that only rise. A rank's would repeat.
pub fn is_numbered(head: &str) -> bool {
    let whole = head.rsplit_once('\n').map_or(head, |(whole, _)| whole);
    let lines = whole.lines().map(console::strip_ansi_codes).collect_vec();
    let lines = lines.iter().filter(|line| !["", "--"].contains(&line.trim()));
    let numbers: Option<Vec<_>> = lines.map(|line| number(line)).collect();
    numbers.is_some_and(|all| all.iter().tuple_windows().all(|(a, b)| a.0 != b.0 || a.1 < b.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launchers_label_names_the_writer_and_a_timestamp_does_not() {
        for (before, writer) in [
            ("[default0]:[rank3]: ", "[default0]:[rank3]:"),
            ("2026-01-02T03:04:05.678Z  3: ", "3:"),
            ("[2026-01-02 03:04:05] gpu-node: ", "gpu-node:"),
            ("10.0.0.7: ", "10.0.0.7:"),
            ("(Worker pid=41, ip=10.0.0.1) ", "(Worker pid=41, ip=10.0.0.1)"),
            ("[1,0]<stdout>:", "[1,0]<stdout>:"),
            ("train-1  | ", "train-1"),
            ("", ""),
        ] {
            let own = "input: TensorDescriptor 0x1";
            assert_eq!(split(&format!("{before}{own}")), (writer.into(), own));
        }
    }

    #[test]
    fn greps_numbers_are_told_from_ranks() {
        assert!(is_numbered("3:a\n4-  b\n--\n9: c\n") && is_numbered("a.log:7:x\nb.log:2:x\n"));
        assert!(!is_numbered("0: a\n1: a\n0: b\n") && !is_numbered("1:a\nb\n"));
    }
}
