use super::*;
use crate::Version;

fn forms() -> Errata {
    Errata::from_json(include_str!("../../tests/data/errata-forms.json")).unwrap()
}

fn subject(tag: &str, version: u32, arch: u32) -> Subject {
    let shapes = (vec![1, 32, 128, 64], vec![8, 32, 3, 3]);
    let mut subject = Subject::new(tag.parse().unwrap(), Version(version), arch);
    (subject.input, subject.filter) = shapes;
    subject
}

fn one_rule(fields: &str) -> Result<Errata> {
    Errata::from_json(&format!(r#"{{"version": 1, "rules": [{{"rule_id": "r", {fields}}}]}}"#))
}

#[test]
fn every_form_means_what_it_says() {
    let cases = [
        ("ConvBwdFilter_eng20_k2=1", 91900, 90, Some("whole-engine")),
        ("ConvBwdFilter_eng20", 7999, 90, None),
        ("ConvBwdFilter_eng2", 91900, 90, None),
        ("ConvFwd_eng20", 91900, 90, None),
        ("ConvFwd_eng67_k2=5_k3=0_k25=1", 91900, 90, Some("knob-array")),
        ("ConvFwd_eng67_k2=5", 91900, 90, None),
        ("ConvFwd_eng46_k2=4_k5=2", 91900, 90, Some("knob-object")),
        ("ConvFwd_eng46_k2=41_k5=2", 91900, 90, None),
        ("ConvFwd_eng70_k2=1", 91900, 90, Some("knob-string")),
        ("ConvFwd_eng70_k2=12", 91900, 90, None),
        ("ConvFwd_ADD_ADD_RELU_FWD_eng10", 8900, 90, Some("older-tag")),
        ("ConvFwd_ADD_ADD_RELU_FWD_eng10", 8902, 90, None),
        ("ConvFwd_eng10", 8900, 90, None),
        ("ConvBwdData_eng25", 91900, 90, Some("by-shape")),
        ("ConvFwd_eng5", 92301, 86, Some("one-architecture")),
        ("ConvFwd_eng5", 92301, 90, None),
        ("ConvFwd_eng5", 92300, 86, None),
    ];
    let errata = forms();
    for (tag, version, arch, rule) in cases {
        let blocked = errata.blocks(&subject(tag, version, arch));
        assert_eq!(blocked.map(|rule| rule.id.as_str()), rule, "{tag} on {version}, sm_{arch}");
    }
}

#[test]
fn a_wildcard_does_not_forget_an_earlier_mismatch() {
    let mut plan = subject("ConvBwdData_eng25", 91900, 90);
    plan.input[0] = 2;
    assert_eq!(forms().rules[5].mismatch(&plan), Some("input_shape"));
}

#[test]
fn nhwc_shapes_and_any_letter_case_are_read() {
    let errata = one_rule(
        r#""Operation": "convfwd", "ENGINE": "1", "arch": ["SM_80", 90], "knob": "",
           "shape_format": "nhwc", "input_shape": [1, 128, -1, 32]"#,
    );
    assert!(errata.unwrap().blocks(&subject("ConvFwd_eng1", 91900, 90)).is_some());
}

#[test]
fn the_predicate_must_agree() {
    let plan = subject("ConvBwdFilter_eng20", 91900, 90);
    assert!(forms().blocks_if(&plan, |_| false).is_none());
}

#[test]
fn a_bad_field_names_the_rule_and_the_field() {
    for (extra, field) in [
        (r#""knobs": ["k2=4"]"#, "knobs"),
        (r#""knob": ["k2=4", "k2=5"]"#, "knob"),
        (r#""knob": 4"#, "knob"),
        (r#""engine": 2"#, "engine is given twice"),
        (r#""cudnn_version_end": "9.19""#, "cudnn_version_end"),
        (r#""cudnn_version_start": 2, "cudnn_version_end": 1"#, "cudnn_version_start"),
        (r#""arch": "hopper""#, "arch"),
        (r#""input_shape": [1, 2, 3, 4]"#, "shape_format"),
        (r#""shape_format": "CHWN""#, "shape_format"),
        (r#""filter_shape": [1, 0, 3, 3]"#, "filter_shape"),
        (r#""post_pad": [0, -2]"#, "post_pad"),
    ] {
        let message = one_rule(&format!(r#""operation": "ConvFwd", "engine": 1, {extra}"#));
        let message = message.unwrap_err().to_string();
        assert!(message.starts_with("rule 1 (r): ") && message.contains(field), "{message}");
    }
    assert!(one_rule(r#""operation": "ConvFwd""#).unwrap_err().to_string().contains("engine"));
    let with_operation = |name: &str| one_rule(&format!(r#""operation": "{name}", "engine": 1"#));
    for typo in ["ConvForward", "wgrad", "CnovFwd", "Fwd", "_", "é", "ConvFwd_ADD_RELUU_FWD"] {
        assert!(with_operation(typo).is_err(), "{typo}");
    }
    assert!(with_operation("Matmul_ADD_SQUARE_TanhFwd_Reduction").is_ok());
    for document in ["", "[]", r#"{"version": 2, "rules": []}"#, r#"{"version": 1, "rule": []}"#] {
        assert!(Errata::from_json(document).is_err(), "{document}");
    }
}

#[test]
fn written_rules_read_back() {
    let mut errata = forms();
    let plan = subject("ConvFwd_eng3_k2=7", 91900, 90);
    errata.rules.push(Rule::for_exactly("found \"here\"", &plan));
    assert_eq!(Errata::from_json(&errata.to_json()).unwrap(), errata);
    assert!(errata.blocks(&plan).is_some());
    assert!(errata.blocks(&subject("ConvFwd_eng3_k2=7", 91901, 90)).is_none());
}

#[test]
fn a_rule_for_a_1d_problem_has_four_sizes_and_one_with_three_still_holds() {
    let mut subject = Subject::new("ConvFwd_eng5".parse().unwrap(), crate::Version(91900), 90);
    (subject.input, subject.filter) = (vec![2, 4, 99], vec![8, 4, 3]);
    let mut rule = Rule::for_exactly("flat", &subject);
    assert_eq!([&rule.input, &rule.filter], [&[2, 4, 1, 99].map(Some), &[8, 4, 1, 3].map(Some)]);
    assert_eq!(rule.mismatch(&subject), None);
    rule.input.remove(2);
    assert_eq!(rule.mismatch(&subject), None);
}

#[test]
fn cudnn_frontends_own_tags_load() {
    for tag in ["Dgrad_Drelu_BN_Bwd", "BnFinalize", "Resample_fwd", "Norm_Bwd", "RngOperation"] {
        let text = format!(r#"{{"version": 1, "rules": [{{"operation": "{tag}", "engine": 0}}]}}"#);
        assert_eq!(Errata::from_json(&text).unwrap().rules[0].operation, tag);
    }
}
