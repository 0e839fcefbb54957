#include "runtime/errors/ledger.h"

#include "host/interrupt.h"

namespace tpu::runtime {
namespace {

thread_local std::shared_ptr<const Trial> current_trial;
thread_local constinit bool is_held_back = false;

bool belongs_to(Recorder owner, Recorder recorder) {
  return owner == recorder || owner == kNobody || recorder == kEverybody;
}

bool stands(const Fault& fault) { return fault.state() == Trial::State::Confirmed; }

}  // namespace

DoubtPtr Ledger::watch(int device, ir::Value check, DoubtPtr before) {
  const std::shared_ptr<Site> site(new Site{Slot(device), current_recorder(), current_trial});
  site->slot.set(std::move(check));
  DoubtPtr doubt = make_doubt(Doubt::Kind::Check, {.first = std::move(before), .site = site});
  const std::scoped_lock lock(mutex_);
  watched_.push_back({doubt, site});
  is_watching_ = true;
  return doubt;
}

void Ledger::tidy() { collect(current_recorder(), {-1}, /*resolves=*/false); }

void Ledger::collect(Recorder recorder, Reach reach, bool resolves) {
  if (!is_watching_) return;
  std::vector<Watched> own;
  std::unique_lock lock(mutex_);
  std::ranges::copy_if(watched_, std::back_inserter(own), [&](const Watched& each) {
    return belongs_to(each.site->recorder, recorder);
  });
  lock.unlock();

  std::vector<const Site*> done;
  const Launch* running = nullptr;
  for (const auto& [doubt, site] : own) {
    const auto [ready, is_waiting] = site->slot.peek();
    const auto* verdict = ready ? static_cast<const Verdict*>(&data_of(ready.node())) : nullptr;
    if (is_waiting) continue;
    if (verdict != nullptr && verdict->launch) {
      Launch& its = *verdict->launch;
      if (recorder == kEverybody ||
          (site->slot.device() == reach.device && its.number() <= reach.launch)) {
        host::interruptibly([&] { its.await(); });
      } else if (&its == running || !(resolves ? its.finished() : its.is_settled())) {
        running = &its;
        continue;
      }
      if (its.violation(verdict->first, verdict->count)) {
        // Two of the references are the lists'.
        if (!resolves || (its.number() > reach.before_read && doubt.use_count() > 2)) continue;
        resolve(doubt);
      }
    }
    done.push_back(site.get());
  }
  if (done.empty()) return;
  // `own` keeps them alive until the lock is released.
  std::ranges::sort(done);
  lock.lock();
  std::erase_if(watched_, [&](const Watched& each) {
    return std::ranges::binary_search(done, each.site.get());
  });
  is_watching_ = !watched_.empty();
  lock.unlock();
}

std::shared_ptr<Fault> Ledger::add(std::shared_ptr<Fault> fault) {
  has_ever_failed_ = true;
  const std::scoped_lock lock(mutex_);
  return faults_.try_emplace(fault->serial, fault).first->second;
}

bool Ledger::report(Fault& fault) {
  const std::scoped_lock lock(mutex_);
  if (fault.reported_at != 0) return false;
  fault.reported_at = ++reports_;
  return true;
}

std::shared_ptr<Fault> Ledger::report_earliest(Recorder recorder) {
  if (!has_ever_failed_) return nullptr;
  const std::scoped_lock lock(mutex_);
  std::erase_if(faults_, [](const auto& entry) {
    const std::shared_ptr<Fault>& fault = entry.second;
    return fault.use_count() == 1 &&
           (fault->reported_at != 0 || fault->state() == Trial::State::Dismissed);
  });
  for (const auto& [serial, fault] : faults_) {
    if (fault->reported_at != 0 || !stands(*fault) || !belongs_to(fault->recorder, recorder))
      continue;
    fault->reported_at = ++reports_;
    return fault;
  }
  return nullptr;
}

void Ledger::raise_for_read(const DoubtPtr& doubt, Reach reach) {
  Findings findings = resolve(doubt);
  std::erase_if(findings, [](const Finding& finding) { return !stands(*finding.fault); });
  std::ranges::sort(findings, {}, [](const Finding& finding) { return finding.fault->serial; });
  // The CPU would have stopped at the first of those that spoil it, so one raise is for them all.
  const Fault *fresh = nullptr, *known = nullptr;
  for (const auto& [fault, spoils] : findings) {
    const Fault*& earliest = spoils && report(*fault) ? fresh : known;
    if (spoils && earliest == nullptr) earliest = fault.get();
  }
  if (fresh != nullptr) throw Error(fresh->error);
  if (known != nullptr) {
    throw Error(known->error.kind(),
                str("this tensor has no values, since it comes from an op whose error was raised "
                    "before: ",
                    known->error.what()));
  }
  if (is_held_back) return;
  raise_unreported(reach);
  // Those of other threads.
  for (const Finding& finding : findings) {
    if (report(*finding.fault)) throw Error(finding.fault->error);
  }
}

void Ledger::raise_unreported(Reach reach) {
  if (is_held_back) return;
  collect(current_recorder(), reach, /*resolves=*/true);
  if (const auto fault = report_earliest(current_recorder())) throw Error(fault->error);
}

std::vector<Error> Ledger::take_unreported() {
  collect(kEverybody, {-1}, /*resolves=*/true);
  std::vector<Error> errors;
  while (const auto fault = report_earliest(kEverybody)) errors.push_back(fault->error);
  return errors;
}

Expiry Ledger::expiry(Recorder recorder) {
  const std::scoped_lock lock(mutex_);
  Expiry& expiry = expiries_[recorder];
  return expiry ? expiry : expiry = std::make_shared<std::atomic<bool>>(false);
}

void Ledger::end_step(Recorder recorder) {
  const std::scoped_lock lock(mutex_);
  if (const auto entry = expiries_.extract(recorder)) *entry.mapped() = true;
}

void Ledger::end_recorder(Recorder recorder) {
  const std::scoped_lock lock(mutex_);
  expiries_.erase(recorder);
  for (const Watched& each : watched_) {
    if (each.site->recorder == recorder) each.site->recorder = kNobody;
  }
  for (const auto& [serial, fault] : faults_) {
    if (fault->recorder == recorder) fault->recorder = kNobody;
  }
}

void Ledger::set_trial(std::shared_ptr<const Trial> trial) { current_trial = std::move(trial); }
bool Ledger::hold_back(bool holds) { return std::exchange(is_held_back, holds); }

}  // namespace tpu::runtime
