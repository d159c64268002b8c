struct Sum { View x, totals; };

extern "C" __global__ void sum(const Sum* problem, i64 count) {
    const Sum& p = *problem;
    EACH_INDEX(index, count) atomicAdd(&result(p.totals, counterpart(p.x, index, p.totals)), load(p.x, index));
}
