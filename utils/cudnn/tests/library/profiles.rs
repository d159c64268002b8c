//! What a device profile plans, offers and refuses.

use cudnn::*;

use crate::support::bundled;

/// gelu(conv(x, w)), which only run-time compiled engines take.
fn fused(target: &Target, dtype: DataType, layout: Layout) -> Graph {
    let named = |name, dims: &[u64]| (name, TensorSpec::new(dtype, dims, layout));
    let (x, w) = (named("x", &[8, 32, 28, 28]), named("w", &[64, 32, 3, 3]));
    let graph = Graph::function("y", [&x, &w], |g, [x, w]| {
        let t = g.conv_fprop(x, w, Conv::new(2));
        g.pointwise(Pointwise::Gelu, &[t])
    });
    graph.build(target).unwrap()
}

#[test]
#[ignore = "needs cuDNN"]
fn every_bundled_profile_accepts_a_compiled_fusion() {
    for profile in DeviceProfile::BUNDLED {
        let target = bundled(profile.name);
        let graph = fused(&target, DataType::F16, Layout::ChannelsLast);
        let filter = PlanFilter::new().without_compiling_for_profiles();
        let candidates = filter.build_first(&graph.heuristics(&Heuristic::ALL).unwrap());
        assert!(candidates.first_accepted().is_some(), "{}", profile.name);
        assert_eq!(target.arch(), profile.arch);
    }
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_compiled_configs_are_offered_unbuilt_and_no_driver_appears() {
    let graph = fused(&bundled("h100"), DataType::F16, Layout::ChannelsLast);
    let config = &graph.heuristics(&Heuristic::ALL).unwrap()[0];
    let offered = PlanFilter::new().build_with(config, |_| panic!("it was compiled"));
    assert!(matches!(offered.plan, Err(Rejection::Offered { workspace: Some(_) })));
    assert!(matches!(config.build(), Err(Error::NeedsDriver(_))));

    assert!(gpu::Driver::load().unwrap_err().is_driver_absent());
    assert!(mapped_libraries().iter().all(|file| !file.to_string_lossy().contains("libcuda.")));
    // SAFETY: the name now leads to our own library, whose functions take any arguments.
    let status = unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        library.get::<extern "C" fn(u32) -> u32>("cuInit").unwrap()(0)
    };
    assert_eq!(status, 34);
}

#[test]
#[ignore = "needs cuDNN"]
fn a_graph_with_no_config_says_why_in_a_few_lines() {
    for (profile, dtype, layout, subject) in [
        ("h100", DataType::F16, Layout::ChannelsFirst, "to the layout"),
        ("t4", DataType::Bf16, Layout::ChannelsLast, "bf16"),
        ("a100", DataType::F8E4M3, Layout::ChannelsLast, "to the types"),
    ] {
        let graph = fused(&bundled(profile), dtype, layout);
        assert!(graph.heuristics(&Heuristic::ALL).unwrap().is_empty());
        let why = graph.refusals().unwrap().to_string();
        let first = why.lines().next().unwrap().to_lowercase();
        assert!(first.contains(&subject.to_lowercase()) && why.lines().count() <= 4, "{why}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn tf32_is_a_matter_of_the_products_and_not_of_the_first_tensor() {
    let of = |dtype| {
        let mut graph = Graph::builder();
        let factor = graph.scalar("factor", 3);
        let [x, w] = ["x", "w"].map(|name| {
            graph.tensor(name, TensorSpec::new(dtype, &[8, 8, 8], Layout::ChannelsLast))
        });
        let t = graph.conv_fprop(x, w, Conv::new(1));
        let y = graph.pointwise(Pointwise::Mul, &[t, factor]);
        graph.output("y", y).build(&bundled("h100")).unwrap().multiplies_f32()
    };
    assert_eq!([DataType::F16, DataType::F32].map(of), [false, true]);
}

#[test]
#[ignore = "needs cuDNN"]
fn building_on_threads_keeps_the_order() {
    let graph = crate::support::graph(&bundled("h100"), 8);
    let (configs, filter) = (
        graph.heuristics(&Heuristic::ALL).unwrap(),
        PlanFilter::new().without_compiling_for_profiles(),
    );
    let built = filter.build_on_threads(&configs, 3).unwrap();
    assert!(
        built.0.iter().map(|candidate| &candidate.tag).eq(configs.iter().map(EngineConfig::tag))
    );
    let squares = graph.target().on_threads(3, &[1, 2, 3, 4, 5], |_, number| number * number);
    assert_eq!(squares.unwrap(), [1, 4, 9, 16, 25]);
}
