// The axes are N, C and three spatial ones.
struct Convolution { View x, w, y; i64 pad[3], stride[3], dilation[3], flipped, pass; };
enum Pass { FPROP, DGRAD, WGRAD };

// Adds one slice of each element's sum to the result.
extern "C" __global__ void convolve(const Convolution* problem, i64 count, i64 slices) {
    const Convolution& p = *problem;
    const View& out = p.pass == FPROP ? p.y : p.pass == DGRAD ? p.x : p.w;
    const View &first = p.pass == DGRAD ? p.y : p.x, &second = p.pass == WGRAD ? p.y : p.w;
    // A wgrad sums over y's pixels and the batch; the others over taps and a group's channels.
    const View& summed = second;
    const i64 group_c = p.w.size[1], group_k = p.w.size[0] / (p.x.size[1] / group_c);
    const i64 positions = summed.size[2] * summed.size[3] * summed.size[4];

    EACH_INDEX(task, count * slices) {
        const i64 index = task % count;
        i64 at[5];
        for (int axis = 0; axis < 5; axis++) at[axis] = coordinate(out, index, axis);

        double sum = 0;
        for (i64 position = task / count; position < positions; position += slices) {
            i64 x = 0, w = 0, y = 0, rest = position;
            bool inside = true;
            for (int axis = 4; axis >= 2; axis--) {
                const i64 along = rest % summed.size[axis], stride = p.stride[axis - 2];
                rest /= summed.size[axis];
                const i64 tap = p.pass == WGRAD ? at[axis] : along;
                const i64 unflipped = p.flipped ? p.w.size[axis] - 1 - tap : tap;
                const i64 shift = unflipped * p.dilation[axis - 2] - p.pad[axis - 2];
                const i64 y_at = p.pass == FPROP ? at[axis] : p.pass == WGRAD ? along : (at[axis] - shift) / stride;
                const i64 x_at = y_at * stride + shift;
                inside &= x_at >= 0 && x_at < p.x.size[axis] && y_at >= 0 && y_at < p.y.size[axis];
                inside &= p.pass != DGRAD || x_at == at[axis];
                x += x_at * p.x.stride[axis], w += tap * p.w.stride[axis], y += y_at * p.y.stride[axis];
            }
            if (!inside) continue;

            i64 a, b, a_step, b_step, terms;
            if (p.pass == FPROP) {
                a = x + at[0] * p.x.stride[0] + at[1] / group_k * group_c * p.x.stride[1];
                b = w + at[1] * p.w.stride[0];
                a_step = p.x.stride[1], b_step = p.w.stride[1], terms = group_c;
            } else if (p.pass == DGRAD) {
                const i64 k = at[1] / group_c * group_k;
                a = y + at[0] * p.y.stride[0] + k * p.y.stride[1];
                b = w + k * p.w.stride[0] + at[1] % group_c * p.w.stride[1];
                a_step = p.y.stride[1], b_step = p.w.stride[0], terms = group_k;
            } else {
                a = x + (at[0] / group_k * group_c + at[1]) * p.x.stride[1];
                b = y + at[0] * p.y.stride[1];
                a_step = p.x.stride[0], b_step = p.y.stride[0], terms = p.x.size[0];
            }
            const void *from_first = first.data, *from_second = second.data;
            const i64 of_first = first.element, of_second = second.element;
            for (; terms > 0; terms--, a += a_step, b += b_step) {
                sum += load(from_first, a, of_first) * load(from_second, b, of_second);
            }
        }
        atomicAdd(&result(out, index), sum);
    }
}
