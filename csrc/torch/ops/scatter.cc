// Gathers and scatters along one dimension, of whole slices or of single elements.
#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_reduce_meta.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>
#include <ATen/ops/scatter_reduce_meta.h>
#include "ir/build/strided.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value slice_indices(V x, int64_t axis, V index, Negative negative = Negative::Invalid) {
  TORCH_CHECK_INDEX(index.rank() <= 1, current_origin(), "(): Index is supposed to be a vector");
  require_index_dtype(index);
  return checked_index(at_least_1d(index), at_least_1d(x).size(axis), negative);
}

// The elements that `index` names. Along an axis on which it only repeats, they are whole slices.
struct Elements {
  Dims axes;
  Values indices;
  // The axes of `index`, as a gather gives them.
  Dims order;

  Elements(V x, int64_t dim, V given) {
    const int64_t axis = axis_of(x, dim);
    Value index = at_least_1d(given);
    const Dims own =
        index->op == Op::Broadcast ? index->as<attr::Broadcast>().axes : all_axes(x.rank());
    for (int64_t i = 0; i < x.rank(); ++i) {
      if (i == axis || std::ranges::count(own, i) > 0 || index.size(i) != x.size(i))
        axes.push_back(i);
    }
    if (axes.size() < x.rank()) {
      Dims places;
      for (const int64_t i : own) places.push_back(std::ranges::find(axes, i) - axes.begin());
      index = broadcast(index->operands[0], select_axes(index.shape(), axes), places);
    }
    index = checked_index(index, x.size(axis), Negative::Invalid);
    order = remove_axes(all_axes(x.rank()), axes);
    for (int64_t i = 0; i < axes.size(); ++i) {
      indices.push_back(axes[i] == axis ? index
                                        : iota(index.shape(), i, index_dtype(x.size(axes[i]))));
      order.insert(index_position(axes) + i, axes[i]);
    }
  }
};

// Combines `source` into a tensor, at places that are already chosen.
using Into = std::function<Value(Op combiner, V x, V source)>;

Into slices(int64_t dim, V index, Negative negative = Negative::Invalid) {
  return [=](Op combiner, V x, V source) {
    const int64_t axis = axis_of(x, dim);
    return reshape(scatter(combiner, at_least_1d(x), {axis},
                           {slice_indices(x, axis, index, negative)}, source),
                   x.shape());
  };
}

// The source may be larger than `index`, or a single number.
Into elements(int64_t dim, V index) {
  return [=](Op combiner, V self, V source) {
    if (index.numel() == 0) return self;
    const Value x = at_least_1d(self);
    const auto [axes, indices, order] = Elements(x, dim, index);
    const Value updates =
        source.rank() == 0
            ? source
            : transpose(slice(source, Dims(x.rank(), 0), at_least_1d(index).shape()), order);
    return reshape(scatter(combiner, x, axes, indices, updates), self.shape());
  };
}

Op combiner_named(std::string_view name) {
  if (name == "sum" || name == "add" || name == "mean") return Op::Add;
  if (name == "prod" || name == "multiply") return Op::Mul;
  TORCH_CHECK(name == "amax" || name == "max" || name == "amin" || name == "min",
              "reduce argument must be either sum, prod, mean, amax or amin, got ", name);
  return name.ends_with("max") ? Op::Max : Op::Min;
}

Value reduce_into(const Into& into, V self, V source, std::string_view name, bool include_self) {
  const Op combiner = combiner_named(name);
  const Value x = widen(self);
  const Value total =
      into(combiner, include_self ? x : into(Op::Select, x, identity_of(combiner, x.dtype())),
           widen(source));
  if (name != "mean") return total;
  const Value hits = into(Op::Add, zeros(x.shape(), DType::S32), constant(1, DType::S32));
  const Value terms = convert(include_self ? hits + 1 : maximum(hits, 1), x.dtype());
  return is(x.dtype(), kInteger) ? total / terms - convert(total % terms < 0, x.dtype())
                                 : total / terms;
}

Value fill_slices(Call& call, V x, int64_t dim, V index, V fill) {
  check_overlap(call, call.argument(2).toTensor());
  TORCH_CHECK(fill.rank() == 0,
              "index_fill_ only supports a 0-dimensional value tensor, but got tensor with ",
              fill.rank(), " dimension(s).");
  return slices(dim, index, Negative::FromEnd)(Op::Select, x, convert(fill, x.dtype()));
}

Value flat_indices(V x, V index) {
  TORCH_CHECK(index.dtype() == DType::S64, current_origin(),
              "(): Expected a long tensor for index, but got ", info(index.dtype()).name);
  return checked_index(index, x.numel(), Negative::FromEnd);
}

Value put(V x, V index, V source, bool accumulate) {
  TORCH_CHECK_INDEX(
      index.numel() == source.numel(),
      "put_(): Expected source and index to have the same number of elements, but got ",
      source.numel(), " and ", index.numel());
  return scatter(accumulate ? Op::Add : Op::Select, flatten(x), {0},
                 {flatten(flat_indices(x, index))}, flatten(source));
}

// The segments of segment_reduce, which lie along the last axis of their lengths or offsets.
struct Segments {
  int64_t axis;
  Dims shape;
  Values owner;  // The coordinates of each element's segment, which past the last is out of range.

  Segments(V data, V lengths, V offsets, int64_t dim)
      : axis(axis_of(data, dim)), shape(data.shape()) {
    TORCH_CHECK(lengths || offsets, "segment_reduce(): Either lengths or offsets must be defined.");
    const Value given = convert(offsets ? offsets : lengths, DType::S32);
    TORCH_CHECK(axis + 1 == given.rank() && given.rank() <= data.rank(),
                "segment_reduce(): Expected axis to be the last dimension of lengths or offsets");
    const Value bounds =
        offsets ? given : extend(scan(Op::Add, given, axis), axis, 1, 0, constant(0, DType::S32));
    const Value item = iota(data.shape().slice(0, axis + 1), axis, DType::S32);
    for (int64_t i = 0; i < axis; ++i) owner.push_back(positions(item, i));
    shape[axis] = bounds.size(axis) - 1;
    const Value found = search_sorted(bounds, item, true) - 1;
    owner.push_back(where(found < size_like(found, shape[axis]), found, -1));
  }

  Value fold(Op combiner, V start, V x) const {
    return scatter(combiner, broadcast_to(start, shape), all_axes(axis + 1), owner, x);
  }
  Value tally(V ones) const { return fold(Op::Add, constant(0, ones.dtype()), ones); }
  Value unfold(V y) const {
    const Value x = gather(y, all_axes(axis + 1), owner);
    return where(broadcast(owner.back() >= 0, x.shape(), all_axes(axis + 1)), x, 0);
  }
};

Value segment_reduce(V data, std::string_view name, V lengths, V indices, V offsets, int64_t dim,
                     bool unsafe, const std::optional<Scalar>& initial) {
  TORCH_CHECK(!indices, "segment_reduce(): indices based reduction is not supported yet.");
  const Segments segments(data, lengths, offsets, dim);
  if (lengths && !offsets && !unsafe && lengths.numel() > 0) {
    const Value covered = sum(lengths, {segments.axis});
    check((covered != size_like(covered, data.size(segments.axis))) | (amin(lengths) < 0),
          {Violation::IndexOutOfRange});
  }
  const Value x = floating(data);
  const Op combiner = combiner_named(name);
  const Value total =
      segments.fold(combiner, initial ? like(x, *initial) : identity_of(combiner, x.dtype()), x);
  const Value terms = segments.tally(constant(1, x.dtype()));
  return convert(name == "mean" ? total / (initial ? maximum(terms, 1) : terms) : total,
                 data.dtype());
}

Value segment_reduce_backward(V grad, V output, V data, std::string_view name, V lengths, V offsets,
                              int64_t dim, const std::optional<Scalar>& initial) {
  const Segments segments(data, lengths, offsets, dim);
  const Value x = floating(data);
  const auto among = [&](V ones) {
    return segments.unfold(segments.tally(convert(ones, x.dtype())));
  };
  Value result = segments.unfold(widen(grad));
  if (name == "mean") result = result / maximum(among(constant(1, x.dtype())), 1);
  if (name == "prod") {
    // Neither zero nor NaN can be divided out of a product.
    const Value factor = where((x == 0) | isnan(x), 1, x);
    const Value all = segments.unfold(segments.fold(Op::Mul, like(x, initial.value_or(1)), factor));
    const auto elsewhere = [&](V found) { return among(found) > convert(found, x.dtype()); };
    result = result * where(elsewhere(isnan(x)), NAN, where(elsewhere(x == 0), 0, all / factor));
  } else if (combiner_named(name) != Op::Add) {
    const Value chosen = (x == segments.unfold(widen(output))) | isnan(x);
    result = where(chosen, result / maximum(among(chosen), 1), 0);
  }
  return convert(result, data.dtype());
}

const OpFamily kScatter([] {
  lower("index_select", [](V x, int64_t dim, V index) {
    const Value selected = gather_through_view(at_least_1d(x), {axis_of(x, dim)},
                                               {slice_indices(x, axis_of(x, dim), index)});
    return x.rank() == 0 ? reshape(selected, {}) : selected;
  });
  structured<structured_index_copy>("index_copy", [](V x, int64_t dim, V index, V source) {
    return slices(dim, index)(Op::Select, x, source);
  });
  structured<structured_index_add>(
      "index_add", [](V x, int64_t dim, V index, V source, const Scalar& alpha) {
        return slices(dim, index)(Op::Add, widen(x), scaled(widen(source), alpha));
      });
  structured<structured_index_reduce>("index_reduce", [](V x, int64_t dim, V index, V source,
                                                         std::string_view name, bool include_self) {
    return reduce_into(slices(dim, index), x, source, name, include_self);
  });
  lower("index_fill_.int_Tensor", fill_slices);
  lower("index_fill_.int_Scalar", [](Call& call, V x, int64_t dim, V index, const Scalar& fill) {
    TORCH_CHECK(!fill.isComplex() || is(wide(x.dtype()), kComplex),
                "index_fill_(): Converting complex Scalar to non-complex type is not supported");
    return fill_slices(call, x, dim, index, to_checked_value(fill, x.dtype()));
  });

  structured<structured_gather>("gather", [](V self, int64_t dim, V index) {
    const Value x = at_least_1d(self);
    const auto [axes, indices, order] = Elements(x, dim, index);
    return transpose(gather_through_view(x, axes, indices), inverse_permutation(order));
  });
  structured<structured_scatter_src>("scatter.src", [](V x, int64_t dim, V index, V source) {
    return elements(dim, index)(Op::Select, x, source);
  });
  structured<structured_scatter_value>(
      "scatter.value", [](V x, int64_t dim, V index, const Scalar& fill) {
        return elements(dim, index)(Op::Select, x, to_checked_value(fill, x.dtype()));
      });
  structured<structured_scatter_add>("scatter_add", [](V x, int64_t dim, V index, V source) {
    return reduce_into(elements(dim, index), x, source, "sum", true);
  });
  structured<structured_scatter_reduce>(
      "scatter.reduce", [](V x, int64_t dim, V index, V source, std::string_view name) {
        return reduce_into(elements(dim, index), x, source, name, true);
      });
  structured<structured_scatter_value_reduce>(
      "scatter.value_reduce",
      [](V x, int64_t dim, V index, const Scalar& fill, std::string_view name) {
        return reduce_into(elements(dim, index), x, to_checked_value(fill, x.dtype()), name, true);
      });
  structured<structured_scatter_reduce_two>(
      "scatter_reduce.two",
      [](V x, int64_t dim, V index, V source, std::string_view name, bool include_self) {
        return reduce_into(elements(dim, index), x, source, name, include_self);
      });

  lower("take", [](V x, V index) { return gather(flatten(x), {0}, {flat_indices(x, index)}); });
  lower("put_", [](Call& call, V x, V index, V source, bool accumulate) {
    if (!accumulate) at::globalContext().alertNotDeterministic("put_");
    at::assert_no_internal_overlap(call.output());
    check_overlap(call, {call.argument(1).toTensor(), call.argument(2).toTensor()});
    return reshape(put(x, index, source, accumulate), x.shape());
  });
  lower("segment_reduce", segment_reduce);
  lower("_segment_reduce_backward", segment_reduce_backward);
});

}  // namespace
}  // namespace tpu::ops
