#include "runtime/errors/flags.h"

#include "ir/build/math.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"

namespace tpu::runtime {
namespace {

using ir::Value;

Value any_of(const Value& a, const Value& b) {
  if (!a || !b || a.node() == b.node()) return a ? a : b;
  return a | b;
}

Value late_flag(std::function<uint32_t()> answer) {
  const ir::attr::Late late{std::make_shared<std::function<uint32_t()>>(std::move(answer))};
  return make(ir::Op::Scalar, ir::DType::U32, {}, {}, late) != 0;
}

}  // namespace

// Has the recorder's entry to itself while it lives.
class Flags::Builder {
 public:
  explicit Builder(Flags& flags) : flags_(flags) {
    const Recorder recorder = current_recorder();
    std::unique_lock lock(flags_.mutex_);
    const auto entry = std::ranges::find(flags_.built_, recorder, &Built::recorder);
    if (entry != flags_.built_.end()) own_.splice(own_.end(), flags_.built_, entry);
    lock.unlock();
    if (!own_.empty() && own_.front().reports != reports_) own_.clear();
    if (own_.empty()) own_.push_back({recorder, reports_});
  }
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder() {
    const std::scoped_lock lock(flags_.mutex_);
    flags_.built_.splice(flags_.built_.end(), own_);
  }

  Value flag(const DoubtPtr& root) {
    build_pending(root);
    return part(root, false);
  }

  // Builds the flags of the doubts that have pending checks, and marks the others as launched.
  void build_pending(const DoubtPtr& root) {
    struct Visit {
      DoubtPtr doubt;
      bool is_dropped, is_open = false;
    };
    if (root->is_launched || built(false).contains(root)) return;
    std::vector<Visit> path{{root, false}};
    while (!path.empty()) {
      const auto [doubt, is_dropped, is_open] = path.back();
      if (!doubt || doubt->is_launched || built(is_dropped).contains(doubt)) {
        path.pop_back();
      } else if (is_open) {
        join(doubt, is_dropped);
      } else {
        path.back().is_open = true;
        const Doubt::Links links = doubt->links();
        path.push_back({links.second, is_dropped || doubt->kind != Doubt::Kind::Either});
        path.push_back({links.first, is_dropped});
      }
    }
  }

 private:
  std::unordered_map<DoubtPtr, Value>& built(bool is_dropped) {
    return own_.front().flags[is_dropped ? 1 : 0];
  }

  void join(const DoubtPtr& doubt, bool is_dropped) {
    const auto [first, second, site] = doubt->links();
    const Value own = site ? pending_flag(*site) : Value();
    if (!own && (!first || first->is_launched) && (!second || second->is_launched)) {
      doubt->is_launched = true;
      return;
    }
    Value flag =
        site && !own ? late_flag([its = site] { return its->outcome().has_value(); }) : own;
    if (doubt->kind != Doubt::Kind::Replaced) flag = any_of(part(first, is_dropped), flag);
    built(is_dropped)[doubt] =
        any_of(flag, part(second, is_dropped || doubt->kind != Doubt::Kind::Either));
  }

  // Null if the check has been launched. One of another device is launched now.
  Value pending_flag(Site& site) const {
    if (site.slot.failure()) return {};
    const Value check =
        site.slot.device() == flags_.device_ ? site.slot.get() : ready_value(site.slot);
    return is_ready(check) ? Value() : check->operands[0];
  }

  Value part(const DoubtPtr& doubt, bool is_dropped) {
    if (!doubt) return {};
    Value& flag = built(is_dropped)[doubt];
    if (flag) return flag;
    const std::shared_ptr<Summary> summary = doubt->summary();
    if (summary && summary->reports == reports_ && summary->flag.device() == flags_.device_) {
      if (Value ready = summary->flag.peek().ready) return flag = std::move(ready);
    }
    return flag = late_flag([doubt, is_dropped, reports = reports_] {
             return std::ranges::any_of(resolve(doubt), [&](const Finding& finding) {
               return Finding{finding.fault, finding.spoils && !is_dropped}.stops(reports);
             });
           });
  }

  Flags& flags_;
  const uint64_t reports_ = Runtime::get().errors.reports();
  std::list<Built> own_;
};

Value Flags::of(const DoubtPtr& doubt) { return Builder(*this).flag(doubt); }

void Flags::summarise(const std::vector<DoubtPtr>& doubts) {
  Builder builder(*this);
  for (const DoubtPtr& doubt : doubts) builder.build_pending(doubt);
  if (std::ranges::all_of(doubts, [](const DoubtPtr& doubt) { return doubt->is_launched.load(); }))
    return;
  // Most are in the history of the last.
  Value flag;
  for (size_t i = 0; i < doubts.size(); ++i) {
    if (i + 1 == doubts.size() || !covers(doubts[i + 1], doubts[i]))
      flag = any_of(flag, builder.flag(doubts[i]));
  }
  const std::shared_ptr<Summary> summary(
      new Summary{Slot(device_), Runtime::get().errors.reports()});
  summary->flag.set(std::move(flag));
  for (const DoubtPtr& doubt : doubts) doubt->set_summary(summary);
}

void Flags::reset(Recorder recorder) {
  std::list<Built> dropped;
  const std::scoped_lock lock(mutex_);
  for (auto entry = built_.begin(); entry != built_.end();) {
    const auto each = entry++;
    if (recorder == kEverybody || each->recorder == recorder)
      dropped.splice(dropped.end(), built_, each);
  }
}

}  // namespace tpu::runtime
