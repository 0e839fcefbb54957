// Sorting, and what is found by sorting: order statistics, unique elements and searches.
#include <ATen/ScalarOps.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/isin_meta.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>

#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value keep_if(bool keepdim, V self, int64_t axis, V x) {
  return keepdim && self.rank() > 0 ? x : squeeze(x, axis);
}

// The value and index at a place in the sorted order. `place` gives that from the sorted values.
template <class Place>
Values order_statistic(V self, int64_t dim, bool keepdim, const Place& place) {
  const Value x = at_least_1d(self);
  const int64_t axis = axis_of(x, dim);
  TORCH_CHECK_INDEX(x.size(axis) > 0, current_origin(), "(): Expected reduction dim ", axis,
                    " to have non-zero size.");
  const Sorted sorted = sort(x, axis, false);
  const Value index = broadcast_to(place(sorted.values, axis), kept_shape(x, {axis}));
  // Where `place` does not read the sorted values, they are never gathered.
  const Value source = take_along(sorted.indices, axis, index);
  return {keep_if(keepdim, self, axis, take_along(x, axis, source)),
          keep_if(keepdim, self, axis, convert(source, DType::S64))};
}

Values kth_value(V x, int64_t k, int64_t dim, bool keepdim) {
  return order_statistic(x, dim, keepdim, [&](V sorted, int64_t axis) {
    TORCH_CHECK(k >= 1 && k <= sorted.size(axis),
                "kthvalue(): selected number k out of range for dimension ", axis);
    return integer_scalar(k - 1, index_dtype(k));
  });
}

template <bool kSkipNan>
Values median(V x, int64_t dim, bool keepdim) {
  return order_statistic(x, dim, keepdim, [&](V sorted, int64_t axis) {
    const Value numbers = unsqueeze(
        sum(convert(~isnan(at_least_1d(x)), index_dtype(sorted.size(axis))), {axis}), axis);
    const Value middle = maximum(numbers - 1, 0) / 2;
    return kSkipNan ? middle
                    : where(numbers < size_like(numbers, sorted.size(axis)), numbers, middle);
  });
}

template <bool kSkipNan>
Value median_of_all(V x) {
  return x.numel() == 0 ? constant(is(x.dtype(), kFloat) ? NAN : 0, x.dtype())
                        : median<kSkipNan>(flatten(x), 0, false)[0];
}

// Whether each element along `axis` differs from the one before, with the first counted as new.
Value changes(V x, int64_t axis) {
  return (positions(x, axis) == 0) | (x != extend(x, axis, 1, -1, constant(0, x.dtype())));
}

Values mode(Call& call, V x, int64_t dim, bool keepdim) {
  for (const size_t i : {0, 1}) {
    const DType expected = i == 0 ? x.dtype() : DType::S64;
    TORCH_CHECK(!call.output(i).defined() || call.dtype(i) == expected,
                "mode: expected scalar type ", info(expected).name, " but got ",
                call.output(i).scalar_type(), " for ", i == 0 ? "values" : "indices");
  }
  return order_statistic(x, dim, keepdim, [](V sorted, int64_t axis) {
    const Value index = positions(sorted, axis);
    const Value run = index - scan(Op::Max, where(changes(sorted, axis), index, 0), axis);
    return unsqueeze(arg_extreme(Op::Max, run, axis), axis);
  });
}

// By stable sorts from the last column to the first.
Value lexicographic_order(V rows) {
  if (rows.size(1) == 1) return sort(flatten(rows), 0, false).indices;
  return for_loop(rows.size(1), {positions(rows.size(0))}, [&](V turn, const Values& order) {
    const Value column = gather(rows, {1}, {size_like(turn, rows.size(1) - 1) - turn});
    return Values{take_along(order[0], 0, sort(take_along(column, 0, order[0]), 0, false).indices)};
  })[0];
}

// Groups equal slices along `dim`, or equal elements. Only the number of groups is read back.
Values unique(Call& call, const Tensor& self, std::optional<int64_t> dim, bool consecutive,
              bool want_inverse, bool want_counts) {
  const Tensor slices =
      dim ? self.movedim(c10::maybe_wrap_dim(*dim, self.dim(), false), 0) : self.flatten();
  const int64_t size = slices.size(0);
  TORCH_CHECK(
      size == 0 || self.numel() > 0,
      "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied");
  const Value none = zeros({0}, DType::S64);
  if (size == 0)
    return {read(dim ? self : slices),
            want_inverse && !dim ? zeros(to_dims(self.sizes()), DType::S64) : none, none};

  const auto keep = [&](V x) { return to_tensor(x, call.device()); };
  const auto [firsts, inverse, counts, total] = [&] {
    const Value rows = reshape(read(slices), {size, self.numel() / size});
    const Value order = consecutive ? positions(size) : lexicographic_order(rows);
    const Value is_new = amax(changes(gather(rows, {0}, {order}), 0), {1});
    const Value group = scan(Op::Add, convert(is_new, order.dtype()), 0) - 1,
                blank = zeros({size}, order.dtype());
    return std::tuple(
        keep(scatter(Op::Select, blank, {0}, {where(is_new, group, -1)}, order)),
        want_inverse ? keep(convert(scatter(Op::Select, blank, {0}, {order}, group), DType::S64))
                     : Tensor(),
        want_counts ? keep(scatter(Op::Add, blank, {0}, {group}, blank + 1)) : Tensor(),
        keep(amax(group) + 1));
  }();
  const auto groups = total.item<int64_t>();
  const Value distinct = gather(read(slices), {0}, {narrow(read(firsts), 0, 0, groups)});
  if (dim) call.define_output_like(keep(distinct).movedim(0, *dim));
  return {dim ? move_axis(distinct, 0, axis_of(distinct, *dim)) : distinct,
          want_inverse ? reshape(read(inverse), dim ? Dims{size} : to_dims(self.sizes())) : none,
          want_counts ? convert(narrow(read(counts), 0, 0, groups), DType::S64) : none};
}

// A tensor or a number, which promotes as an operand of arithmetic does.
Tensor as_tensor(const c10::IValue& operand) {
  return operand.isTensor() ? operand.toTensor()
                            : at::native::wrapped_scalar_tensor(operand.toScalar());
}

Value search(Call& call, const Tensor& sequence, const c10::IValue& sought, bool narrow_result,
             bool right, std::optional<std::string_view> side, V sorter) {
  TORCH_CHECK(!side || side == "right" || (side == "left" && !right),
              "torch.searchsorted(): side can only be 'left' or 'right', and 'left' contradicts "
              "right=True, but got ",
              *side);
  const Tensor values = as_tensor(sought);
  TORCH_CHECK(values.dim() > 0 || sequence.dim() == 1,
              "torch.searchsorted(): input value can be a scalar only when boundaries tensor "
              "dimension is 1, but got ",
              sequence.sizes());
  const DType counter = narrow_result ? DType::S32 : DType::S64;
  TORCH_CHECK(!call.output().defined() || call.dtype() == counter,
              "torch.searchsorted(): output tensor's dtype is wrong: expected ", info(counter).name,
              ", but got ", call.output().scalar_type());
  if (!values.is_contiguous() || !sequence.is_contiguous()) {
    TORCH_WARN_ONCE("torch.searchsorted(): a tensor is non-contiguous, which costs a copy of it");
  }
  TORCH_CHECK(sequence.dim() == 1 || (sequence.dim() > 1 && values.dim() == sequence.dim() &&
                                      values.sizes().slice(0, values.dim() - 1) ==
                                          sequence.sizes().slice(0, values.dim() - 1)),
              "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 "
              "dimensions of boundaries tensor and input value tensor must match, but we got ",
              sequence.sizes(), " and ", values.sizes());
  const DType dtype = to_dtype(at::result_type(sequence, values));
  Value sorted = read(sequence, dtype);
  if (sorter) {
    TORCH_CHECK(sorter.shape() == sorted.shape(),
                "torch.searchsorted(): boundary and sorter must have the same size, but got ",
                sequence.sizes(), " and ", to_sizes(sorter.shape()));
    TORCH_CHECK(sorter.dtype() == DType::S64,
                "torch.searchsorted(): sorter must be a tensor of long dtype, but got ",
                info(sorter.dtype()).name);
    sorted = take_along(sorted, sorted.rank() - 1,
                        checked_index(sorter, sorted.size(-1), Negative::Invalid));
  }
  return convert(search_sorted(sorted, read(values, dtype), right || side == "right"), counter);
}

Value bucketize(Call& call, const c10::IValue& values, const Tensor& boundaries, bool narrow_result,
                bool right) {
  TORCH_CHECK(boundaries.dim() == 1, "boundaries tensor must be 1 dimension, but got dim(",
              boundaries.dim(), ")");
  return search(call, boundaries, values, narrow_result, right, std::nullopt, {});
}

Value isin(const c10::IValue& given_elements, const c10::IValue& given_tests, bool /*unique*/,
           bool invert) {
  constexpr int64_t kMostCompared = 64;
  const Tensor left = as_tensor(given_elements), right = as_tensor(given_tests);
  const DType dtype = to_dtype(at::result_type(left, right));
  const Value elements = flatten(read(left, dtype)), tests = flatten(read(right, dtype));
  Value found;
  if (tests.numel() <= kMostCompared) {
    found = amax(unsqueeze(elements, 1) == tests, {1});
  } else {
    // The search would take NaN to be below everything.
    const Value sorted = sort(tests, 0, false).values;
    const Value place =
        search_sorted(where(isnan(sorted), highest(dtype), sorted), elements, false);
    found = gather(sorted, {0}, {minimum(place, size_like(place, tests.numel() - 1))}) == elements;
  }
  return invert ? ~found : found;
}

const OpFamily kSort([] {
  structured<structured_sort_stable>(
      "sort.stable", [](V x, std::optional<bool> /*stable*/, int64_t dim, bool descending) {
        const Sorted sorted = sort(at_least_1d(x), axis_of(x, dim), descending);
        return Values{sorted.values, sorted.indices};
      });
  structured<structured_topk>("topk", [](V x, int64_t k, int64_t dim, bool largest) {
    const int64_t axis = axis_of(x, dim);
    const Sorted sorted = sort(at_least_1d(x), axis, largest);
    return Values{narrow(sorted.values, axis, 0, k), narrow(sorted.indices, axis, 0, k)};
  });
  lower("kthvalue", kth_value);
  lower("median.dim", median<false>);
  lower("nanmedian.dim", median<true>);
  lower("median", median_of_all<false>);
  lower("nanmedian", median_of_all<true>);
  lower("mode", mode);

  lower("_unique", [](Call& call, const Tensor& x, bool /*sorted*/, bool inverse) {
    return unique(call, x, std::nullopt, false, inverse, false).slice(0, 2);
  });
  lower("_unique2", [](Call& call, const Tensor& x, bool /*sorted*/, bool inverse, bool counts) {
    return unique(call, x, std::nullopt, false, inverse, counts);
  });
  lower("unique_dim", [](Call& call, const Tensor& x, int64_t dim) {
    return unique(call, x, dim, false, true, true);
  });
  lower("unique_dim_consecutive", [](Call& call, const Tensor& x, int64_t dim) {
    return unique(call, x, dim, true, true, true);
  });
  lower("unique_consecutive",
        [](Call& call, const Tensor& x, bool inverse, bool counts, std::optional<int64_t> dim) {
          if (!dim || (*dim == 0 && x.dim() == 1))
            return unique(call, x, std::nullopt, true, inverse, counts);
          return unique(call, x, dim, true, true, true);
        });

  lower("searchsorted.Tensor", search);
  lower("searchsorted.Scalar", search);
  lower("bucketize.Tensor", bucketize);
  lower("bucketize.Scalar", bucketize);
  structured<structured_isin_Tensor_Tensor>("isin.Tensor_Tensor", isin);
  structured<structured_isin_Tensor_Scalar>("isin.Tensor_Scalar", isin);
  // PyTorch's meta function gives this form an empty result, and leaves its kernel to resize that.
  lower("isin.Scalar_Tensor",
        [](const Scalar& element, const Tensor& tests, bool unique, bool invert) {
          return at::isin(at::native::wrapped_scalar_tensor(element).to(
                              tests.device(), at::result_type(tests, element)),
                          tests, unique, invert);
        });
});

}  // namespace
}  // namespace tpu::ops
