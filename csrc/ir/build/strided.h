// Gathers and scatters through a view of a large value that is at rest, such as a pool of caches.
// They fold the view into their indices, so that they cost what they touch and not what it spans.
#pragma once

#include "ir/node.h"

namespace tpu::ir {

// Is ir::gather.
Value gather_through_view(const Value& x, const Dims& axes, const Values& indices);

// What `stored` becomes when `value` is written to the elements with these strides and this offset.
// Gives nothing unless `value` is a small scatter into those very elements. The result keeps the
// dtype of `stored`, whatever that of the view.
Value scatter_through_view(const Value& stored, const Dims& strides, int64_t offset,
                           const Value& value);

}  // namespace tpu::ir
