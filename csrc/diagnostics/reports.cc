#include "diagnostics/reports.h"

#include <algorithm>

namespace tpu::diagnostics {

void Reports::warn(std::string text) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({{Report::Kind::Warning, std::move(text)}, {}});
}

void Reports::note_compile(std::string text) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({{Report::Kind::Compilation, std::move(text)}, std::this_thread::get_id()});
}

void Reports::deliver() {
  std::vector<Report> due;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(queue_, [&](const Queued& each) {
      const bool is_due =
          each.thread == std::thread::id() || each.thread == std::this_thread::get_id();
      if (is_due) due.push_back(each.report);
      return is_due;
    });
  }
  for (const Report& report : due) {
    if (const Listener listener = listener_.load()) listener(report);
  }
}

}  // namespace tpu::diagnostics
