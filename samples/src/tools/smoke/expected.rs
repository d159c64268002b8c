//! What an operator says that the machine should have.

use clap::Args;
use cudnn::Version;
use itertools::Itertools;
use tools::machine::checkup::Checkup;

use crate::result::Fault;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Expected {
    /// Fail unless CUDA sees exactly this many GPUs
    #[arg(long, value_name = "N")]
    expect_gpus: Option<usize>,
    /// Fail unless every GPU's name has these words, such as H100 or "H100 80GB"
    #[arg(long, value_name = "WORDS", value_parser = model)]
    expect_model: Option<String>,
    /// Fail unless the driver's version starts so, such as 580 or 580.95.05
    #[arg(long, value_name = "VERSION", value_parser = version)]
    expect_driver: Option<String>,
    /// Fail unless cuDNN's version starts so, such as 9.19 or 91900
    #[arg(long, value_name = "VERSION", value_parser = version)]
    expect_cudnn: Option<String>,
}

fn words(name: &str) -> Vec<String> {
    name.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    version.trim().split('.').map(|part| part.parse().ok()).collect()
}

fn model(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|text| !words(text).is_empty())
        .ok_or("expected a name, such as H100")
}

fn version(text: &str) -> Result<String, &'static str> {
    numbers(text)
        .map(|_| text.trim().to_owned())
        .ok_or("expected numbers with dots between, such as 9.19")
}

impl Expected {
    /// Each difference. `profile` is the model that was planned for, if no GPU was asked for.
    /// What a broken machine cannot tell is none, since that machine is reported as not tested.
    pub fn differences(
        &self,
        checkup: &Checkup,
        on_gpus: bool,
        profile: Option<&str>,
    ) -> Vec<Fault> {
        let mut faults = Vec::new();
        let mut differs = |gpu, message| faults.push(Fault { gpu, message });
        let (found, can_tell) = (checkup.gpus.len(), !on_gpus || checkup.errors().count() == 0);
        if let Some(count) =
            self.expect_gpus.filter(|&count| count != found && (found > 0 || !on_gpus))
        {
            differs(None, format!("--expect-gpus is {count}, and the number found is {found}"));
        }
        let models = match on_gpus {
            true => checkup.gpus.iter().map(|gpu| (Some(gpu.index), &*gpu.name)).collect(),
            false => vec![(None, profile.unwrap_or("none"))],
        };
        for (wanted, (gpu, name)) in self.expect_model.iter().cartesian_product(models) {
            if !words(wanted).iter().all(|word| words(name).contains(word)) {
                differs(gpu, format!("--expect-model is {wanted}, and the model is {name}"));
            }
        }
        let driver = checkup.driver.as_ref().and_then(|driver| driver.version.clone());
        let cudnn =
            checkup.in_use().and_then(|install| Some(Version(install.version?).to_string()));
        // cudnnGetVersion's one number is what PyTorch prints.
        let dotted = |text: &String| {
            text.parse()
                .ok()
                .filter(|&number| number >= 1000)
                .map_or(text.clone(), |number| Version(number).to_string())
        };
        for (what, wanted, found) in [
            ("driver", self.expect_driver.clone(), driver),
            ("cudnn", self.expect_cudnn.as_ref().map(dotted), cudnn),
        ] {
            let Some(wanted) = wanted.filter(|_| can_tell || found.is_some()) else { continue };
            // A wheel's version has a fourth number, which the library does not know.
            let both = numbers(&wanted).zip(found.as_deref().and_then(numbers));
            if !both.is_some_and(|(wanted, found)| wanted.iter().zip(found).all(|(a, b)| *a == b)) {
                differs(
                    None,
                    format!(
                        "--expect-{what} is {wanted}, and the version is {}",
                        found.as_deref().unwrap_or("unknown")
                    ),
                );
            }
        }
        faults
    }
}
