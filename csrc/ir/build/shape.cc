// Whatever is folded here must not depend on sizes, beyond an op having nothing to do:
// otherwise one program would change its structure as its sizes change.
#include "ir/build/builder.h"
#include "support/error.h"

namespace tpu::ir {
namespace {

// The one number that fills `x`, if it is known to be filled with one.
const Value* splat(const Value& x) {
  if (x->op == Op::Broadcast && x->operands[0].rank() == 0) return &x->operands[0];
  return nullptr;
}

void require_window(Op op, const Dims& whole, const Dims& start, const Dims& shape) {
  bool fits = start.size() == whole.size() && shape.size() == whole.size();
  for (int64_t axis = 0; fits && axis < whole.size(); ++axis) {
    fits = start[axis] >= 0 && shape[axis] >= 0 && start[axis] + shape[axis] <= whole[axis];
  }
  TPU_REQUIRE(fits, info(op).name, " of ", shape, " at ", start, " does not fit in ", whole);
}

}  // namespace

Value reshape(const Value& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  TPU_REQUIRE(x.numel() == product(shape), "cannot reshape ", x.shape(), " to ", shape);
  if (x->op == Op::Reshape) return reshape(x->operands[0], shape);
  if (const Value* fill = splat(x)) return broadcast(*fill, shape, {});
  return make(Op::Reshape, x.dtype(), shape, {x});
}

Value unsqueeze(const Value& x, int64_t axis) {
  Dims shape = x.shape();
  shape.insert(axis, 1);
  return reshape(x, shape);
}

Value transpose(const Value& x, const Dims& permutation) {
  const Dims axes = all_axes(x.rank());
  TPU_REQUIRE(std::ranges::is_permutation(permutation, axes), permutation,
              " is no permutation of the axes of ", x.shape());
  if (permutation == axes) return x;
  if (x->op == Op::Transpose) {
    return transpose(x->operands[0],
                     select_axes(x->as<attr::Transpose>().permutation, permutation));
  }
  Dims shape = select_axes(x.shape(), permutation);
  if (const Value* fill = splat(x)) return broadcast(*fill, shape, {});
  return make(Op::Transpose, x.dtype(), std::move(shape), {x}, attr::Transpose{permutation});
}

Value move_axis(const Value& x, int64_t from, int64_t to) {
  Dims permutation = remove_axes(all_axes(x.rank()), {from});
  permutation.insert(to, from);
  return transpose(x, permutation);
}

Dims inverse_permutation(const Dims& permutation) {
  Dims inverse = permutation;
  for (int64_t axis = 0; axis < permutation.size(); ++axis) inverse[permutation[axis]] = axis;
  return inverse;
}

Value broadcast(const Value& x, const Dims& shape, const Dims& axes) {
  TPU_REQUIRE(std::ranges::is_sorted(axes) && (axes.empty() || axes.back() < shape.size()) &&
                  select_axes(shape, axes) == x.shape(),
              "cannot broadcast ", x.shape(), " to axes ", axes, " of ", shape);
  if (x.rank() == shape.size()) return x;
  if (x->op == Op::Broadcast) {
    return broadcast(x->operands[0], shape, select_axes(axes, x->as<attr::Broadcast>().axes));
  }
  return make(Op::Broadcast, x.dtype(), shape, {x}, attr::Broadcast{axes});
}

Value broadcast_to(const Value& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  const int64_t added = shape.size() - x.rank();
  TPU_REQUIRE(added >= 0, "cannot broadcast ", x.shape(), " to ", shape);
  // Axes that stretch are dropped first, so that a Broadcast never changes the size of an axis.
  Dims kept;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) == shape[added + axis]) {
      kept.push_back(added + axis);
    } else {
      TPU_REQUIRE(x.size(axis) == 1, "cannot broadcast ", x.shape(), " to ", shape);
    }
  }
  return broadcast(reshape(x, select_axes(shape, kept)), shape, kept);
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Dims shape = a;
  for (int64_t axis = 0; axis < b.size(); ++axis) {
    int64_t& size = shape[a.size() - b.size() + axis];
    TPU_REQUIRE(size == b[axis] || size == 1 || b[axis] == 1, "shapes ", a, " and ", b,
                " do not broadcast");
    if (size == 1) size = b[axis];
  }
  return shape;
}

Value slice(const Value& x, const Dims& start, const Dims& shape) {
  require_window(Op::Slice, x.shape(), start, shape);
  if (x.shape() == shape) return x;
  if (const Value* fill = splat(x)) return broadcast(*fill, shape, {});
  return make(Op::Slice, x.dtype(), shape, {x}, attr::Offsets{start});
}

Value narrow(const Value& x, int64_t axis, int64_t start, int64_t size) {
  Dims starts(x.rank(), 0);
  Dims shape = x.shape();
  starts[axis] = start;
  shape[axis] = size;
  return slice(x, starts, shape);
}

Value update(const Value& x, const Value& part, const Dims& start) {
  require_window(Op::Update, x.shape(), start, part.shape());
  TPU_REQUIRE(x.dtype() == part.dtype(), "cannot update ", info(x.dtype()).name, " with ",
              info(part.dtype()).name);
  if (x.shape() == part.shape()) return part;
  if (part.numel() == 0) return x;
  return make(Op::Update, x.dtype(), x.shape(), {x, part}, attr::Offsets{start});
}

Value dynamic_slice(const Value& x, const Values& start, const Dims& shape) {
  require_window(Op::DynamicSlice, x.shape(), Dims(start.size(), 0), shape);
  Values operands{x};
  operands.append(start);
  return make(Op::DynamicSlice, x.dtype(), shape, std::move(operands));
}

Value dynamic_update(const Value& x, const Value& part, const Values& start) {
  require_window(Op::DynamicUpdate, x.shape(), Dims(start.size(), 0), part.shape());
  Values operands{x, part};
  operands.append(start);
  return make(Op::DynamicUpdate, x.dtype(), x.shape(), std::move(operands));
}

Value concat(const Values& parts, int64_t axis) {
  TPU_REQUIRE(!parts.empty() && axis < parts[0].rank(), "Concat has no axis ", axis);
  Dims shape = parts[0].shape();
  const Dims others = remove_axes(shape, {axis});
  shape[axis] = 0;
  Values operands;
  for (const Value& part : parts) {
    TPU_REQUIRE(part.dtype() == parts[0].dtype() && part.rank() == shape.size() &&
                    remove_axes(part.shape(), {axis}) == others,
                "cannot concatenate ", info(parts[0].dtype()).name, parts[0].shape(), " and ",
                info(part.dtype()).name, part.shape(), " along axis ", axis);
    shape[axis] += part.size(axis);
    if (part.size(axis) > 0) operands.push_back(part);
  }
  if (operands.size() <= 1) return operands.empty() ? parts[0] : operands[0];
  return make(Op::Concat, parts[0].dtype(), std::move(shape), std::move(operands),
              attr::Concat{axis});
}

Value resize(const Value& x, const Dims& shape) {
  TPU_REQUIRE(x.rank() == shape.size(), "cannot resize ", x.shape(), " to ", shape);
  Value result = x;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    Dims extra = result.shape();
    extra[axis] = shape[axis] - x.size(axis);
    result = extra[axis] <= 0 ? narrow(result, axis, 0, shape[axis])
                              : concat({result, zeros(extra, x.dtype())}, axis);
  }
  return result;
}

Value extend(const Value& x, int64_t axis, int64_t low, int64_t high, const Value& fill) {
  const auto margin = [&](int64_t size) {
    Dims shape = x.shape();
    shape[axis] = std::max<int64_t>(size, 0);
    return broadcast_to(fill, shape);
  };
  return narrow(concat({margin(low), x, margin(high)}, axis), axis, std::max<int64_t>(-low, 0),
                low + x.size(axis) + high);
}

Value reverse(const Value& x, const Dims& axes) {
  return axes.empty() ? x : make(Op::Reverse, x.dtype(), x.shape(), {x}, attr::Reverse{axes});
}

}  // namespace tpu::ir
