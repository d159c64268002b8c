//! Engines, filters, caches and saved plans.

use cudnn::errata::{Errata, Rule};
use cudnn::*;

use crate::support::{graph, handle, library, load, plans, profile};

const A: Search = Search::Heuristic(Heuristic::A);

#[test]
#[ignore = "needs cuDNN"]
fn every_offered_tag_names_its_plan_again() {
    let graph = graph(&profile("GPU"), 8);
    let plans = plans(&graph, &PlanFilter::new());
    assert!(plans.iter().any(|plan| plan.tag().knobs.len() > 1));
    for plan in plans {
        let again =
            graph.config(&plan.tag().to_string().parse().unwrap()).unwrap().build().unwrap();
        assert_eq!((again.tag(), again.workspace_bytes()), (plan.tag(), plan.workspace_bytes()));
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn filters_leave_out_what_they_name() {
    let graph = graph(&profile("GPU"), 8);
    let all = plans(&graph, &PlanFilter::new());
    let no_tf32 = plans(&graph, &PlanFilter::new().without_tf32());
    let no_workspace = plans(&graph, &PlanFilter::new().max_workspace(0));
    assert!(
        (1..all.len()).contains(&no_tf32.len()) && (1..all.len()).contains(&no_workspace.len())
    );
    assert!(no_tf32.iter().all(|plan| !plan.notes().has(NumericalNote::TENSOR_CORE)));
    assert!(no_workspace.iter().all(|plan| plan.workspace_bytes() == 0));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_filter_leaves_out_what_would_compile() {
    let half =
        |name, dims: &[u64]| (name, TensorSpec::new(DataType::F16, dims, Layout::ChannelsFirst));
    let (x, w) = (half("x", &[2, 64, 28, 28]), half("w", &[64, 1, 3, 3]));
    let depthwise =
        Graph::function("y", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, Conv::new(2).pad(&[1, 1])));
    let configs = depthwise.build(&handle().into()).unwrap().heuristics(&Heuristic::ALL).unwrap();
    let compiled = configs.iter().find(|config| config.notes().compiles_at_run_time()).unwrap();
    let precompiled = PlanFilter::new().without_behavior(BehaviorNote::RUNTIME_COMPILATION);
    assert!(matches!(precompiled.build(compiled).plan, Err(Rejection::Filtered(_))));

    // A filter's earlier answer does not outlive a change that rules out the precompiled rivals.
    let avoiding = PlanFilter::new().avoid_compiling();
    assert!(matches!(avoiding.build(compiled).plan, Err(Rejection::Filtered(_))));
    let rivals = configs.iter().filter(|config| !config.notes().compiles_at_run_time());
    let rules =
        rivals.map(|rival| Rule::for_engine("test", "ConvFwd", rival.tag().engine)).collect();
    let without_rivals = avoiding.with_errata(Errata { rules }).build(compiled);
    assert!(!matches!(without_rivals.plan, Err(Rejection::Filtered(_))));
}

#[test]
#[ignore = "needs cuDNN"]
fn causal_calls_refuse_what_would_fault_or_overflow() {
    use cudnn::causal::{Activation, B2b, Calls, Conv1d, Element, FIRST_VERSION, Layout, Sizes};
    let cudnn = profile("GPU").cudnn();
    let Ok(calls) = Calls::of(cudnn) else { return assert!(cudnn.version() < FIRST_VERSION) };
    let sizes = Sizes { batch: 2, dim: 8, seq_len: 64, element: Element::F16 };
    let huge = Sizes { dim: 1 << 15, seq_len: 1 << 15, ..sizes };
    let conv = |sizes, width, layout| {
        calls.supports(&Conv1d { sizes, width, layout, activation: Activation::Silu })
    };
    assert!(conv(sizes, 256, Layout::Ncw).is_ok());
    let thrice = calls.supports_b2b(&B2b {
        sizes: Sizes { batch: 1, ..huge },
        proj_width: 3,
        mixer_width: 7,
    });
    for refused in [
        conv(sizes, 129, Layout::Nwh),
        conv(sizes, 1, Layout::Ncw),
        conv(huge, 4, Layout::Ncw),
        thrice,
    ] {
        assert!(refused.unwrap_err().is_not_supported());
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn a_cache_serves_only_its_own_key_and_never_a_blocked_plan() {
    let (folder, any, target) = (tempfile::tempdir().unwrap(), PlanFilter::new(), profile("GPU"));
    let cache = || PlanCache::at(folder.path().join("plans.json"));
    let hit =
        |graph: &Graph, search, filter: &PlanFilter| match cache().lookup(graph, search, filter) {
            Lookup::Hit(plan) => Some(plan.tag().clone()),
            Lookup::Miss(_) => None,
        };
    let ours = graph(&target, 8);
    let plans = plans(&ours, &any);
    cache().store(&plans[0], A, &any).unwrap();
    assert_eq!(hit(&graph(&target, 8), A, &any).as_ref(), Some(plans[0].tag()));

    let errata = Errata { rules: vec![Rule::for_engine("test", "ConvFwd", plans[0].tag().engine)] };
    assert_eq!(hit(&ours, A, &any.clone().with_errata(errata)), None);
    assert_eq!(hit(&ours, A, &any.clone().max_workspace(1 << 40)), None);
    assert_eq!(hit(&ours, Search::Heuristic(Heuristic::B), &any), None);
    assert_eq!(hit(&graph(&target, 9), A, &any), None);
    assert_eq!(hit(&graph(&profile("another GPU"), 8), A, &any), None);

    let mut patient = cache().after_wins(2);
    assert_eq!(patient.store(&plans[1], Search::Tuned, &any).unwrap(), Stored::AfterMoreWins(1));
    assert_eq!(hit(&ours, A, &any).as_ref(), Some(plans[0].tag()));
    assert_eq!(patient.store(&plans[1], Search::Tuned, &any).unwrap(), Stored::Yes);
    assert_eq!(hit(&ours, A, &any).as_ref(), Some(plans[1].tag()));
}

#[test]
#[ignore = "needs cuDNN"]
fn a_saved_plan_loads_only_where_it_was_built() {
    let (file, ours) = (tempfile::NamedTempFile::new().unwrap(), graph(&profile("GPU"), 8));
    let plan = plans(&ours, &PlanFilter::new()).remove(0);
    SavedPlan::of(&plan).unwrap().write(file.path()).unwrap();
    let saved = SavedPlan::read(file.path()).unwrap();
    assert_eq!(load(&saved, &ours).unwrap().workspace_bytes(), plan.workspace_bytes());
    for other in [graph(&profile("GPU"), 9), graph(&profile("another GPU"), 8)] {
        assert!(matches!(load(&saved, &other), Err(Error::Invalid(_))));
    }
    let text = std::fs::read_to_string(file.path()).unwrap();
    std::fs::write(file.path(), text.replace("28", "29")).unwrap();
    assert!(SavedPlan::read(file.path()).unwrap_err().to_string().contains("checksum"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_profile_of_the_gpu_plans_but_shares_no_cache_entry() {
    let (handle, any) = (handle(), PlanFilter::new());
    let described =
        DeviceProfile::from_json(library(), &DeviceProfile::of(&handle).unwrap().to_json())
            .unwrap();
    let mut cache = PlanCache::in_memory();
    cache.store(&plans(&graph(&described.into(), 8), &any)[0], A, &any).unwrap();
    assert!(matches!(cache.lookup(&graph(&handle.into(), 8), A, &any), Lookup::Miss(Miss::Absent)));
}
