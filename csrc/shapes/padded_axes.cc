#include "shapes/padded_axes.h"

#include "ir/build/math.h"

namespace tpu::shapes {

using namespace ir;

int64_t PaddedAxes::capacity(Term term) const {
  if (!is_symbol(term)) return term;
  int64_t result = 1;
  for (const Term factor : symbols_.factors(term)) {
    result *= is_symbol(factor) ? capacities_[symbol_index(factor)] : factor;
  }
  return result;
}

Dims PaddedAxes::capacities(const Dims& shape) const {
  Dims result;
  for (const Term term : shape) result.push_back(capacity(term));
  return result;
}

Value PaddedAxes::value(Term term) const {
  return is_symbol(term) ? values_[symbol_index(term)] : integer_constant(term, DType::S32);
}

Values PaddedAxes::values(const Dims& terms) const {
  Values result;
  for (const Term term : terms) result.push_back(value(term));
  return result;
}

Values PaddedAxes::constant_capacities(const Dims& terms) const {
  return values(capacities(terms));
}

Value PaddedAxes::slots(Term term) const { return iota({capacity(term)}, 0, DType::S32); }

bool PaddedAxes::interleaved(Term term) const {
  const Dims factors = symbols_.factors(term);
  return factors.size() > 1 && std::any_of(factors.begin() + 1, factors.end(), is_symbol);
}

Values PaddedAxes::to_digits(Value index, const Values& radices) {
  Values digits(radices.size(), Value());
  for (int64_t i = radices.size() - 1; i > 0; --i) {
    digits[i] = index % radices[i];
    index = index / radices[i];
  }
  digits[0] = std::move(index);
  return digits;
}

Value PaddedAxes::from_digits(const Values& digits, const Values& radices) {
  Value index = digits[0];
  for (int64_t i = 1; i < digits.size(); ++i) index = index * radices[i] + digits[i];
  return index;
}

Value PaddedAxes::positions(Term term) const {
  if (!interleaved(term)) return slots(term);
  const Dims factors = symbols_.factors(term);
  return from_digits(to_digits(slots(term), constant_capacities(factors)), values(factors));
}

Value PaddedAxes::slot_of(const Value& index, Term term) const {
  if (!interleaved(term)) return index;
  const Dims factors = symbols_.factors(term);
  return from_digits(to_digits(convert(index, DType::S32), values(factors)),
                     constant_capacities(factors));
}

Value PaddedAxes::occupied(Term term) const {
  Value& result = occupied_[term];
  if (result) return result;
  if (!interleaved(term)) return result = slots(term) < value(term);
  const Dims factors = symbols_.factors(term);
  const Values digits = to_digits(slots(term), constant_capacities(factors));
  for (int64_t i = 0; i < factors.size(); ++i) {
    if (!is_symbol(factors[i])) continue;
    const Value inside = digits[i] < value(factors[i]);
    result = result ? result & inside : inside;
  }
  return result;
}

Value PaddedAxes::mask(const Value& x, const Dims& shape, const Dims& axes,
                       const Value& fill) const {
  Value inside;
  for (const int64_t axis : axes) {
    if (!is_symbol(shape[axis])) continue;
    const Value along = broadcast(occupied(shape[axis]), x.shape(), {axis});
    inside = inside ? inside & along : along;
  }
  return inside ? where(inside, x, fill) : x;
}

Value PaddedAxes::mask(const Value& x, const Dims& shape, const Value& fill) const {
  return mask(x, shape, all_axes(x.rank()), fill);
}

Value PaddedAxes::compact(const Value& x, const Dims& shape, const Dims& axes) const {
  Value result = x;
  for (const int64_t axis : axes) {
    const Term term = shape[axis];
    if (interleaved(term)) result = gather(result, {axis}, {slot_of(slots(term), term)});
  }
  return result;
}

Value PaddedAxes::compact(const Value& x, const Dims& shape) const {
  return compact(x, shape, all_axes(x.rank()));
}

Value PaddedAxes::spread(const Value& x, const Dims& shape, const Dims& axes) const {
  Value result = x;
  for (const int64_t axis : axes) {
    if (interleaved(shape[axis])) result = gather(result, {axis}, {positions(shape[axis])});
  }
  return result;
}

Value PaddedAxes::spread(const Value& x, const Dims& shape) const {
  return spread(x, shape, all_axes(x.rank()));
}

}  // namespace tpu::shapes
