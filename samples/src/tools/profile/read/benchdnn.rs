//! oneDNN's benchdnn notation, such as `mb32ic3ih224oc64kh7sh2ph3n"stem"`.

use std::collections::BTreeMap;

use common::ops::conv::Problem;
use common::{Invalid, require};

use crate::case::Case;

type Values = BTreeMap<String, i64>;

/// Reads one line. A blank line or a comment gives `None`. `base` has the operation, type and layout.
pub fn parse(line: &str, base: &Problem) -> Result<Option<Case>, Invalid> {
    let (values, name) = split(line)?;
    if values.is_empty() && name.is_none() {
        return Ok(None);
    }
    let needed =
        |key: &str| values.get(key).copied().ok_or_else(|| Invalid(format!("{key} is missing")));
    let (groups, ic, oc) = (values.get("g").copied().unwrap_or(1), needed("ic")?, needed("oc")?);
    require!(
        groups > 0 && ic % groups == 0 && oc % groups == 0,
        "ic {ic} and oc {oc} must be multiples of g {groups}"
    );
    let batch = values.get("mb").copied().unwrap_or(2);

    let mut axes: Vec<[i64; 6]> = Vec::new();
    for axis in ['d', 'h', 'w'] {
        // As in oneDNN, a key at its default counts as absent.
        let default = |key| i64::from(key == 's');
        let is_set =
            |key| values.get(&format!("{key}{axis}")).is_some_and(|&value| value != default(key));
        if "iokspd".chars().any(is_set) {
            axes.push(read_axis(&values, axis)?);
        } else {
            axes.extend(axes.last().copied());
        }
    }
    require!(!axes.is_empty(), "there is no spatial size, such as ih and kh");
    let column = |first: &[i64], index: usize| {
        first
            .iter()
            .copied()
            .chain(axes.iter().map(|axis| axis[index]))
            .map(|size| size as u64)
            .collect()
    };
    let problem = base.with(|problem| {
        (problem.input, problem.filter) = (column(&[batch, ic], 0), column(&[oc, ic / groups], 1));
        [problem.pad, problem.post_pad, problem.stride, problem.dilation] =
            [2, 3, 4, 5].map(|index| column(&[], index));
    })?;

    let name = name.unwrap_or_default();
    let counted = name
        .rsplit_once('*')
        .and_then(|(name, count)| Some((name.to_owned(), count.parse().ok()?)));
    let (name, count) = counted.unwrap_or((name, 1));
    Ok(Some(Case { name, count, ..Case::of(&problem) }))
}

/// Whether a line was meant as a descriptor, be it right or wrong.
pub fn resembles(line: &str) -> bool {
    let line = line.trim_start_matches(|c: char| c == '_' || c.is_whitespace());
    let key = &line[..line.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(0)];
    let has_number = line[key.len()..].starts_with(|c: char| c.is_ascii_digit() || c == '-');
    has_number
        && ["g", "mb", "ic", "oc", "id", "ih", "iw", "kh", "kw"]
            .contains(&&*key.to_ascii_lowercase())
}

/// The keys with their values, and the name.
fn split(line: &str) -> Result<(Values, Option<String>), Invalid> {
    let (mut values, mut name, mut rest) = (Values::new(), None, line);
    loop {
        rest = rest.trim_start_matches(|c: char| c == '_' || c.is_whitespace());
        require!(
            !rest.starts_with("--"),
            "options such as {} are not read: give --op, --dtype and --layout as flags",
            rest.split_whitespace().next().unwrap_or_default()
        );
        if rest.is_empty() || rest.starts_with('#') {
            return Ok((values, name));
        }
        if let Some(text) = rest.strip_prefix(['n', 'N']) {
            require!(name.is_none(), "there are two names");
            let (inside, after) = match text.strip_prefix('"') {
                Some(quoted) => quoted
                    .split_once('"')
                    .ok_or_else(|| Invalid("the name's quote is not closed".into()))?,
                None => text.split_at(
                    [text.find('#'), text.find(" --")]
                        .into_iter()
                        .flatten()
                        .min()
                        .unwrap_or(text.len()),
                ),
            };
            let count = after
                .strip_prefix('*')
                .map_or(0, |digits| 1 + digits.bytes().take_while(u8::is_ascii_digit).count());
            (name, rest) = (Some(format!("{}{}", inside.trim(), &after[..count])), &after[count..]);
            continue;
        }
        let (key, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_alphabetic).count());
        let (digits, after) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        let key = key.to_ascii_lowercase();
        let is_known = matches!(
            key.as_bytes(),
            b"g" | b"mb"
                | b"ic"
                | b"oc"
                | [b'i' | b'o' | b'k' | b's' | b'p' | b'd', b'd' | b'h' | b'w']
        );
        require!(
            is_known,
            "{:?} does not start with a key; the keys are g, mb, ic, oc, n, and i, o, k, s, p or d with d, h or w",
            rest.chars().take(20).collect::<String>()
        );
        let value: i32 = digits
            .parse()
            .map_err(|_| Invalid(format!("{key} needs a number from 0 to {}", i32::MAX)))?;
        require!(values.insert(key.clone(), value.into()).is_none(), "{key} is given twice");
        rest = after;
    }
}

/// The image, the filter, both pads, the stride and the dilation of one axis.
fn read_axis(values: &Values, axis: char) -> Result<[i64; 6], Invalid> {
    let [image, output, filter, stride, pad, dilation] =
        ['i', 'o', 'k', 's', 'p', 'd'].map(|key| values.get(&format!("{key}{axis}")).copied());
    let (Some(image @ 1..), Some(filter @ 1..)) = (image, filter) else {
        return Err(Invalid(format!("the {axis} axis needs its own i{axis} and k{axis}, above 0")));
    };
    // benchdnn counts dilation from 0.
    let (stride, dilation) = (stride.unwrap_or(1), dilation.unwrap_or(0) + 1);
    require!(stride > 0, "s{axis} is 0");
    let Some(output @ 1..) = output else {
        return Ok([image, filter, pad.unwrap_or(0), pad.unwrap_or(0), stride, dilation]);
    };

    let span = (filter - 1) * dilation + 1;
    let least_total = (output - 1) * stride + span - image;
    let before = pad.unwrap_or(least_total / 2);
    let gives_output = |after: i64| (least_total..least_total + stride).contains(&(before + after));
    let after = if gives_output(before) { before } else { (least_total - before).max(0) };
    require!(
        before >= 0 && gives_output(after),
        "o{axis} {output} needs negative padding, which cuDNN does not have"
    );
    Ok([image, filter, before, after, stride, dilation])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> String {
        match parse(line, &Problem::new(&[], &[])) {
            Ok(Some(case)) => format!("{} {:?}*{}", case.task.flags, case.name, case.count)
                .replace("--op fprop ", "")
                .replace(" --dtype f16 --layout nhwc", ""),
            Ok(None) => "nothing".into(),
            Err(error) => error.0,
        }
    }

    #[test]
    fn descriptors_mean_what_benchdnn_means() {
        for (line, expected) in [
            (
                r#"mb32ic3ih224oc64kh7sh2ph3n"stem""#,
                r#"--input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2 "stem"*1"#,
            ),
            (
                r#"g2_ic8_oc4_iw9_kw3_dw1_n"a#b*3" # why"#,
                r#"--input 2,8,9 --filter 4,4,3 --dilation 2 "a#b"*3"#,
            ),
            (r#"n"x"*2 OC1 IC1 KD1 ID2 IH5 KH3"#, r#"--input 2,1,2,5,5 --filter 1,1,1,3,3 "x"*2"#),
            (
                "ic1oc1ih8kh3sh2ph1iw6kw1nplain*4",
                r#"--input 2,1,8,6 --filter 1,1,3,1 --pad 1,0 --stride 2,1 "plain"*4"#,
            ),
            (
                "ic1oc1ih224oh112kh3sh2",
                r#"--input 2,1,224,224 --filter 1,1,3,3 --post-pad 1 --stride 2 ""*1"#,
            ),
            (
                "ic1oc1ih224oh112kh7sh2ph3",
                r#"--input 2,1,224,224 --filter 1,1,7,7 --pad 3 --stride 2 ""*1"#,
            ),
            ("ic1oc1iw56ow28kw1sw2", r#"--input 2,1,56 --filter 1,1,1 --stride 2 ""*1"#),
            ("ic1oc1ih8kh3sw1", r#"--input 2,1,8,8 --filter 1,1,3,3 ""*1"#),
            ("ic1oc1ih8kh3ph1pw0", r#"--input 2,1,8,8 --filter 1,1,3,3 --pad 1 ""*1"#),
            ("ic1oc1id0ih8oh0kh3dw0", r#"--input 2,1,8,8 --filter 1,1,3,3 ""*1"#),
            ("  # a comment", "nothing"),
        ] {
            assert_eq!(read(line), expected);
        }
    }

    #[test]
    fn a_bad_line_names_its_cause() {
        for (line, cause) in [
            ("--dir=FWD_B ic1oc1iw1kw1", "--dir=FWD_B are not read"),
            ("ic1oc1iw1kw1nname --mb=3", "--mb=3 are not read"),
            ("ic1oc1ih8kh3sw2", "its own iw and kw"),
            ("ic1iw1kw1", "oc is missing"),
            ("ic1ic2", "ic is given twice"),
            ("ic1oc1iw99999999999", "iw needs a number"),
            ("g0ic1oc1iw1kw1", "multiples of g 0"),
            ("ic1oc1iw50ow3kw1", "negative padding"),
            ("ic1oc1iw1kw1é", "does not start with a key"),
            ("ic1oc1iw1kw1n\"open", "not closed"),
        ] {
            assert!(read(line).contains(cause), "{line}: {}", read(line));
        }
    }
}
