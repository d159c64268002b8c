//! What a program with a GPU, a cuDNN and tensors of its own needs.

use std::process::Command;

use cudnn::*;

use crate::support::*;

fn layer() -> GraphBuilder {
    let named =
        |name, dims: [u64; 4]| (name, TensorSpec::new(DataType::F32, &dims, Layout::ChannelsFirst));
    let (x, w) = (named("x", [8, 32, 28, 28]), named("w", [64, 32, 3, 3]));
    Graph::function("y", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, Conv::new(2)))
}

/// Two sequences of up to 64 tokens, with one head of this size.
fn attention(dtype: DataType, head: u64, has_lengths: bool) -> GraphBuilder {
    let (mut graph, mut options) = (Graph::builder(), Attention::default());
    let mut input = |name, dtype, dims: [u64; 4]| {
        graph.tensor(name, TensorSpec::new(dtype, &dims, Layout::ChannelsFirst))
    };
    let qkv = ["q", "k", "v"].map(|name| input(name, dtype, [2, 1, 64, head]));
    options.lengths = has_lengths
        .then(|| ["queries", "keys"].map(|name| input(name, DataType::I32, [2, 1, 1, 1])));
    let o = graph.attention(qkv, &options).o;
    graph.output("o", o);
    graph
}

#[test]
#[ignore = "needs cuDNN"]
fn the_cudnn_that_is_already_mapped_is_found_whatever_the_variable_says() {
    const NAME: &str =
        "embedding::the_cudnn_that_is_already_mapped_is_found_whatever_the_variable_says";
    let folder = library().folder();
    if let Some(preloaded) = std::env::var_os("LD_PRELOAD") {
        return assert_eq!(folder.join("libcudnn.so.9"), preloaded);
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--include-ignored", "--exact", NAME]).env("CUDNN_PATH", "/nowhere");
    let output = again.env("LD_PRELOAD", folder.join("libcudnn.so.9")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
#[ignore = "needs cuDNN"]
fn one_call_gives_a_plan_or_the_reason_for_none() {
    let target = bundled("h100");
    assert_eq!(layer().plan(&target).unwrap().tag().operations, "ConvFwd");
    assert!(
        PlanFilter::new()
            .max_workspace(0)
            .plan(&layer(), &target)
            .is_ok_and(|plan| plan.workspace_bytes() == 0)
    );
    let refusal = attention(DataType::Bf16, 64, false).plan(&bundled("t4")).unwrap_err();
    assert!(refusal.is_not_supported() && refusal.to_string().contains("Tesla T4"), "{refusal}");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_cache_describes_a_graph_once_for_each_key_and_target() {
    let (mut cache, filter, mut described) = (PlanCache::in_memory(), PlanFilter::new(), 0);
    let (h100, a100) = (bundled("h100"), bundled("a100"));
    let plans = [("a", &h100), ("a", &h100), ("b", &h100), ("a", &a100), ("a", &h100)].map(
        |(key, target)| {
            let describe = || {
                described += 1;
                layer()
            };
            cache.plan(key, target, &filter, describe).unwrap()
        },
    );
    assert_eq!(described, 3);
    assert!(plans[0].as_raw() == plans[4].as_raw() && plans[3].graph().target().arch() == 80);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_lengths_are_checked_values_or_a_trusted_buffer() {
    let handle = handle();
    let plan = attention(DataType::Bf16, 8, true).plan(&handle.clone().into()).unwrap();
    // All scores are equal, so o is the mean of the positions of the keys.
    let zeros = upload_bf16(&handle, [0.0; 1024]);
    let v = upload_bf16(&handle, (0..1024).map(|at| (at / 8 % 64) as f32));
    let (o, workspace) =
        (upload_bf16(&handle, [0.0; 1024]), workspace(std::slice::from_ref(&plan)));
    let bind = |keys: Binding| {
        let memory = [("q", &zeros), ("k", &zeros), ("v", &v), ("o", &o)]
            .map(|(name, buffer)| (name, buffer.into()));
        plan.bind(
            memory.into_iter().chain([("queries", vec![64, 64].into()), ("keys", keys)]),
            &workspace,
        )
    };
    let means = |pack: &VariantPack| {
        pack.execute(&handle).map(|()| [0, 512].map(|at| bf16s(&o)[at])).unwrap()
    };
    assert_eq!(means(&bind(vec![4, 64].into()).unwrap()), [1.5, 31.5]);
    assert!(bind(vec![4, 1 << 20].into()).unwrap_err().to_string().contains("0 to 64"));

    let keys = handle.gpu().alloc(8).unwrap();
    assert!(bind((&keys).into()).unwrap_err().to_string().contains("Binding::trusted"));
    // SAFETY: it holds lengths of up to 64 before each run.
    let pack = bind(unsafe { Binding::trusted(&keys) }).unwrap();
    for (lengths, expected) in [([2, 8], [0.5, 3.5]), ([16, 1], [7.5, 0.0])] {
        keys.write(lengths.map(i32::to_le_bytes).as_flattened()).unwrap();
        assert_eq!(means(&pack), expected);
    }
}

/// Run under compute-sanitizer, this shows that an index of a maximum steers no address.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_no_index_of_a_maximum_leads_outside_the_gradient() {
    let (handle, mut graph) = (handle(), Graph::builder());
    let [dy, indices] = [("dy", DataType::F32), ("indices", DataType::I8)].map(|(name, dtype)| {
        graph.tensor(name, TensorSpec::new(dtype, &[2, 16, 4, 4], Layout::ChannelsLast))
    });
    let pooling =
        Pooling { pool: Pool::Max, window: vec![2, 2], stride: vec![2, 2], pad: vec![0, 0] };
    let dx = graph.pool_backward(dy, Some(indices), &pooling, &[2, 16, 8, 8]);
    let plans =
        plans(&graph.output("dx", dx).build(&handle.clone().into()).unwrap(), &PlanFilter::new());
    let (all, bytes) = (upload(&handle, vec![9.0; 65 * 2048]), 4 * 2048);
    let buffers = [
        upload(&handle, [1.0; 512]),
        handle.gpu().upload(&(0..512).map(|at| at as u8).collect::<Vec<_>>()).unwrap(),
        all.slice(32 * bytes..33 * bytes).unwrap(),
    ];
    let workspace = workspace(&plans);
    plans.iter().for_each(|plan| {
        plan.bind((1..).zip(&buffers), &workspace).unwrap().execute(&handle).unwrap()
    });
    let untouched = floats(&all).into_iter().map(|value| value == 9.0);
    assert!(untouched.eq((0..65 * 2048).map(|at| at / 2048 != 32)));
}
