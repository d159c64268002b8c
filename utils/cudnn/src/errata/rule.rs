//! One rule, and what it is matched against.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Graph, GraphBuilder, KnobType, PlanTag, Version};

/// What rules are matched against: a plan, and where it would run.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Subject {
    /// The plan's tag.
    pub tag: PlanTag,
    /// The cuDNN that is loaded, not the one that was compiled against.
    pub cudnn_version: Version,
    /// The GPU's compute capability.
    pub arch: u32,
    /// The convolution's x, as N, C, spatial sizes. Empty if there is none.
    pub input: Vec<u64>,
    /// Its w, as K, C, spatial sizes.
    pub filter: Vec<u64>,
    /// Its padding at the start of each spatial axis.
    pub pad: Vec<u64>,
    /// Its padding at their ends.
    pub post_pad: Vec<u64>,
}

impl Subject {
    /// A plan with no shapes.
    pub fn new(tag: PlanTag, cudnn_version: Version, arch: u32) -> Self {
        let [input, filter, pad, post_pad] = Default::default();
        Subject { tag, cudnn_version, arch, input, filter, pad, post_pad }
    }

    /// A plan of `graph`.
    pub fn of(graph: &Graph, tag: &PlanTag) -> Self {
        let target = graph.target();
        Subject::new(tag.clone(), target.cudnn().version(), target.arch()).in_graph(graph.source())
    }

    /// The same plan, with the shapes and padding of the first convolution in `graph`.
    pub fn in_graph(mut self, graph: &GraphBuilder) -> Self {
        if let Some(([x, w, _], padding)) = graph.first_convolution().zip(graph.padding()) {
            (self.input, self.filter) = (x.spec.dims().to_vec(), w.spec.dims().to_vec());
            [self.pad, self.post_pad] = padding.map(<[u64]>::to_vec);
        }
        self
    }
}

/// One rule. It matches when all its conditions hold; an empty or absent one always does.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// Its `rule_id`, or its position in the file.
    pub id: String,
    /// Free text.
    pub comment: String,
    /// The whole graph's tag.
    pub operation: String,
    /// The engine's global index.
    pub engine: u32,
    /// Knobs that the plan must have, with these values.
    pub knobs: BTreeMap<KnobType, i64>,
    /// The first version that it applies to.
    pub since: Option<Version>,
    /// The first version that it no longer applies to.
    pub until: Option<Version>,
    /// The architectures that it applies to.
    pub archs: Vec<u32>,
    /// x as N, C, spatial sizes. `None` matches any size.
    pub input: Vec<Option<u64>>,
    /// w as K, C, spatial sizes.
    pub filter: Vec<Option<u64>>,
    /// The padding at the start of each spatial axis.
    pub pad: Vec<Option<u64>>,
    /// The padding at their ends.
    pub post_pad: Vec<Option<u64>>,
}

impl Rule {
    /// A rule that blocks one engine everywhere.
    pub fn for_engine(id: &str, operation: &str, engine: u32) -> Self {
        Rule {
            id: id.to_owned(),
            comment: String::new(),
            operation: operation.to_owned(),
            engine,
            knobs: BTreeMap::new(),
            since: None,
            until: None,
            archs: Vec::new(),
            input: Vec::new(),
            filter: Vec::new(),
            pad: Vec::new(),
            post_pad: Vec::new(),
        }
    }

    /// The narrowest rule that blocks `subject`: its knobs, version, architecture, shapes and padding.
    pub fn for_exactly(id: &str, subject: &Subject) -> Self {
        let exact = |dims: &[u64]| with_height(dims).into_iter().map(Some).collect();
        Rule {
            knobs: subject.tag.knobs.clone(),
            since: Some(subject.cudnn_version),
            until: Some(Version(subject.cudnn_version.0 + 1)),
            archs: vec![subject.arch],
            input: exact(&subject.input),
            filter: exact(&subject.filter),
            pad: subject.pad.iter().copied().map(Some).collect(),
            post_pad: subject.post_pad.iter().copied().map(Some).collect(),
            ..Rule::for_engine(id, &subject.tag.operations, subject.tag.engine)
        }
    }

    /// The first field that keeps this rule from matching, or `None` if it matches.
    pub fn mismatch(&self, subject: &Subject) -> Option<&'static str> {
        let Subject { tag, cudnn_version, arch, input, filter, pad, post_pad } = subject;
        let conditions = [
            ("operation", tag.has_operations(&self.operation)),
            ("engine", tag.engine == self.engine),
            ("knob", self.knobs.iter().all(|(knob, value)| tag.knobs.get(knob) == Some(value))),
            ("cudnn_version_start", self.since.is_none_or(|since| *cudnn_version >= since)),
            ("cudnn_version_end", self.until.is_none_or(|until| *cudnn_version < until)),
            ("arch", self.archs.is_empty() || self.archs.contains(arch)),
            ("input_shape", shape_matches(&self.input, input)),
            ("filter_shape", shape_matches(&self.filter, filter)),
            ("pad", sizes_match(&self.pad, pad)),
            ("post_pad", sizes_match(&self.post_pad, post_pad)),
        ];
        conditions.into_iter().find(|(_, holds)| !holds).map(|(field, _)| field)
    }
}

/// cudnn-frontend reads four sizes, and frameworks give it a 1-D problem with a height of 1.
fn with_height(dims: &[u64]) -> Vec<u64> {
    if let &[n, c, length] = dims { vec![n, c, 1, length] } else { dims.to_vec() }
}

fn shape_matches(pattern: &[Option<u64>], dims: &[u64]) -> bool {
    let is_flat = matches!(pattern, [_, _, Some(1), _]);
    if is_flat { sizes_match(pattern, &with_height(dims)) } else { sizes_match(pattern, dims) }
}

fn sizes_match(pattern: &[Option<u64>], sizes: &[u64]) -> bool {
    let each = pattern.iter().zip(sizes).all(|(want, size)| want.is_none_or(|w| w == *size));
    pattern.is_empty() || (pattern.len() == sizes.len() && each)
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "errata rule {}", self.id)?;
        if self.comment.is_empty() { Ok(()) } else { write!(f, " ({})", self.comment) }
    }
}
