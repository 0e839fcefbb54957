#include "runtime/runtime.h"

#include <latch>
#include <thread>

#include "ir/build/checks.h"
#include "ir/build/math.h"
#include "runtime/cut.h"
#include "runtime/function.h"
#include "runtime/transfer.h"
#include "testing.h"

namespace {

using namespace tpu;
using namespace tpu::runtime;

void start() {
  if (Runtime::get().started()) return;
  Runtime::get().platforms.install({.plugins = {{"cpu", CPU_PLUGIN}}});
  identify_recorders_with([] {
    static std::atomic<Recorder> count{0};
    thread_local const Recorder own = ++count;
    return own;
  });
}

ir::Value filled(int64_t size, float value) {
  return upload(0, std::vector(size, value).data(), ir::DType::F32, {size});
}

float last_of(Slot& slot) {
  const ir::Value value = ready_value(slot);
  std::vector<float> read(value.numel());
  download(value, read.data());
  return read.back();
}

// Runs `body` on eight threads at once, each with its number.
void on_threads(const std::function<void(int)>& body) {
  std::array<std::string, 8> errors;
  std::latch ready(errors.size());
  std::vector<std::jthread> threads;
  threads.reserve(errors.size());
  for (int thread = 0; std::string& error : errors) {
    threads.emplace_back([&, thread = thread++] {
      ready.arrive_and_wait();
      error = testing::error_of([&] { body(thread); });
      end_recorder(current_recorder());
    });
  }
  threads.clear();
  synchronize(0);
  for (const std::string& error : errors) TPU_REQUIRE(error.empty(), error);
}

TEST(threads_record_cut_and_read_at_once) {
  start();
  Slot shared(0);
  shared.set(filled(1, 2));
  on_threads([&](int thread) {
    Slot own(0);
    own.set(filled(2 + thread, 0));
    for (int step = 1; step <= 40; ++step) {
      own.set(own.get() + shared.get());
      if (thread == 0) shared.set(ir::abs(shared.get()));
      step % 4 == 0 ? synchronize(0) : cut(0);
      EXPECT(last_of(own) == static_cast<float>(2 * step));
    }
  });
}

TEST(a_buffer_that_another_thread_reads_is_never_donated) {
  start();
  Slot counter(0);
  counter.set(filled(100'000, 0));
  on_threads([&](int thread) {
    float seen = 0;
    for (int step = 0; step < 100; ++step) {
      if (thread == 0) {
        counter.set(counter.get() + 1);
        cut(0);
        continue;
      }
      Slot copy(0);
      copy.set(counter.get());
      const float now = last_of(copy);
      EXPECT(now >= std::exchange(seen, now));
    }
  });
  EXPECT(last_of(counter) == 100);
}

TEST(threads_share_the_blocks_of_long_loops) {
  start();
  const auto& metrics = Runtime::get().diagnostics.metrics;
  const int64_t before = metrics.blocks_compiled;
  on_threads([&](int thread) {
    Slot x(0);
    x.set(filled(4, 0));
    const int turns = 256 + 64 * thread;
    for (int turn = 0; turn < turns; ++turn)
      x.set(ir::abs(x.get()) + ir::scalar(1, ir::DType::F32));
    EXPECT(last_of(x) == static_cast<float>(turns));
  });
  EXPECT(metrics.blocks_compiled - before <= 3);
}

// From its second run on, the device's launcher takes such a program.
TEST(threads_go_on_while_their_long_programs_are_launched) {
  start();
  constexpr int kTurns = 2600;
  const auto& metrics = Runtime::get().diagnostics.metrics;
  const int64_t launches = metrics.launches, executions = metrics.executions;
  on_threads([&](int thread) {
    Slot x(0), kept(0);
    x.set(filled(4, 0));
    for (int round = 1; round <= 4; ++round) {
      for (int turn = 0; turn < kTurns; ++turn)
        x.set(ir::abs(x.get()) + ir::scalar(1, ir::DType::F32));
      cut(0);
      if (round == 1 + thread % 3) kept.set(x.get());
    }
    EXPECT(last_of(kept) == static_cast<float>(kTurns * (1 + thread % 3)));
    EXPECT(last_of(x) == 4 * kTurns);
  });
  EXPECT(metrics.launches - launches > 32 * (metrics.executions - executions));
}

// Each thread adds to a total of its own, and its fourth term fails a check.
TEST(threads_drop_their_own_updates_and_get_their_own_errors) {
  start();
  on_threads([&](int /*thread*/) {
    Runtime& runtime = Runtime::get();
    Slot total(0);
    total.set(filled(3, 0));
    int errors = 0;
    for (int step = 0; step < 8; ++step) {
      {
        const ir::Value term = filled(3, static_cast<float>(step));
        ir::CheckList made;
        check(term == 3, {ir::Violation::BadValue});
        const DoubtPtr cause = runtime.errors.watch(0, made.checks[0], nullptr);
        const ir::Value old = total.get();
        total.set(unless(runtime.device(0).flags.of(cause), old + term, old),
                  after_update(total.doubt(), cause, true));
      }
      cut(0);
      errors += testing::error_of([&] { runtime.errors.raise_unreported({0}); }).empty() ? 0 : 1;
    }
    EXPECT(errors == 1 && last_of(total) == 25 && !stops(total.doubt(), runtime.errors.reports()));
  });
}

TEST(a_long_history_of_doubts_is_destroyed_without_recursion) {
  DoubtPtr doubt;
  for (int i = 0; i < 1 << 18; ++i)
    doubt = std::make_shared<Doubt>(Doubt::Kind::Either, Doubt::Links{doubt, doubt});
  const std::weak_ptr<const Doubt> last = doubt;
  doubt = nullptr;
  EXPECT(last.expired());
}

TEST(threads_call_one_captured_function) {
  start();
  std::optional<Function> doubled;
  {
    Capture capture;
    const ir::Value x = Function::placeholder(ir::DType::F32, {3});
    doubled.emplace(0, std::vector{x}, std::vector{true}, std::vector<Function::Result>{{x + x, x}},
                    capture, pjrt::Options());
  }
  on_threads([&](int thread) {
    Slot x(0);
    x.set(filled(3, static_cast<float>(thread)));
    for (int step = 0; step < 10; ++step) doubled->call({&x}, {&x}, nullptr);
    EXPECT(last_of(x) == static_cast<float>(thread << 10));
  });
}

}  // namespace
