#include "ir/dims.h"

namespace tpu::ir {

Dims all_axes(int64_t count) {
  Dims axes;
  for (int64_t axis = 0; axis < count; ++axis) axes.push_back(axis);
  return axes;
}

Dims select_axes(const Dims& dims, const Dims& axes) {
  Dims selected;
  for (const int64_t axis : axes) selected.push_back(dims[axis]);
  return selected;
}

Dims remove_axes(const Dims& dims, const Dims& axes) {
  Dims rest;
  for (int64_t axis = 0; axis < dims.size(); ++axis) {
    if (!axes.contains(axis)) rest.push_back(dims[axis]);
  }
  return rest;
}

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (int64_t axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

}  // namespace tpu::ir
