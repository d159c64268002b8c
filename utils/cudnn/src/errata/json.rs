//! The errata file format, in all the spellings that people use.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use itertools::Itertools;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};

use super::rule::Rule;
use crate::{KnobType, PlanTag, Version};

type Parsed<T> = Result<T, String>;

const FIELDS: [&str; 13] = [
    "rule_id",
    "comment",
    "operation",
    "engine",
    "knob",
    "cudnn_version_start",
    "cudnn_version_end",
    "arch",
    "shape_format",
    "input_shape",
    "filter_shape",
    "pad",
    "post_pad",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(alias = "Version", alias = "VERSION")]
    version: Value,
    #[serde(alias = "Rules", alias = "RULES")]
    rules: Vec<Fields>,
    #[serde(default, rename = "comment")]
    _comment: Value,
}

/// A rule's fields with lower-case names. A map would silently drop a repeated one.
struct Fields(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a rule, as an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Fields, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, Value>()? {
            self.0.push((name.to_ascii_lowercase(), value));
        }
        Ok(self)
    }
}

impl Fields {
    fn optional<T>(&self, name: &str, parse: impl Fn(&Value) -> Parsed<T>) -> Parsed<Option<T>> {
        let found = self.0.iter().find(|(field, value)| field == name && !value.is_null());
        let parsed =
            found.map(|(_, value)| parse(value).map_err(|e| format!("{name} is {value}: {e}")));
        parsed.transpose()
    }

    fn required<T>(&self, name: &str, parse: impl Fn(&Value) -> Parsed<T>) -> Parsed<T> {
        self.optional(name, parse)?.ok_or_else(|| format!("the field {name} is missing"))
    }

    fn free_text(&self, name: &str) -> Option<String> {
        self.optional(name, |value| Ok(text(value))).ok().flatten()
    }
}

pub(super) fn read(json: &str) -> Parsed<Vec<Rule>> {
    let document: Document =
        serde_json::from_str(json).map_err(|error| format!("not an errata document: {error}"))?;
    if number::<u32>(&document.version) != Ok(1) {
        return Err(format!("the errata version is {}; this build reads 1", document.version));
    }
    let read_numbered = |(fields, position): (&Fields, usize)| {
        let id = fields.free_text("rule_id");
        let label = id.as_ref().map_or(String::new(), |id| format!(" ({id})"));
        let id = id.unwrap_or_else(|| position.to_string());
        read_rule(&id, fields).map_err(|cause| format!("rule {position}{label}: {cause}"))
    };
    document.rules.iter().zip(1..).map(read_numbered).collect()
}

fn read_rule(id: &str, fields: &Fields) -> Parsed<Rule> {
    let names = || fields.0.iter().map(|(name, _)| name.as_str());
    if let Some(name) = names().find(|name| !FIELDS.contains(name)) {
        return Err(format!("unknown field {name:?}; the fields are {}", FIELDS.join(", ")));
    }
    if let Some(name) = names().duplicates().next() {
        return Err(format!("the field {name} is given twice"));
    }
    let operation = fields.required("operation", operation)?;
    let mut rule = Rule::for_engine(id, &operation, fields.required("engine", number)?);
    rule.comment = fields.free_text("comment").unwrap_or_default();
    rule.knobs = fields.optional("knob", knobs)?.unwrap_or_default();
    rule.since = fields.optional("cudnn_version_start", version)?.flatten();
    rule.until = fields.optional("cudnn_version_end", version)?.flatten();
    rule.archs = fields.optional("arch", archs)?.unwrap_or_default();
    rule.input = fields.optional("input_shape", shape)?.unwrap_or_default();
    rule.filter = fields.optional("filter_shape", shape)?.unwrap_or_default();
    rule.pad = fields.optional("pad", padding)?.unwrap_or_default();
    rule.post_pad = fields.optional("post_pad", padding)?.unwrap_or_default();

    if rule.since.zip(rule.until).is_some_and(|(since, until)| since > until) {
        return Err("cudnn_version_start is after cudnn_version_end".into());
    }
    match (fields.optional("shape_format", is_channels_last)?, rule.input.is_empty()) {
        (None, false) => return Err("input_shape needs a shape_format, NCHW or NHWC".into()),
        (Some(true), false) => rule.input[1..].rotate_right(1),
        _ => {}
    }
    Ok(rule)
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

/// A number, or a number in a string.
fn number<T: std::str::FromStr>(value: &Value) -> Parsed<T> {
    text(value).parse().map_err(|_| "expected a whole number in range".into())
}

/// A list's items, or the value itself.
fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn operation(value: &Value) -> Parsed<String> {
    let tag = value.as_str().map(str::trim).filter(|tag| !tag.is_empty());
    let tag = tag.ok_or("expected a graph's tag, such as \"ConvFwd\"")?;
    if let Some(rest) = super::operations::unknown_part(tag) {
        return Err(format!(
            "no operation's name starts {rest:?}. The convolutions are ConvFwd, ConvBwdData and ConvBwdFilter, and a fusion reads like ConvFwd_ADD_RELU_FWD"
        ));
    }
    Ok(tag.to_owned())
}

fn knobs(value: &Value) -> Parsed<BTreeMap<KnobType, i64>> {
    let settings: Vec<String> = match value {
        Value::Object(map) => map.iter().map(|(knob, v)| format!("{knob}={}", text(v))).collect(),
        _ => one_or_many(value).iter().map(text).filter(|text| !text.is_empty()).collect(),
    };
    let mut knobs = BTreeMap::new();
    for setting in settings {
        let (knob, value) = PlanTag::parse_knob(&setting).map_err(|error| error.to_string())?;
        if knobs.insert(knob, value).is_some_and(|earlier| earlier != value) {
            return Err(format!("all knobs must match, and k{} has two values", knob.0));
        }
    }
    Ok(knobs)
}

fn version(value: &Value) -> Parsed<Option<Version>> {
    match (number::<i64>(value), number(value)) {
        (Ok(-1), _) => Ok(None),
        (_, Ok(version)) => Ok(Some(Version(version))),
        _ => Err("expected -1, or a number such as 91900 for 9.19.0".into()),
    }
}

fn archs(value: &Value) -> Parsed<Vec<u32>> {
    let arch = |item: &Value| {
        let arch = text(item).to_ascii_lowercase().trim_start_matches("sm_").parse().ok();
        arch.filter(|arch| (30..300).contains(arch))
            .ok_or("expected \"sm_90\", 90 or a list".into())
    };
    one_or_many(value).iter().map(arch).collect()
}

fn is_channels_last(value: &Value) -> Parsed<bool> {
    match text(value).to_ascii_uppercase().as_str() {
        "NCHW" => Ok(false),
        "NHWC" => Ok(true),
        _ => Err("expected NCHW or NHWC".into()),
    }
}

fn shape(value: &Value) -> Parsed<Vec<Option<u64>>> {
    sizes(value, 3..=5, 1).ok_or("expected three to five sizes, each positive or -1".into())
}

fn padding(value: &Value) -> Parsed<Vec<Option<u64>>> {
    sizes(value, 1..=3, 0).ok_or("expected a list with a size or -1 for each spatial axis".into())
}

fn sizes(value: &Value, count: RangeInclusive<usize>, least: i64) -> Option<Vec<Option<u64>>> {
    let size = |item: &Value| match number::<i64>(item).ok()? {
        -1 => Some(None),
        size => (size >= least).then_some(Some(size as u64)),
    };
    value.as_array().filter(|sizes| count.contains(&sizes.len()))?.iter().map(size).collect()
}

pub(super) fn write(rules: &[Rule]) -> String {
    let shape = |dims: &[Option<u64>]| {
        dims.iter().map(|size| size.map_or(json!(-1), Value::from)).collect::<Value>()
    };
    let write_rule = |rule: &Rule| {
        let knobs = rule.knobs.iter().map(|(knob, value)| format!("k{}={value}", knob.0));
        let fields = [
            json!(rule.id),
            json!(rule.comment),
            json!(rule.operation),
            json!(rule.engine),
            knobs.collect(),
            json!(rule.since),
            json!(rule.until),
            rule.archs.iter().map(|arch| format!("sm_{arch}")).collect(),
            json!((!rule.input.is_empty()).then_some("NCHW")),
            shape(&rule.input),
            shape(&rule.filter),
            shape(&rule.pad),
            shape(&rule.post_pad),
        ];
        let is_set = |value: &Value| ![Value::Null, json!(""), json!([])].contains(value);
        FIELDS.into_iter().zip(fields).filter(|(_, value)| is_set(value)).collect::<Value>()
    };
    let rules = rules.iter().map(|rule| format!("\n  {}", write_rule(rule))).join(",");
    format!("{{\"version\": 1, \"rules\": [{rules}\n]}}\n")
}
