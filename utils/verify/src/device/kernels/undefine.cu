// Marks all of a view of four axes.
extern "C" __global__ void undefine(const View* tensor, i64 count) {
    EACH_INDEX(index, count) {
        i64 place = 0, rest = index;
        for (int axis = 0; axis < 4; rest /= tensor->size[axis++]) place += rest % tensor->size[axis] * tensor->stride[axis];
        result(*tensor, place) = __longlong_as_double(UNDEFINED);
    }
}
