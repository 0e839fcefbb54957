// Reductions and scans.

#include <ATen/core/ATen_fwd.h>
#include <ATen/ops/all_meta.h>
#include <ATen/ops/amax_meta.h>
#include <ATen/ops/amin_meta.h>
#include <ATen/ops/aminmax_meta.h>
#include <ATen/ops/any_meta.h>
#include <ATen/ops/argmax_meta.h>
#include <ATen/ops/argmin_meta.h>
#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>
#include <ATen/ops/hash_tensor_meta.h>
#include <ATen/ops/linalg_vector_norm_meta.h>
#include <ATen/ops/max_meta.h>
#include <ATen/ops/mean_meta.h>
#include <ATen/ops/min_meta.h>
#include <ATen/ops/norm_meta.h>
#include <ATen/ops/prod_meta.h>
#include <ATen/ops/renorm_meta.h>
#include <ATen/ops/sum_meta.h>
#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

// The operand of a sum or product: in the output's dtype, widened to accumulate.
Value accumulated(const Call& call, V x) { return widen(convert(x, call.dtype())); }
Value truth(V x) { return convert(x, DType::Bool); }

// For any and all, unlike the others, an empty list of dimensions means none.
template <Op kCombiner>
Value truth_over(V x, Dimensions dims) {
  return reduce(kCombiner, truth(x), dims && dims->empty() ? Dims() : axes_of(x, dims));
}

template <Op kCombiner>
Value extreme(V x) {
  TORCH_CHECK(x.numel() > 0, current_origin(),
              "(): Expected reduction dim to be specified for input.numel() == 0.");
  return reduce(kCombiner, x, all_axes(x.rank()));
}

template <Op kCombiner>
Values extreme_with_index(V x, int64_t dim) {
  return {reduce(kCombiner, x, axes_of(x, dim)),
          arg_extreme(kCombiner, at_least_1d(x), axis_of(x, dim))};
}

template <Op kCombiner>
Value index_of_extreme(V x, std::optional<int64_t> dim) {
  TORCH_CHECK(x.dtype() != DType::Bool, current_origin(), "(): does not support bool input");
  return dim ? arg_extreme(kCombiner, at_least_1d(x), axis_of(x, *dim))
             : arg_extreme(kCombiner, flatten(x), 0);
}

// The index is that of the last element to equal the running extreme.
template <Op kCombiner>
void running_extreme(V self, const Tensor& values, const Tensor& indices, int64_t dim) {
  const Value x = at_least_1d(self);
  const int64_t axis = axis_of(x, dim);
  const Value best = scan(kCombiner, x, axis);

  write(values, reshape(best, self.shape()));
  write(indices, reshape(scan(Op::Max, where((x == best) | isnan(x), positions(x, axis), 0), axis),
                         self.shape()));
}

Value norm(Call& call, V x, const std::optional<Scalar>& order, Dimensions dims) {
  require_kind(call.dtype(), kInexact);
  const Value operand =
      is(x.dtype(), kComplex) ? convert(x, complex_dtype(call.dtype())) : accumulated(call, x);
  return vector_norm(operand, order.value_or(2).toDouble(), axes_of(x, dims));
}

Value renorm(V self, const Scalar& order, int64_t dim, const Scalar& limit) {
  const Value x = widen(self);
  const Dims axes = other_axes(x, {axis_of(x, dim)});
  const Value length = vector_norm(x, order.toDouble(), axes), most = like(length, limit);
  return x * unreduce(convert(where(length > most, most / (length + 1e-7), 1), x.dtype()), x, axes);
}

Value hash(V x, IntArrayRef dims, bool /*keepdim*/, int64_t mode) {
  TORCH_CHECK(mode == 0, "Unknown hash_tensor mode: ", mode);
  const Value bits =
      is(x.dtype(), kFloat) ? bitcast(convert(x, DType::F64), DType::U64) : convert(x, DType::U64);
  return reduce(Op::Xor, bits, axes_of(x, dims));
}

// The variance or its root, and the mean.
template <bool kRoot>
Values moments(V self, Dimensions dims, const std::optional<Scalar>& correction, bool keepdim) {
  TORCH_CHECK(is(self.dtype(), kInexact),
              "std and var only support floating point and complex dtypes");
  const Value x = widen(self);
  const Dims axes = axes_of(x, dims);
  const auto terms = static_cast<double>(product(select_axes(x.shape(), axes)));
  if (terms <= correction.value_or(1).toDouble())
    TORCH_WARN(current_origin(), "(): degrees of freedom is <= 0, so the result is not finite");
  const Value centre = mean(x, axes);
  const Value distance = abs(x - unreduce(centre, x, axes));
  const Value freedom = maximum(count(distance, axes) - like(distance, correction.value_or(1)), 0);
  const Value variance = sum(distance * distance, axes) / freedom;
  const Dims shape = keepdim ? kept_shape(x, axes) : centre.shape();
  return {reshape(convert(kRoot ? sqrt(variance) : variance, real_dtype(self.dtype())), shape),
          reshape(convert(centre, self.dtype()), shape)};
}

template <bool kRoot>
Value spread(V x, Dimensions dims, const std::optional<Scalar>& correction, bool keepdim) {
  return moments<kRoot>(x, dims, correction, keepdim)[0];
}

const OpFamily kReduce([] {
  structured<structured_sum_dim_IntList>("sum.dim_IntList", [](Call& call, V x, Dimensions dims) {
    return sum(accumulated(call, x), axes_of(x, dims));
  });
  structured<structured_mean_dim>("mean.dim", [](Call& call, V x, Dimensions dims) {
    return mean(accumulated(call, x), axes_of(x, dims));
  });
  structured<structured_prod_dim_int>("prod.dim_int", [](Call& call, V x, int64_t dim) {
    return reduce(Op::Mul, accumulated(call, x), axes_of(x, dim));
  });
  lower("prod", [](const Tensor& self, std::optional<c10::ScalarType> type) {
    return read(self.flatten().prod(0, false, type));
  });
  lower("count_nonzero.dim_IntList", [](V x, IntArrayRef dims) {
    return convert(sum(convert(x != 0, index_dtype(x.numel())), axes_of(x, dims)), DType::S64);
  });
  structured<structured_linalg_vector_norm>("linalg_vector_norm", norm);
  structured<structured_norm_ScalarOpt_dim>("norm.ScalarOpt_dim", norm);
  structured<structured_norm_ScalarOpt_dim_dtype>("norm.ScalarOpt_dim_dtype", norm);
  structured<structured_renorm>("renorm", renorm);
  structured<structured_hash_tensor>("hash_tensor", hash);
  structured<structured_sum_dim_IntList>("nansum", [](Call& call, V x, Dimensions dims) {
    return sum(accumulated(call, where(isnan(x), 0, x)), axes_of(x, dims));
  });
  lower("trace", [](const Tensor& self) {
    TORCH_CHECK(self.dim() == 2, "trace: expected a matrix, but got tensor with dim ", self.dim());
    return self.diagonal().sum();
  });
  lower("_aminmax", [](V x) { return Values{extreme<Op::Min>(x), extreme<Op::Max>(x)}; });
  lower("var.correction", spread<false>);
  lower("std.correction", spread<true>);
  lower("var_mean.correction", moments<false>);
  lower("std_mean.correction", moments<true>);

  structured<structured_any>("any", [](V x) { return truth_over<Op::Max>(x, std::nullopt); });
  structured<structured_any_dim>("any.dim",
                                 [](V x, int64_t dim) { return truth_over<Op::Max>(x, dim); });
  structured<structured_any_dims>("any.dims", truth_over<Op::Max>);
  structured<structured_all>("all", [](V x) { return truth_over<Op::Min>(x, std::nullopt); });
  structured<structured_all_dim>("all.dim",
                                 [](V x, int64_t dim) { return truth_over<Op::Min>(x, dim); });
  structured<structured_all_dims>("all.dims", truth_over<Op::Min>);

  lower("max", extreme<Op::Max>);
  lower("min", extreme<Op::Min>);
  structured<structured_max_dim>("max.dim", extreme_with_index<Op::Max>);
  structured<structured_min_dim>("min.dim", extreme_with_index<Op::Min>);
  structured<structured_argmax>("argmax", index_of_extreme<Op::Max>);
  structured<structured_argmin>("argmin", index_of_extreme<Op::Min>);
  structured<structured_amax>("amax",
                              [](V x, IntArrayRef dims) { return amax(x, axes_of(x, dims)); });
  structured<structured_amin>("amin",
                              [](V x, IntArrayRef dims) { return amin(x, axes_of(x, dims)); });
  structured<structured_aminmax>("aminmax", [](V x, std::optional<int64_t> dim) {
    const Dims axes = dim ? axes_of(x, *dim) : all_axes(x.rank());
    return Values{amin(x, axes), amax(x, axes)};
  });

  structured<structured_cumsum>("cumsum", [](Call& call, V x, int64_t dim) {
    return scan(Op::Add, accumulated(call, at_least_1d(x)), axis_of(x, dim));
  });
  structured<structured_cumprod>("cumprod", [](Call& call, V x, int64_t dim) {
    return scan(Op::Mul, accumulated(call, at_least_1d(x)), axis_of(x, dim));
  });
  lower("_cummax_helper", running_extreme<Op::Max>);
  lower("_cummin_helper", running_extreme<Op::Min>);
  lower("_logcumsumexp", [](V x, int64_t dim) {
    return reshape(convert(scan(Op::LogAddExp, widen(at_least_1d(x)), axis_of(x, dim)), x.dtype()),
                   x.shape());
  });
});

}  // namespace
}  // namespace tpu::ops
