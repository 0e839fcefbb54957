#include "shapes/pad.h"

#include <cmath>

#include "ir/build/math.h"
#include "ir/build/matrix.h"
#include "ir/graph.h"
#include "ir/results.h"
#include "shapes/windows.h"

namespace tpu::shapes {

using namespace ir;

namespace {

bool any_symbol(const Dims& terms) { return std::ranges::any_of(terms, is_symbol); }

class Padder {
 public:
  Padder(const Trace& trace, int32_t position, const Values& operands, const Symbols& symbols,
         const PaddedAxes& axes)
      : trace_(trace),
        node_(trace[position]),
        position_(position),
        operands_(trace.operands(position)),
        in_(operands),
        symbols_(symbols),
        axes_(axes),
        shape_(symbols.shape(position)) {}

  Value run() const {
    if (node_.op != Op::Call && is_static()) return with_operands(node_, in_);
    if (is_elementwise(node_.op)) return same_op(in_);
    switch (node_.op) {
      case Op::Bitcast:
      case Op::Transpose:
      case Op::Broadcast:
      case Op::After:
        return same_op(in_);
      case Op::Result:
        return padded_result();
      case Op::Pool:
      case Op::ArgPool:
        return padded_pool();
      case Op::Fft:
        return padded_fft();
      case Op::Linalg:
        return padded_linalg();
      case Op::Call:
        return padded_call();
      case Op::Convolve:
        return padded_convolution();
      case Op::Iota:
        return convert(axes_.positions(shape_[0]), node_.dtype);
      case Op::Reshape:
        return padded_reshape();
      case Op::Slice:
        return padded_slice();
      case Op::Update:
        return write_at(site_at_offsets(shape_of(1)));
      case Op::DynamicSlice:
        return read_at(moving_site(shape_));
      case Op::DynamicUpdate:
        return write_at(moving_site(shape_of(1)));
      case Op::Concat:
        return padded_concat();
      case Op::Reverse:
        return padded_reverse();
      case Op::Reduce:
        return combining(node_.as<attr::Reduce>().combiner, node_.as<attr::Reduce>().axes);
      case Op::Scan:
        return combining(node_.as<attr::Scan>().combiner, {node_.as<attr::Scan>().axis});
      case Op::Sort:
        return padded_sort();
      case Op::Matmul:
        return same_op({zero_contracted(0), zero_contracted(1)});
      case Op::Gather:
        return padded_gather();
      case Op::Scatter:
        return padded_scatter();
      case Op::RaggedMatmul:
        return padded_ragged_matmul();
      case Op::Attention:
        return padded_attention();
      case Op::PagedAttention:
        return padded_paged_attention();
      case Op::PackedMatmul:
        return padded_packed_matmul();
      case Op::Collective:
        return padded_collective();
      default:
        throw CannotPad(str(node_.origin, " cannot be padded"));
    }
  }

 private:
  Dims shape_of(int64_t operand) const { return symbols_.shape(operands_[operand]); }

  bool is_static() const {
    for (int64_t i = 0; i < in_.size(); ++i) {
      if (any_symbol(shape_of(i))) return false;
    }
    return !any_symbol(shape_) &&
           !(has_offsets(node_.op) && any_symbol(symbols_.offsets(position_)));
  }

  Value same_op(Values operands) const {
    return make(node_.op, node_.dtype, axes_.capacities(shape_), std::move(operands),
                node_.attributes);
  }

  Value combining(Op combiner, const Dims& axes) const {
    return same_op({axes_.mask(in_[0], shape_of(0), axes, identity_of(combiner, node_.dtype))});
  }

  void require_fixed(const Dims& shape, int64_t first) const {
    if (any_symbol(shape.slice(first, shape.size()))) {
      throw CannotPad(str(node_.origin, " runs along a size that varies"));
    }
  }

  void require_fixed_axis(const Dims& shape, int64_t axis) const {
    require_fixed(shape.slice(axis, axis + 1), 0);
  }

  Value padded_fft() const {
    require_fixed_axis(shape_of(0), shape_.size() - 1);
    require_fixed_axis(shape_, shape_.size() - 1);
    return same_op(in_);
  }

  // Rows and columns of zeros are never pivots, and need no reflection. A matrix that must be
  // regular continues as the identity.
  Value padded_linalg() const {
    using namespace matrix;
    using Kind = attr::Linalg::Kind;
    const Kind kind = node_.as<attr::Linalg>().kind;
    if (kind == Kind::Eigh || kind == Kind::Svd) require_fixed(shape_of(0), rows_axis(in_[0]));
    Values operands;
    for (int64_t i = 0; i < in_.size(); ++i) {
      operands.push_back(
          axes_.compact(axes_.mask(in_[i], shape_of(i), constant(0, in_[i].dtype())), shape_of(i)));
    }
    Value& a = operands[0];
    const Value column = column_numbers(a), is_padding = column >= axes_.value(shape_of(0).back());
    if (kind == Kind::Cholesky || kind == Kind::SolveTriangular || kind == Kind::SolveLu)
      a = where(is_padding, identity(a.shape(), a.dtype()), a);
    if (kind == Kind::SolveLu) operands[2] = where(is_padding, column, operands[2]);
    if (kind == Kind::Reflect)
      operands[2] =
          corner(operands[2], 1, std::min({operands[2].size(-1), a.size(-2), a.size(-1)}));
    return same_op(std::move(operands));
  }

  Dims axes_of(const Slides& slides) const {
    return all_axes(shape_.size()).slice(shape_.size() - std::ssize(slides), shape_.size());
  }

  // Pads or cuts the far end of each axis of `x`, so that there is a window for each slot.
  void fill_capacity(Slides& slides, const Value& x) const {
    for (int64_t axis = x.rank() - std::ssize(slides); Slide& slide : slides) {
      slide.high = (axes_.capacity(shape_[axis]) - 1) * slide.stride + slide.span() - slide.low -
                   ((x.size(axis) - 1) * slide.input_dilation + 1);
      ++axis;
    }
  }

  // A window finds the same in the padding as it would beyond the end.
  Value padded_pool() const {
    attr::Pool pool = node_.as<attr::Pool>();
    const Dims along = axes_of(pool.slides);
    for (size_t i = 0; i < pool.slides.size(); ++i) {
      if (is_global(pool.slides[i], node_.operands[0].size(along[i])))
        pool.slides[i] = {.size = in_[0].size(along[i])};
    }
    fill_capacity(pool.slides, in_[0]);
    // Unlike a convolution, a pool cannot cut its input.
    Dims used = in_[0].shape();
    for (size_t i = 0; i < pool.slides.size(); ++i) {
      const int64_t unused = std::max<int64_t>(-pool.slides[i].high, 0);
      used[along[i]] -= unused;
      pool.slides[i].high += unused;
    }
    Values operands;
    for (const Value& x : in_) {
      // The labels of an ArgPool come second, and the least of them wins a tie.
      const Value fill = identity_of(operands.empty() ? pool.combiner : Op::Min, x.dtype());
      operands.push_back(
          resize(axes_.compact(axes_.mask(x, shape_of(0), along, fill), shape_of(0), along), used));
    }
    return axes_.spread(
        make(node_.op, node_.dtype, axes_.capacities(shape_), std::move(operands), std::move(pool)),
        shape_, along);
  }

  // In the gradient of a kernel, the batch is contracted, and the window is as large as a picture.
  Value padded_convolution() const {
    attr::Convolve convolution = node_.as<attr::Convolve>();
    if (convolution.batch_groups > 1) require_fixed_axis(shape_of(0), 0);
    if (convolution.channel_groups > 1) require_fixed_axis(shape_of(0), 1);
    if (convolution.batch_groups * convolution.channel_groups > 1) require_fixed_axis(shape_, 1);
    const Dims along = axes_of(convolution.slides);
    Dims mixed{1};
    for (const int64_t axis : along) {
      Slide& slide = convolution.slides[axis - 2];
      const bool reads_one_element = shape_of(1)[axis] == 1 && slide.low == 0 &&
                                     slide.input_dilation == 1 &&
                                     (slide.stride > 1 || shape_of(0)[axis] == shape_[axis]);
      if (!reads_one_element) mixed.push_back(axis);
      slide.size = in_[1].size(axis);
    }
    fill_capacity(convolution.slides, in_[0]);
    Values operands;
    for (const int64_t i : {0, 1}) {
      const Value zeroed = axes_.mask(in_[i], shape_of(i), mixed, constant(0, in_[i].dtype()));
      operands.push_back(axes_.compact(zeroed, shape_of(i), along));
    }
    return axes_.spread(make(Op::Convolve, node_.dtype, axes_.capacities(shape_),
                             std::move(operands), std::move(convolution)),
                        shape_, along);
  }

  // The function keeps its own sizes, whatever those of the values around it.
  Value padded_call() const {
    attr::Call call = node_.as<attr::Call>();
    Values operands;
    for (int64_t i = 0; i < in_.size(); ++i) {
      call.stands_alone = call.stands_alone || any_symbol(shape_of(i));
      operands.push_back(
          axes_.compact(axes_.mask(in_[i], shape_of(i), constant(0, in_[i].dtype())), shape_of(i)));
    }
    // Only the nodes that pick its results know their sizes.
    for (const int32_t at : symbols_.results_of(position_)) {
      call.stands_alone = call.stands_alone || any_symbol(symbols_.shape(at));
      call.results[trace_[at].as<attr::Result>().index].shape =
          axes_.capacities(symbols_.shape(at));
    }
    return make(Op::Call, node_.dtype, {}, std::move(operands), std::move(call));
  }

  Value padded_reshape() const {
    const Dims from = shape_of(0);
    const Dims padded = axes_.capacities(shape_);
    if (symbols_.factors(from) == symbols_.factors(shape_)) return reshape(in_[0], padded);
    // Elements move between rows, so each is fetched by its row-major position.
    if (from.empty() || shape_.empty()) throw CannotPad("a size that varies is reshaped away");
    Values position;
    for (int64_t axis = 0; axis < shape_.size(); ++axis) {
      position.push_back(broadcast(axes_.positions(shape_[axis]), padded, {axis}));
    }
    const Value flat = PaddedAxes::from_digits(position, axes_.values(shape_));
    Values source = PaddedAxes::to_digits(flat, axes_.values(from));
    for (int64_t axis = 0; axis < from.size(); ++axis) {
      source[axis] = axes_.slot_of(source[axis], from[axis]);
    }
    return gather(in_[0], all_axes(from.size()), source);
  }

  // The axes along which a window of `part` at `start` is not the whole of `whole`.
  static Dims partial_axes(const Dims& whole, const Dims& part, const Dims& start) {
    Dims partial;
    for (int64_t axis = 0; axis < whole.size(); ++axis) {
      if (start[axis] != 0 || part[axis] != whole[axis]) partial.push_back(axis);
    }
    return partial;
  }

  // Where a padded window lies. XLA would shift one that overhangs the end, so `roomy` has room
  // for it at `start`. That is the whole with zeros after it or, to spare a copy of a large whole,
  // only the region of the window's size at `origin`.
  struct Site {
    Dims partial;
    Value whole;
    Values origin;
    Value roomy;
    Values start;
  };

  // No start is further than `furthest`, where a symbol may be anywhere.
  Site site_of(const Dims& part, const Dims& partial, const Values& start,
               const Dims& furthest) const {
    const Value whole = axes_.compact(in_[0], shape_of(0), partial);
    const Dims window = axes_.capacities(part);
    Dims room = whole.shape(), room_in_region = window;
    bool fits = true;
    for (const int64_t axis : partial) {
      if (!is_symbol(part[axis])) continue;
      const int64_t last = is_symbol(furthest[axis]) ? room[axis] : furthest[axis];
      room[axis] = std::max(room[axis], last + window[axis]);
      if (room[axis] > whole.size(axis)) room_in_region[axis] *= 2;
      fits = fits && window[axis] <= whole.size(axis);
    }
    if (!fits || room == whole.shape() || 2 * product(room_in_region) > product(room))
      return {partial, whole, {}, resize(whole, room), start};
    Values origin = start, shift(start.size(), constant(0, start[0].dtype()));
    for (const int64_t axis : partial) {
      if (room_in_region[axis] == window[axis]) continue;
      const Value last = integer_constant(whole.size(axis) - window[axis], start[axis].dtype());
      origin[axis] = minimum(start[axis], last);
      shift[axis] = start[axis] - origin[axis];
    }
    const Value region = dynamic_slice(whole, origin, window);
    return {partial, whole, origin, resize(region, room_in_region), shift};
  }

  Site site_at_offsets(const Dims& part) const {
    const Dims start = symbols_.offsets(position_);
    return site_of(part, partial_axes(shape_of(0), part, start), axes_.values(start), start);
  }

  // The start is the last operands. XLA would make the window fit the padding, not the elements.
  Site moving_site(const Dims& part) const {
    const Dims whole = shape_of(0);
    const Dims partial = partial_axes(whole, part, Dims(whole.size(), 0));
    Values start = in_.slice(in_.size() - whole.size(), in_.size());
    for (const int64_t axis : partial) {
      const Value last =
          convert(axes_.value(whole[axis]) - axes_.value(part[axis]), start[axis].dtype());
      start[axis] = minimum(start[axis], last);
    }
    return site_of(part, partial, start, whole);
  }

  Value read_at(const Site& site) const {
    return axes_.spread(dynamic_slice(site.roomy, site.start, axes_.capacities(shape_)), shape_,
                        site.partial);
  }

  Value padded_slice() const {
    const Dims start = symbols_.offsets(position_);
    const Site site = site_at_offsets(shape_);
    if (any_symbol(start) || !site.origin.empty()) return read_at(site);
    return axes_.spread(slice(site.roomy, start, axes_.capacities(shape_)), shape_, site.partial);
  }

  Value write_at(const Site& site) const {
    const Dims part_shape = shape_of(1);
    Value part = axes_.compact(in_[1], part_shape, site.partial);
    // The padding of the part must leave what lies beneath it.
    for (const int64_t axis : site.partial) {
      if (!is_symbol(part_shape[axis])) continue;
      const Value inside = iota(part.shape(), axis, DType::S32) < axes_.value(part_shape[axis]);
      part = where(inside, part, dynamic_slice(site.roomy, site.start, part.shape()));
    }
    Value updated = dynamic_update(site.roomy, part, site.start);
    if (!site.origin.empty())
      updated = dynamic_update(site.whole, resize(updated, part.shape()), site.origin);
    return axes_.spread(resize(updated, axes_.capacities(shape_)), shape_, site.partial);
  }

  // For parts whose count varies, as the results of a loop do. All take the same step.
  Value one_by_one(int64_t axis) const {
    Value result = zeros(axes_.capacities(shape_), node_.dtype);
    Dims start(shape_.size(), 0);
    for (const Value& part : in_) {
      result = update(result, part, start);
      start[axis] += part.size(axis);
    }
    return axes_.spread(result, shape_, {axis});
  }

  // Each part is written over the padding of those before it. Appending a fixed amount to a
  // donated buffer therefore happens in place.
  Value padded_concat() const {
    const int64_t axis = node_.as<attr::Concat>().axis;
    Dims lengths;
    for (int64_t i = 0; i < in_.size(); ++i) lengths.push_back(shape_of(i)[axis]);
    if (!any_symbol(lengths)) return is_symbol(shape_[axis]) ? one_by_one(axis) : same_op(in_);

    const Dims padded = axes_.capacities(shape_);
    Dims room = padded;
    for (const Term length : lengths.slice(1, lengths.size())) {
      if (is_symbol(length))
        room[axis] = std::max(room[axis], padded[axis] + axes_.capacity(length));
    }
    Value result = resize(axes_.compact(in_[0], shape_of(0), {axis}), room);
    Values start(shape_.size(), axes_.value(0));
    for (int64_t i = 1; i < in_.size(); ++i) {
      start[axis] = start[axis] + axes_.value(lengths[i - 1]);
      result = dynamic_update(result, axes_.compact(in_[i], shape_of(i), {axis}), start);
    }
    return axes_.spread(resize(result, padded), shape_, {axis});
  }

  Value padded_reverse() const {
    Value result = in_[0];
    for (const int64_t axis : node_.as<attr::Reverse>().axes) {
      const Term size = shape_[axis];
      if (is_symbol(size)) {
        const Value mirrored = axes_.value(size) - 1 - axes_.positions(size);
        result = gather(result, {axis}, {axes_.slot_of(mirrored, size)});
      } else {
        result = reverse(result, {axis});
      }
    }
    return result;
  }

  // Sorts, attention, Linalg and foreign functions work on axes that have their elements first.
  Value padded_result() const {
    const Value x = result(in_[0], node_.as<attr::Result>().index);
    if (in_[0]->op == Op::Sort) return axes_.spread(x, shape_, {in_[0]->as<attr::Sort>().axis});
    if (in_[0]->op == Op::Linalg) return axes_.spread(resize(x, axes_.capacities(shape_)), shape_);
    return in_[0]->op == Op::Attention || in_[0]->op == Op::Call ? axes_.spread(x, shape_) : x;
  }

  // Padding gets the key that sorts last; stability keeps it behind elements with that key.
  Value padded_sort() const {
    const auto& order = node_.as<attr::Sort>();
    const Dims axis{order.axis};
    const Value keys =
        axes_.mask(in_[0], shape_of(0), axis, sorts_last(in_[0].dtype(), order.descending));
    return same_op(
        {axes_.compact(keys, shape_of(0), axis), axes_.compact(in_[1], shape_of(0), axis)});
  }

  // Both operands, since zero times NaN is NaN.
  Value zero_contracted(int64_t operand) const {
    const auto& product = node_.as<attr::Matmul>();
    const bool transposed = operand == 0 ? product.transposed_a : product.transposed_b;
    const int64_t axis = shape_.size() - (transposed == (operand == 0) ? 2 : 1);
    return axes_.mask(in_[operand], shape_of(operand), {axis}, constant(0, in_[operand].dtype()));
  }

  // Only the rows may vary. Once their padding comes last, it is in no group.
  Value padded_ragged_matmul() const {
    const bool by_rows = in_[1].rank() == 3;
    require_fixed(shape_of(0), 1);
    require_fixed(shape_of(1), by_rows ? 0 : 1);
    require_fixed(shape_of(2), 0);
    const auto rows = [&](int64_t i) {
      return axes_.compact(axes_.mask(in_[i], shape_of(i), constant(0, node_.dtype)), shape_of(i));
    };
    return axes_.spread(same_op({rows(0), rows(1), in_[2]}), shape_);
  }

  Value padded_packed_matmul() const {
    for (int64_t i = 0; i < in_.size(); ++i) require_fixed(shape_of(i), i == 0 ? 1 : 0);
    if (!node_.as<attr::PackedMatmul>().is_ragged) return same_op(in_);
    Values operands = in_;
    operands[0] = axes_.compact(in_[0], shape_of(0));
    return axes_.spread(same_op(std::move(operands)), shape_);
  }

  // A request of padding ends at row 0, and so has no rows.
  Value padded_paged_attention() const {
    constexpr int64_t kEnds = 3;
    Values operands;
    for (int64_t i = 0; i < in_.size(); ++i) {
      if (i < 2) require_fixed(shape_of(i), 1);
      const Value x =
          i == kEnds ? axes_.mask(in_[i], shape_of(i), constant(0, DType::S32)) : in_[i];
      operands.push_back(axes_.compact(x, shape_of(i)));
    }
    return axes_.spread(same_op(std::move(operands)), shape_);
  }

  Value padded_gather() const {
    Values operands{in_[0]};
    for (int64_t i = 1; i < in_.size(); ++i) {
      operands.push_back(axes_.slot_of(in_[i], shape_of(0)[node_.as<attr::Gather>().axes[i - 1]]));
    }
    return same_op(std::move(operands));
  }

  Value padded_scatter() const {
    Values operands{in_[0], in_[1]};
    for (int64_t i = 2; i < in_.size(); ++i) {
      operands.push_back(axes_.slot_of(in_[i], shape_[node_.as<attr::Scatter>().axes[i - 2]]));
    }
    // An index of -1 drops the update.
    operands[2] = axes_.mask(operands[2], shape_of(2), constant(-1, operands[2].dtype()));
    return same_op(std::move(operands));
  }

  // The ranks agree on the sizes of the operand but not on their factors, so it travels compact.
  // Each rank's part of the first axis has equal room.
  Value padded_collective() const {
    using enum Collective::Kind;
    const auto& collective = node_.as<Collective>();
    const Term from = shape_of(0)[0], to = shape_[0];
    Value x = axes_.compact(in_[0], shape_of(0));
    if (collective.kind == AllReduce || !is_symbol(from))
      return axes_.spread(exchange(collective, x), shape_);

    const int64_t ranks = collective.size;
    const int64_t room = collective.kind == AllGather       ? x.size(0)
                         : collective.kind == ReduceScatter ? axes_.capacity(to)
                                                            : (x.size(0) + ranks - 1) / ranks;
    const Value stride = integer_constant(room, DType::S32);
    const Value part = collective.kind == AllGather
                           ? axes_.value(from)
                           : axes_.value(from) / integer_constant(ranks, DType::S32);
    if (collective.kind != AllGather) {
      const Value slot = iota({ranks * room}, 0, DType::S32);
      x = gather(x, {0}, {slot / stride * (part - stride) + slot});
    }
    x = exchange(collective, x);
    if (collective.kind == ReduceScatter) return axes_.spread(x, shape_);
    const Value row = axes_.positions(to);
    return axes_.spread(gather(x, {0}, {row / part * (stride - part) + row}), shape_,
                        remove_axes(all_axes(shape_.size()), {0}));
  }

  // Padded keys are left to the node, since a good kernel never reads them. Padding that the
  // products run over is zeroed.
  Value padded_attention() const {
    const Dims query = shape_of(0);
    const Dims key = shape_of(1);
    if (query[1] != key[1] && (is_symbol(query[1]) || is_symbol(key[1]))) {
      throw CannotPad("the number of grouped attention heads varies");
    }
    Values operands;
    for (int64_t i = 0; i < in_.size(); ++i) {
      const bool is_key_or_value = i == 1 || i == 2;
      const Dims padded = is_key_or_value ? Dims{3} : all_axes(in_[i].rank());
      const Value zeroed = axes_.mask(in_[i], shape_of(i), padded, constant(0, in_[i].dtype()));
      operands.push_back(axes_.compact(zeroed, shape_of(i)));
    }
    Attention attention = Attention::of(node_, operands);
    if (attention.bias) {
      const Dims scores{query[0], query[1], query[2], key[2]};
      for (int64_t axis = 0; axis < 4; ++axis) {
        const Term size = shape_of(4)[axis];
        if (size != 1 && size != scores[axis]) throw CannotPad("a mask broadcasts only at times");
      }
    }
    if (is_symbol(key[2])) attention.key_count = axes_.value(key[2]);
    return attention.build()[0]->operands[0];
  }

  const Trace& trace_;
  const Node& node_;
  int32_t position_;
  std::span<const int32_t> operands_;
  const Values& in_;
  const Symbols& symbols_;
  const PaddedAxes& axes_;
  Dims shape_;
};

}  // namespace

Value pad(const Trace& trace, int32_t position, const Values& operands, const Symbols& symbols,
          const PaddedAxes& axes) {
  return Padder(trace, position, operands, symbols, axes).run();
}

}  // namespace tpu::shapes
