//! Grades an answer by what it means. `cudnn_learn` compiles a learner's file with a call of [`grade`].

mod configs;
mod graphs;

use std::process::ExitCode;

use cudnn::{Cudnn, DeviceProfile, EngineConfig, GraphBuilder, Needs, Target};

/// The function `answer` of an exercise's file.
#[derive(Clone, Copy)]
pub enum Answer {
    Graph(fn() -> GraphBuilder),
    Keep(fn(&EngineConfig) -> bool),
}

pub struct Exercise {
    /// Its file's name, without `.rs`.
    pub name: &'static str,
    pub title: &'static str,
    pub model: Answer,
    /// The input whose strides are the task, if there is one.
    strided: Option<&'static str>,
}

macro_rules! exercises {
    ($($module:ident, $name:literal, $kind:ident, $strided:expr, $title:literal;)*) => {
        $(mod $module {
            include!(concat!("../../answers/", $name, ".rs"));
        })*

        /// In the order in which they are done.
        pub const ALL: &[Exercise] = &[$(
            Exercise { name: $name, title: $title, model: Answer::$kind($module::answer), strided: $strided },
        )*];
    };
}

exercises! {
    strides, "01_strides", Graph, Some("x"), "Give a tensor its strides";
    padding, "02_padding", Graph, None, "Pad a convolution";
    stride_and_dilation, "03_stride_and_dilation", Graph, None, "Step and spread a filter";
    groups, "04_groups", Graph, None, "Cut the channels into groups";
    bias_and_relu, "05_bias_and_relu", Graph, None, "Fuse a bias and a ReLU";
    no_plan, "06_no_plan", Graph, None, "Find out why a graph has no plan";
    gradients, "07_gradients", Graph, None, "Compute a weight gradient";
    matmul, "08_matmul", Graph, Some("w"), "Transpose a matrix with no copy";
    norm, "09_norm", Graph, None, "Normalise as Llama does";
    attention_mask, "10_attention_mask", Graph, None, "Mask attention";
    repeatable, "11_repeatable", Keep, None, "Keep the plans that repeat";
    wrong_plan, "12_wrong_plan", Keep, None, "Find the wrong plans";
}

/// The exit code for an answer that could not be graded to the end.
pub const NO_CUDNN: u8 = 3;

enum Failure {
    Wrong(String),
    NoCudnn(String),
}

impl From<cudnn::Error> for Failure {
    fn from(error: cudnn::Error) -> Failure {
        Failure::Wrong(format!("The graph is not finished, or has a mistake: {error}."))
    }
}

fn h100() -> Result<Target, Failure> {
    let open =
        || Ok(DeviceProfile::bundled(Cudnn::find_for(Needs::profile(None))?, "h100")?.into());
    open().map_err(|error: cudnn::Error| Failure::NoCudnn(error.to_string()))
}

/// Prints what is right or what differs, for the exercise at this place in [`ALL`].
pub fn grade(index: usize, answer: Answer) -> ExitCode {
    let verdict = match (answer, ALL[index].model) {
        (Answer::Graph(answer), Answer::Graph(model)) => {
            graphs::grade(&answer(), &model(), ALL[index].strided)
        }
        (Answer::Keep(answer), Answer::Keep(model)) => {
            configs::grade(answer, model, ALL[index].name.ends_with("wrong_plan"))
        }
        _ => Err(Failure::Wrong("That answers another exercise.".into())),
    };
    let (code, text) = match verdict {
        Ok(praise) => (0, praise),
        Err(Failure::Wrong(difference)) => (1, difference),
        Err(Failure::NoCudnn(cause)) => (
            NO_CUDNN,
            format!(
                "The rest of the grading needs cuDNN, which scripts/fetch_cudnn.sh fetches: {cause}"
            ),
        ),
    };
    println!("{text}");
    code.into()
}
