use cudnn::*;

pub fn library() -> Cudnn {
    Cudnn::find().unwrap()
}

pub fn bundled(name: &str) -> Target {
    DeviceProfile::bundled(library(), name).unwrap().into()
}

/// The H100 under another name.
pub fn profile(name: &str) -> Target {
    let h100 = DeviceProfile::BUNDLED[0].json;
    DeviceProfile::from_json(library(), &h100.replace("NVIDIA H100 80GB HBM3", name))
        .unwrap()
        .into()
}

pub fn handle() -> Handle {
    Handle::new(library(), &gpu::Driver::load().unwrap().open(0).unwrap()).unwrap()
}

pub fn graph(target: &Target, batch: u64) -> Graph {
    let spec = |dims: &[u64]| TensorSpec::new(DataType::F32, dims, Layout::ChannelsFirst);
    let inputs = [("x", spec(&[batch, 32, 28, 28])), ("w", spec(&[64, 32, 3, 3]))];
    Graph::function("y", inputs.each_ref(), |g, [x, w]| g.conv_fprop(x, w, Conv::new(2)))
        .build(target)
        .unwrap()
}

pub fn plans(graph: &Graph, filter: &PlanFilter) -> Vec<Plan> {
    filter.build_all(&graph.heuristics(&Heuristic::ALL).unwrap()).plans()
}

pub fn first_plan(graph: &Graph) -> Option<Plan> {
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback]).unwrap();
    PlanFilter::new().build_first(&configs).plans().pop()
}

pub fn upload(handle: &Handle, values: impl IntoIterator<Item = f32>) -> gpu::Buffer {
    let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
    handle.gpu().upload(&bytes).unwrap()
}

pub fn floats(buffer: &gpu::Buffer) -> Vec<f32> {
    buffer.read().unwrap().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

pub fn load(saved: &SavedPlan, graph: &Graph) -> Result<Plan> {
    // SAFETY: the tests load only plans that they have just saved.
    unsafe { saved.load(graph) }
}

/// Values in bf16, cut from their f32.
pub fn upload_bf16(handle: &Handle, values: impl IntoIterator<Item = f32>) -> gpu::Buffer {
    let bytes = values.into_iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes());
    handle.gpu().upload(&bytes.collect::<Vec<_>>()).unwrap()
}

pub fn bf16s(buffer: &gpu::Buffer) -> Vec<f32> {
    let widen = |bytes: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    buffer.read().unwrap().as_chunks().0.iter().map(widen).collect()
}

pub fn workspace(plans: &[Plan]) -> gpu::Buffer {
    let bytes = plans.iter().map(Plan::workspace_bytes).max().unwrap();
    plans[0].graph().target().handle().unwrap().gpu().alloc(bytes as usize).unwrap()
}
