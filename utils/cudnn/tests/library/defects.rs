//! What the library does by default about plans that are wrong.

use cudnn::*;

use crate::support::*;

const FIRST: Layout = Layout::ChannelsFirst;
const LAST: Layout = Layout::ChannelsLast;
/// Each repeats along the memory of [`biased`]'s x.
const BIASES: [([u64; 3], Layout); 3] =
    [([1, 1, 512], FIRST), ([1, 128, 512], FIRST), ([1, 128, 1], LAST)];

fn wgrad(dtype: DataType, layout: Layout, [x, w]: [[u64; 4]; 2], conv: Conv) -> GraphBuilder {
    let dy = ("dy", TensorSpec::new(dtype, &conv.output_dims(&x, &w).unwrap(), layout));
    let x = ("x", TensorSpec::new(dtype, &x, layout));
    Graph::function("dw", [&x, &dy], |g, [x, dy]| g.conv_wgrad(x, dy, conv, &w))
}

fn biased(bias: [u64; 3], layout: Layout) -> GraphBuilder {
    let inputs = [("x", [4, 128, 512]), ("b", bias)]
        .map(|(name, dims)| (name, TensorSpec::new(DataType::F32, &dims, layout)));
    Graph::function("y", inputs.each_ref(), |g, both| g.pointwise(Pointwise::Add, &both))
}

/// Its engine 20 is wrong.
fn unevenly_padded() -> GraphBuilder {
    let conv = Conv::new(2).pad_unevenly(&[0, 0], &[1, 1]).stride(&[2, 2]);
    wgrad(DataType::F32, FIRST, [[8, 32, 56, 56], [64, 32, 3, 3]], conv)
}

#[test]
#[ignore = "needs cuDNN"]
fn no_way_to_a_plan_gives_a_defective_one_unless_it_is_allowed() {
    let (target, careless) = (bundled("h100"), PlanFilter::new().allow_defects());
    let graph = unevenly_padded().build(&target).unwrap();
    let configs = graph.heuristics(&Heuristic::ALL).unwrap();
    let config = configs.iter().find(|config| config.tag().engine == 20).unwrap();
    let wrong = careless.build(config).plan.unwrap();
    let saved = SavedPlan::of(&wrong).unwrap();
    for refused in [config.build(), config.build_on(&target), load(&saved, &graph)] {
        let error = refused.unwrap_err();
        assert!(
            matches!(&error, Error::Defect(found) if found.defect.id == "wgrad-uneven-padding")
        );
        assert!(error.is_not_supported() && error.to_string().contains("pad both ends alike"));
    }
    assert!(matches!(PlanFilter::new().build(config).plan, Err(Rejection::Defect(_))));
    assert!(matches!(
        careless.clone().avoid_defects().admit(wrong.clone()),
        Err(Rejection::Defect(_))
    ));
    assert!(load(&saved, &careless.build_graph(&unevenly_padded(), &target).unwrap()).is_ok());

    let (file, search) = (tempfile::NamedTempFile::new().unwrap(), Search::Tuned);
    let mut stored = PlanCache::at(file.path());
    stored.store(&wrong, search, &careless).unwrap();
    for mut cache in [stored, PlanCache::at(file.path())] {
        let miss = cache.lookup(&graph, search, &PlanFilter::new());
        assert!(matches!(miss, Lookup::Miss(Miss::Unusable(..))));
        assert!(matches!(cache.lookup(&graph, search, &careless), Lookup::Hit(_)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_find_never_returns_the_fast_and_wrong_engine_of_a_patch_embedding() {
    let (handle, conv) = (handle(), Conv::new(2).stride(&[16, 16]));
    let graph = wgrad(DataType::Bf16, LAST, [[8, 8, 224, 224], [64, 8, 16, 16]], conv);
    let graph = graph.build(&handle.clone().into()).unwrap();
    let mut configs = graph.heuristics(&Heuristic::ALL).unwrap();
    configs.sort_by_key(|config| config.tag().engine);
    configs.dedup_by_key(|config| config.tag().engine);
    let plans = PlanFilter::new().allow_defects().build_all(&configs).plans();
    let zeros = |tensor: &TensorInfo| {
        (tensor.uid, handle.gpu().upload(&vec![0; tensor.spec.bytes() as usize]).unwrap())
    };
    let (buffers, workspace) =
        (graph.bound_tensors().map(zeros).collect::<Vec<_>>(), workspace(&plans));
    let packs: Vec<_> =
        plans.iter().map(|plan| plan.bind(buffers.clone(), &workspace).unwrap()).collect();

    let found = find(&handle, &packs, Sampling::Once).unwrap();
    assert!(found.iter().all(|timed| packs[timed.index].plan().tag() == timed.plan.tag()));
    let is_out = |plan: &&Plan| found.iter().all(|timed| timed.plan.tag() != plan.tag());
    assert_eq!(plans.iter().filter(is_out).map(|plan| plan.tag().engine).collect::<Vec<_>>(), [70]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_bias_reaches_every_entry_of_a_batch() {
    let handle = handle();
    for (bias, layout) in BIASES {
        let plan = biased(bias, layout).plan(&handle.clone().into()).unwrap();
        let (count, period) = (4 * 128 * 512, bias.iter().product::<u64>() as usize);
        let [x, b, y] =
            [count, period, count].map(|count| upload(&handle, (0..count).map(|at| at as f32)));
        let pack =
            plan.bind([("x", &x), ("b", &b), ("y", &y)], &workspace(std::slice::from_ref(&plan)));
        pack.unwrap().execute(&handle).unwrap();
        assert!(floats(&y).into_iter().eq((0..count).map(|at| (at + at % period) as f32)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_no_plan_of_a_relu_or_a_max_pool_hides_a_nan() {
    type Steps = fn(&mut GraphBuilder, Tensor) -> Tensor;
    fn pooling() -> Pooling {
        Pooling { pool: Pool::Max, window: vec![2, 2], stride: vec![2, 2], pad: vec![0, 0] }
    }
    let cases: [Steps; 5] = [
        |g, x| g.pointwise(Pointwise::Relu, &[x]),
        |g, x| g.pointwise(Pointwise::Clamp { low: 0.0, high: 6.0 }, &[x]),
        |g, x| g.pool(x, &pooling()),
        |g, x| {
            let [y, indices] = g.pool_with_indices(x, &pooling());
            g.output("indices", indices);
            y
        },
        |g, x| {
            let spec = g.spec(x).unwrap().clone();
            let w = g.tensor("w", TensorSpec::new(spec.dtype(), &[32, 32, 1, 1], spec.layout()));
            let b = g.tensor("b", TensorSpec::new(spec.dtype(), &[1, 32, 1, 1], spec.layout()));
            let t = g.conv_fprop(x, w, Conv::new(2));
            let t = g.pointwise(Pointwise::Add, &[t, b]);
            g.pointwise(Pointwise::Relu, &[t])
        },
    ];
    let forms = [(DataType::F32, FIRST), (DataType::F32, LAST), (DataType::Bf16, LAST)];
    // Channels last, the only engine for indices and for bf16 has the defect max-pool-hides-nan.
    let covered = [&forms[..], &forms, &forms[..2], &forms[..1], &forms];
    let all: Vec<_> = cases
        .iter()
        .zip(covered)
        .flat_map(|(case, forms)| forms.iter().map(move |&form| (case, form)))
        .collect();
    let hiding = Target::from(handle()).on_threads(8, &all, |target, &(steps, (dtype, layout))| {
        let x = ("x", TensorSpec::new(dtype, &[2, 32, 8, 8], layout));
        let graph = Graph::function("y", [&x], |g, [x]| steps(g, x)).build(target).unwrap();
        let mut configs = graph.heuristics(&Heuristic::ALL).unwrap();
        configs.sort_by_key(|config| config.tag().engine);
        configs.dedup_by_key(|config| config.tag().engine);
        let handle = target.handle().unwrap();
        let shows_nan = |plan: &Plan| {
            let values = |tensor: &TensorInfo| {
                let first = if tensor.name == "x" { f32::NAN } else { 1.0 };
                let values = [first].into_iter().chain([1.0; 4095]);
                (
                    tensor.uid,
                    if dtype == DataType::F32 {
                        upload(handle, values)
                    } else {
                        upload_bf16(handle, values)
                    },
                )
            };
            let buffers: Vec<_> = graph.bound_tensors().map(values).collect();
            let pack = plan.bind(buffers.clone(), &workspace(std::slice::from_ref(plan)));
            pack.unwrap().execute(handle).unwrap();
            let y =
                &buffers.iter().find(|(uid, _)| *uid == graph.tensor("y").unwrap().uid).unwrap().1;
            (if dtype == DataType::F32 { floats(y) } else { bf16s(y) })[0].is_nan()
        };
        let plans = PlanFilter::new().build_all(&configs).plans();
        let hiding = plans.iter().filter(|plan| !shows_nan(plan));
        (
            plans.len(),
            hiding
                .map(|plan| {
                    format!("{} {dtype:?} {layout:?} {:?}", plan.tag(), plan.notes().names())
                })
                .collect::<Vec<_>>(),
        )
    });
    let (counts, hiding): (Vec<_>, Vec<_>) = hiding.unwrap().into_iter().unzip();
    assert!(counts.iter().filter(|&&count| count > 0).count() >= 8, "{counts:?}");
    assert_eq!(hiding.concat(), [""; 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_matmul_without_tf32_keeps_every_bit_of_its_operands() {
    let (handle, fine, mut checked) = (handle(), 1.0 + 1.0 / 4096.0, 0);
    for [m, n, k] in [[512, 1024, 256], [33, 17, 65], [1, 64, 64]] {
        let inputs = [("a", [1, m, k]), ("b", [1, k, n])]
            .map(|(name, dims)| (name, TensorSpec::new(DataType::F32, &dims, FIRST)));
        let graph = Graph::function("c", inputs.each_ref(), |g, [a, b]| g.matmul(a, b));
        for plan in
            plans(&graph.build(&handle.clone().into()).unwrap(), &PlanFilter::new().without_tf32())
        {
            let fill = |count: u64, value| upload(&handle, vec![value; count as usize]);
            let buffers = [fill(m * k, fine), fill(k * n, 1.0), fill(m * n, f32::NAN)];
            let pack = plan.bind((1..).zip(&buffers), &workspace(std::slice::from_ref(&plan)));
            pack.unwrap().execute(&handle).unwrap();
            assert!(
                floats(&buffers[2]).iter().all(|&sum| sum == k as f32 * fine),
                "{}",
                plan.tag()
            );
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
#[ignore = "needs cuDNN"]
fn a_bias_on_three_axes_has_a_config_or_a_refusal_with_the_way_out() {
    let refusal = |bias, layout| {
        let graph = biased(bias, layout).build(&bundled("h100")).unwrap();
        let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback]).unwrap();
        let candidates = PlanFilter::new().without_compiling_for_profiles().build_all(&configs);
        candidates.first_accepted().is_none().then(|| candidates.why_none(&graph))
    };
    assert_eq!(BIASES.map(|(bias, layout)| refusal(bias, layout)), [None, None, None]);
    assert!(refusal([1, 128, 1], FIRST).unwrap().contains("one by one"));
}
