//! What each level runs.

use std::time::Duration;

use common::catalogue::LESSONS;
use itertools::iproduct;

/// The task whose time is compared between GPUs.
pub const LOAD: &str = "load";
const STRESS: &str = "cudnn_stress";

/// Shapes that once gave a wrong result, a crash or a very slow plan, by their public bug report.
const REPORTED: [(&str, &str); 7] = [
    ("xla-49123", "--input 1,4,3,3 --filter 4,2,1,1 --dtype i8 --layout nhwc"),
    (
        "dreamerv3-19",
        "--op wgrad --input 1280,3,64,64 --filter 48,3,4,4 --pad 1 --stride 2 --dtype f16 --layout nhwc",
    ),
    (
        "pytorch-40275",
        "--input 1,8,5,7,13 --filter 8,8,3,1,1 --pad 1,0,0 --dtype f16 --layout nchw",
    ),
    (
        "onnxruntime-26274",
        "--input 1,32,416,416 --filter 64,32,3,3 --pad 1 --post-pad 0 --stride 2 --dtype f32 --layout nchw",
    ),
    ("equinox-1166", "--op wgrad --input 512,2,502 --filter 1,2,10 --dtype f32 --layout nchw"),
    (
        "pytorch-41382",
        "--op dgrad --input 1,32,80000 --filter 64,32,4 --pad 1 --stride 2 --dtype f32 --layout nchw",
    ),
    (
        "pytorch-34977",
        "--op wgrad --input 100,2048,14,14 --filter 2048,64,3,3 --pad 1 --stride 2 --dtype f16 --layout nhwc",
    ),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Quick,
    Full,
}

common::spelled!(Level { Quick: "quick", Full: "full" });

/// How a task shares its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    /// It may wait for cuDNN's compiler for half a minute, so it runs beside the others.
    Beside,
    Shared,
    /// It is timed, or needs memory for two contexts, so nothing else runs meanwhile.
    Alone,
}

#[derive(Debug, Clone)]
pub struct Task {
    pub name: String,
    pub binary: &'static str,
    pub arguments: Vec<String>,
    /// On this architecture or a newer one, a skip is a failure.
    pub required_from: u32,
    pub sharing: Sharing,
    /// How long it is meant to run, on top of the time limit.
    pub length: Duration,
}

impl Task {
    pub fn is_lesson(&self) -> bool {
        self.binary != STRESS
    }

    fn new(name: &str, binary: &'static str, arguments: &str) -> Task {
        let arguments = arguments.split_whitespace().map(str::to_owned).collect();
        Task {
            name: name.to_owned(),
            binary,
            arguments,
            required_from: 75,
            sharing: Sharing::Shared,
            length: Duration::ZERO,
        }
    }
}

/// `has_causal_calls` says whether the causal lessons will wait for cuDNN's compiler.
pub fn tasks(level: Level, soak: Option<Duration>, has_causal_calls: bool) -> Vec<Task> {
    let mut tasks = Vec::new();
    for lesson in LESSONS {
        let sharing = match lesson.name {
            "run_causal_conv1d" | "run_b2b_causal_conv1d" if has_causal_calls => Sharing::Beside,
            "run_serialized_plan" => Sharing::Alone,
            _ => Sharing::Shared,
        };
        let required_from = if lesson.is_required { 75 } else { u32::MAX };
        let no_cache = if lesson.name == "run_from_heuristics" { "--no-cache" } else { "" };
        // Compiling plans that have a precompiled rival would take the quick level past its 15 s.
        let brief = if level == Level::Quick { "--avoid-compiling" } else { "" };
        tasks.push(Task {
            sharing,
            required_from,
            ..Task::new(lesson.name, lesson.name, &format!("{no_cache} {brief}"))
        });
    }
    // Each of an H100's SMs gets a dozen tiles. On a problem with three each, two cards differed by 21%.
    tasks.push(Task {
        sharing: Sharing::Alone,
        ..Task::new(LOAD, STRESS, "--first --input 128,64,28,28 --filter 256,64,3,3 --pad 1")
    });

    if level == Level::Full {
        let types = [("f64", 75), ("f32", 75), ("f16", 75), ("bf16", 80)];
        let floats = iproduct!(["fprop", "dgrad", "wgrad"], types, ["nchw", "nhwc"]);
        let narrow = [
            (("i8", 75), "nhwc"),
            (("i8", 75), "nchw4"),
            (("i8", 75), "nchw32"),
            (("f8", u32::MAX), "nhwc"),
        ];
        for (op, (dtype, required_from), layout) in
            floats.chain(narrow.map(|(dtype, layout)| ("fprop", dtype, layout)))
        {
            let arguments = format!("--op {op} --dtype {dtype} --layout {layout} --fill integers");
            tasks.push(Task {
                required_from,
                ..Task::new(&format!("sweep-{op}-{dtype}-{layout}"), STRESS, &arguments)
            });
        }
        for (report, flags) in REPORTED {
            // cuDNN may refuse these outright, which is how it fixed some of them.
            tasks.push(Task {
                required_from: u32::MAX,
                ..Task::new(
                    &format!("reported-{report}"),
                    STRESS,
                    &format!("{flags} --fill integers"),
                )
            });
        }
    }
    if let Some(length) = soak {
        let arguments = format!(
            "--soak {}ms --input 32,1024,28,28 --filter 512,1024,3,3 --pad 1",
            length.as_millis()
        );
        tasks.push(Task {
            sharing: Sharing::Alone,
            length,
            ..Task::new("soak", STRESS, &arguments)
        });
    }
    tasks
}
