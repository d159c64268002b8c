//! Handing each line of a text to every format, with the lines of different processes kept apart.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use anyhow::{Result, ensure};

use super::found::{Complaints, Format, Found, Line};
use super::{
    api_log, benchdnn, deepbench, frontend, hugging_face, listed, prefix, torch_error, trace,
    transformer_engine, xla,
};

const MAX_LINE_BYTES: usize = 16 << 20;
/// Past so many, what looks like a process's label is taken for part of the text.
const MOST_WRITERS: usize = 1 << 16;

fn formats() -> [Box<dyn Format>; 8] {
    [
        Box::<api_log::ApiLog>::default(),
        Box::<torch_error::TorchError>::default(),
        Box::<frontend::Frontend>::default(),
        Box::<xla::Xla>::default(),
        Box::<hugging_face::Config>::default(),
        Box::new(transformer_engine::TransformerEngine),
        Box::new(deepbench::DeepBench),
        Box::new(listed::Listed),
    ]
}

pub fn read(mut text: impl BufRead, is_numbered: bool, found: &mut Found) -> Result<()> {
    let (mut writers, mut bytes) = (BTreeMap::new(), Vec::new());
    // These matter only if the text turns out to be a list of descriptors.
    let (mut misfits, mut has_descriptors) = (Complaints::default(), false);
    for number in 1u64.. {
        let place = format_args!("line {number}");
        let is_trace = next_line(&mut text, &mut bytes).unwrap_or_else(|cause| {
            found.complain(place, format_args!("the file is cut short or damaged ({cause})"));
            bytes.clear();
            false
        });
        ensure!(bytes.len() < MAX_LINE_BYTES, "line {number} is longer than 16 MiB");
        if is_trace {
            trace::read(&mut text, found);
            continue;
        } else if bytes.is_empty() {
            break;
        }
        // Some editors end a line with a lone carriage return.
        for line in String::from_utf8_lossy(&bytes).split(['\r', '\n']).filter(|it| !it.is_empty())
        {
            // Text that was copied from a web page has no-break spaces.
            let line = console::strip_ansi_codes(line).replace('\u{a0}', " ");
            let whole = prefix::number(&line).filter(|_| is_numbered).map_or(&*line, |(.., it)| it);
            let (mut writer, own) = prefix::split(whole);
            if writers.len() >= MOST_WRITERS && !writers.contains_key(&writer) {
                writer.clear();
            }
            let (line, was_empty) = (Line { whole, own, number }, !found.has_records());
            let formats = writers.entry(writer).or_insert_with(formats);
            formats.iter_mut().for_each(|format| format.read(&line, found));

            let resembles = benchdnn::resembles(own);
            has_descriptors |= resembles;
            if (resembles || was_empty || found.is_typed) && !listed::is_one(own) {
                match benchdnn::parse(own, &found.given.base) {
                    Ok(case) => case.into_iter().for_each(|case| found.add_open(case)),
                    Err(cause) if resembles && !was_empty => found.complain(place, cause),
                    Err(cause) => misfits.add(place, cause),
                }
            }
        }
    }
    writers.values_mut().flatten().for_each(|format| format.finish(found));
    found.is_typed = !found.has_records() && (has_descriptors || found.is_typed);
    if found.is_typed {
        found.complaints.extend(misfits);
    }
    Ok(())
}

/// Reads a line, or stops ahead of a trace's list of events and says so.
fn next_line(text: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    while line.len() < MAX_LINE_BYTES && !line.ends_with(b"\n") {
        let ahead = text.fill_buf()?;
        let key = line.trim_ascii_end().strip_suffix(b":").unwrap_or_default().trim_ascii_end();
        let length = match ahead {
            [] => break,
            [b'[', ..] if key.ends_with(b"\"traceEvents\"") => return Ok(true),
            [b'\n' | b'[', ..] => 1,
            _ => ahead.iter().position(|byte| b"\n[".contains(byte)).unwrap_or(ahead.len()),
        };
        line.extend_from_slice(&ahead[..length]);
        text.consume(length);
    }
    Ok(false)
}
