#include <algorithm>
#include <thread>
#include <vector>

#include "platform/cpu/kernels/parallel.h"
#include "testing.h"

namespace {

using namespace tpu;
using cpu_kernels::parallel_for;

bool runs_each_task_once(int64_t count) {
  std::vector<int> runs(count);
  parallel_for(count, [&](int64_t task) {
    parallel_for(2, [&](int64_t inner) {
      if (inner == 1) ++runs[task];
    });
  });
  return std::ranges::count(runs, 1) == count;
}

TEST(callers_take_turns_and_each_task_runs_once) {
  std::vector<int> mistakes(3);
  std::vector<std::jthread> callers;
  callers.reserve(mistakes.size());
  for (int& own : mistakes) {
    callers.emplace_back([&own] {
      for (int call = 0; call < 3000; ++call) own += runs_each_task_once(call % 40) ? 0 : 1;
    });
  }
  callers.clear();
  EXPECT(std::ranges::max(mistakes) == 0);
}

TEST(a_task_without_memory_fails_its_own_call_alone) {
  const auto last_fails = [](int64_t task) {
    if (task == 63) throw std::bad_alloc();
  };
  EXPECT(testing::contains(testing::error_of([&] { parallel_for(64, last_fails); }), "bad_alloc"));
  EXPECT(runs_each_task_once(64));
}

}  // namespace
