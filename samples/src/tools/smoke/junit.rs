//! The report as JUnit XML.

use std::time::Duration;

use common::report::status::Status;
use itertools::Itertools;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use crate::report::Report;

pub fn junit(report: &Report) -> anyhow::Result<String> {
    let status_of = |status: Status, reason: &str, log: &str| {
        let mut case = match status {
            Status::Passed => return TestCaseStatus::success(),
            Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::Unavailable | Status::Invalid => {
                TestCaseStatus::non_success(NonSuccessKind::Error)
            }
            // A plan or a host result is no GPU result, and must not show as green.
            Status::Skipped | Status::Planned | Status::HostOnly => TestCaseStatus::skipped(),
        };
        case.set_message(format!("{status}: {reason}")).set_description(log);
        case
    };
    let driver = report.checkup.driver.clone().unwrap_or_default();
    let mut properties = vec![
        ("host".to_owned(), report.stamp.host.clone()),
        ("time".into(), report.stamp.time.clone()),
        ("version".into(), report.stamp.version.into()),
        ("cudnn_version".into(), report.cudnn_version.iter().join("")),
        ("driver_version".into(), driver.version.unwrap_or_default()),
        ("cuda_version".into(), driver.cuda_version.iter().join("")),
    ];
    for gpu in &report.checkup.gpus {
        let fields = [("name", &gpu.name), ("uuid", &gpu.uuid), ("pci_address", &gpu.pci_address)];
        properties.extend(
            fields.map(|(field, value)| (format!("gpu{}.{field}", gpu.index), value.clone())),
        );
    }

    let mut suite = TestSuite::new("cudnn_smoke");
    suite.add_properties(properties.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    for result in &report.results {
        let log = result
            .log
            .as_ref()
            .map_or(String::new(), |log| format!("{log}\nTo reproduce: {}", result.command));
        let mut case = TestCase::new(
            &result.sample,
            status_of(result.status, result.reason.as_deref().unwrap_or("no GPU was tested"), &log),
        );
        case.set_classname(result.place()).set_time(Duration::from_secs_f64(result.seconds));
        suite.add_test_case(case);
    }
    // A run can fail with no failed sample, and CI must see that too.
    if report.status.code() != 0
        && report.results.iter().all(|result| result.status != Status::Failed)
    {
        let status = if report.status == Status::Skipped { Status::Failed } else { report.status };
        suite.add_test_case(TestCase::new(
            "verdict",
            status_of(status, &report.reason, &report.checkup.findings.iter().join("\n")),
        ));
    }
    let mut whole = quick_junit::Report::new("cudnn_smoke");
    whole.add_test_suite(suite);
    Ok(whole.to_string()?)
}
