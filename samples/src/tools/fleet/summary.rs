//! The whole fleet's result, as JSON and as one screen.

use common::report::output::count;
use common::report::status::Status;
use common::say;
use itertools::Itertools;
use serde::Serialize;

use crate::hostlist::compress;
use crate::outlier::{Kind, Outlier};

/// Of each kind so many causes are shown, and of each cause so many examples.
const CAUSES_SHOWN: usize = 5;
const EXAMPLES_SHOWN: usize = 3;

#[derive(Default, Serialize)]
pub struct Summary {
    pub schema: u32,
    pub status: Status,
    pub reason: String,
    /// With those that left no report that can be read.
    pub nodes: usize,
    /// The nodes whose reports show that they passed.
    pub passed: usize,
    pub gpus: usize,
    pub outliers: Vec<Outlier>,
    pub notes: Vec<String>,
}

/// Outliers with one cause.
#[derive(Serialize)]
pub struct Group<'a> {
    pub kind: Kind,
    pub cause: &'a str,
    pub hosts: String,
    pub members: Vec<&'a Outlier>,
}

impl Summary {
    /// By kind, and the largest first.
    pub fn groups(&self) -> Vec<Group<'_>> {
        let groups = self
            .outliers
            .iter()
            .into_group_map_by(|outlier| (outlier.kind, &*outlier.cause))
            .into_iter();
        groups
            .map(|((kind, cause), members)| Group {
                kind,
                cause,
                hosts: compress(members.iter().map(|outlier| &*outlier.host)),
                members,
            })
            .sorted_by_key(|group| {
                (group.kind, std::cmp::Reverse(group.members.len()), group.cause)
            })
            .collect()
    }

    /// The nodes to run again.
    pub fn unpassed(&self) -> Vec<String> {
        let unpassed = self.outliers.iter().filter(|outlier| outlier.calls_for_another_run());
        unpassed.map(|outlier| outlier.host.clone()).unique().collect()
    }

    /// The odd nodes, as `scontrol` takes them.
    pub fn odd_hosts(&self) -> String {
        compress(self.outliers.iter().map(|outlier| &*outlier.host))
    }

    pub fn print(&self) {
        // A report's text must not move the cursor.
        let line = |text: String| say!("{}", text.replace(char::is_control, " "));
        let brief = |text: &str| {
            if text.chars().count() > 200 {
                text.chars().take(200).chain(['…']).collect()
            } else {
                text.to_owned()
            }
        };
        line(self.reason.clone());
        for groups in self.groups().chunk_by(|a, b| a.kind == b.kind) {
            let kind = groups[0].kind.to_string().replace('_', " ");
            let (shown, rest) = groups.split_at(groups.len().min(CAUSES_SHOWN));
            say!("");
            for Group { cause, hosts, members, .. } in shown {
                line(format!("{kind:<11} {hosts}: {}", brief(cause)));
                let telling = members
                    .iter()
                    .filter(|outlier| outlier.gpu.is_some() || outlier.message != *cause)
                    .collect_vec();
                for Outlier { host, gpu, message, .. } in telling.iter().take(EXAMPLES_SHOWN) {
                    let gpu = gpu.map_or(String::new(), |gpu| format!(" GPU {gpu}"));
                    let detail = message
                        .strip_prefix(cause)
                        .map_or(format!(": {message}"), |rest| rest.replacen(". ", ", ", 1));
                    line(format!("{:13}{host}{gpu}{}", "", brief(&detail)));
                }
                if telling.len() > EXAMPLES_SHOWN {
                    say!("{:13}and {} more", "", telling.len() - EXAMPLES_SHOWN);
                }
            }
            if !rest.is_empty() {
                let hosts = compress(
                    rest.iter().flat_map(|group| &group.members).map(|outlier| &*outlier.host),
                );
                line(format!(
                    "{kind:<11} {hosts}: {}, which --json and --html list",
                    count(rest.len(), "other cause")
                ));
            }
        }
        self.notes.iter().for_each(|note| line(format!("note        {note}")));
        if !self.outliers.is_empty() {
            say!("");
            line(format!("odd nodes   {}", self.odd_hosts()));
        }
    }
}
