// Graves and others, "Connectionist temporal classification" (2006). A path goes through the
// states of its target: the labels, with a blank before, between and after them.
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

std::vector<int64_t> lengths_of(const c10::IValue& given) {
  if (!given.isTensor()) return given.toIntVector();
  const Tensor host = given.toTensor().to(c10::kCPU, c10::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

// Values are [batch, states], or [time, batch, states], and are logarithms.
class Lattice {
 public:
  Lattice(const Call& call, V log_probs, const Tensor& targets, const c10::IValue& given_times,
          const c10::IValue& given_lengths, int64_t blank) {
    const std::vector<int64_t> times = lengths_of(given_times), lengths = lengths_of(given_lengths);
    TORCH_CHECK(log_probs.rank() == 3 && log_probs.numel() > 0,
                "log_probs tensor must not be empty, and must have 3 dimensions, but got sizes ",
                to_sizes(log_probs.shape()));
    const int64_t batch = log_probs.size(1), classes = log_probs.size(2);
    TORCH_CHECK(blank >= 0 && blank < classes, "blank must be in label range");
    TORCH_CHECK(std::ssize(times) == batch && std::ssize(lengths) == batch,
                "input_lengths and target_lengths must be of size batch_size");
    TORCH_CHECK(std::ranges::min(times) >= 0 && std::ranges::max(times) <= log_probs.size(0) &&
                    std::ranges::min(lengths) >= 0,
                "Expected lengths of at least 0, and input_lengths of at most ", log_probs.size(0));
    const int64_t longest = std::ranges::max(lengths);
    std::vector<int64_t> starts{0};
    for (const int64_t length : lengths)
      starts.push_back(starts.back() + (targets.dim() == 2 ? targets.size(1) : length));
    TORCH_CHECK(starts.back() == targets.numel() &&
                    (targets.dim() == 1 || (targets.dim() == 2 && longest <= targets.size(1))),
                "targets of sizes ", targets.sizes(), " do not hold target_lengths ",
                IntArrayRef(lengths));
    starts.pop_back();

    const auto per_row = [&](IntArrayRef numbers) { return unsqueeze(upload(call, numbers), 1); };
    time_ = per_row(times);
    last_ = 2 * per_row(lengths);
    state_ = iota({batch, 2 * longest + 1}, 1, DType::S32);
    const Value given = gather(flatten(read(targets)), {0}, {per_row(starts) + state_ / 2});
    label =
        checked_index(where((state_ % 2 == 1) & (state_ < last_), given, size_like(given, blank)),
                      classes, Negative::Invalid);
    emitted = gather(floating(log_probs), {1, 2}, {positions(label, 0), label});
    never_ = lowest(emitted.dtype());
  }

  // The probability of all paths up to each time and state, or from it.
  Value paths(bool forward) const {
    const int64_t steps = emitted.size(0), direction = forward ? 1 : -1;
    const auto shifted = [&](V x, int64_t by, V fill) {
      return extend(x, 1, by * direction, -by * direction, fill);
    };
    const Value may_skip = label != shifted(label, 2, constant(-1, label.dtype()));
    const Value entry = where(forward ? state_ < 2 : state_ >= last_ - 1, 0, never_);
    return for_loop(
        steps, {zeros(emitted.shape(), emitted.dtype()), broadcast_to(never_, state_.shape())},
        [&](V turn, const Values& state) {
          const Value t = forward ? turn : size_like(turn, steps - 1) - turn, before = state[1];
          const Value arrived =
              combine(Op::LogAddExp, combine(Op::LogAddExp, before, shifted(before, 1, never_)),
                      where(may_skip, shifted(before, 2, never_), never_));
          const Value begins = forward ? t == 0 : t == time_ - 1;
          const Value now =
              where((state_ <= last_) & (t < time_),
                    where(begins, entry, arrived) + gather(emitted, {0}, {t}), never_);
          return Values{scatter(Op::Select, state[0], {0}, {t}, now), now};
        })[0];
  }

  Value likelihood(V forward_paths) const {
    const Value final_paths =
        gather(forward_paths, {0, 1}, {maximum(flatten(time_) - 1, 0), positions(time_.size(0))});
    const Value ends = where(time_ == 0, where(last_ == 0, 0, never_),
                             where(state_ >= last_ - 1, final_paths, never_));
    return reduce(Op::LogAddExp, ends, {1});
  }

  Value within_time(V x) const { return positions(x, 0) < time_; }

  Value label, emitted;

 private:
  Value time_, last_, state_, never_;
};

Values ctc_loss(Call& call, V log_probs, const Tensor& targets, const c10::IValue& times,
                const c10::IValue& lengths, int64_t blank) {
  const Lattice lattice(call, log_probs, targets, times, lengths, blank);
  const Value paths = lattice.paths(true);
  return {convert(-lattice.likelihood(paths), log_probs.dtype()), move_axis(paths, 0, 1)};
}

// Like PyTorch's, this is the gradient by the scores before their log_softmax.
Value ctc_loss_backward(Call& call, V grad, V log_probs, const Tensor& targets,
                        const c10::IValue& times, const c10::IValue& lengths, V loss,
                        V forward_paths, int64_t blank, bool zero_infinity) {
  const Lattice lattice(call, log_probs, targets, times, lengths, blank);
  const Value through = move_axis(forward_paths, 1, 0) + lattice.paths(false),
              cost = unsqueeze(widen(loss), 1);
  const Value share =
      where(isinf(through) & isfinite(cost), 0, exp(through - lattice.emitted + cost));
  const Value expected = scatter(Op::Add, zeros(log_probs.shape(), share.dtype()), {1, 2},
                                 {positions(lattice.label, 0), lattice.label}, share);
  const Value slope = (exp(widen(log_probs)) - expected) * unsqueeze(widen(grad), 1);
  const Value counted = lattice.within_time(slope);
  return convert(
      where(zero_infinity ? counted & ~isinf(cost) : counted, where(isinf(cost), NAN, slope), 0),
      log_probs.dtype());
}

const OpFamily kCtc([] {
  lower("_ctc_loss", ctc_loss);
  lower("_ctc_loss.Tensor", ctc_loss);
  lower("_ctc_loss_backward", ctc_loss_backward);
  lower("_ctc_loss_backward.Tensor", ctc_loss_backward);
});

}  // namespace
}  // namespace tpu::ops
