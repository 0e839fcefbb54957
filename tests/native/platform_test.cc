#include <fstream>

#include "collectives/shared_history.h"
#include "ir/build/math.h"
#include "platform/cuda/cuda.h"
#include "platform/tpu/tpu.h"
#include "testing.h"

namespace {

using namespace tpu;
using platform::Cuda;
using Ids = std::vector<int64_t>;

bool has(const pjrt::Options& options, const pjrt::Option& option) {
  return std::ranges::count(options, option) == 1;
}

TEST(one_process_sees_every_gpu_that_it_is_given) {
  std::filesystem::create_directories(folder);
  for (const char* node : {"nvidia0", "nvidia1", "nvidia5", "nvidiactl", "nvidia-uvm", "null"})
    std::ofstream(folder / node).put('1');
  unsetenv("CUDA_VISIBLE_DEVICES");
  EXPECT(Cuda::count_gpus(folder) == 3);
  for (const auto& [visible, count] : {std::pair{"2,0", 2}, {"0,1,2,3", 3}, {"", 0}}) {
    setenv("CUDA_VISIBLE_DEVICES", visible, /*replace=*/1);
    EXPECT(Cuda::count_gpus(folder) == count);
  }
  EXPECT(Cuda::client_options(std::nullopt, 3) == (pjrt::Options{{"preallocate", false}}));
}

TEST(each_rank_takes_its_own_gpu) {
  const platform::Placement third{.local_rank = 2, .local_size = 4};
  EXPECT(has(Cuda::client_options(third, 4), {"visible_devices", Ids{2}}));
  EXPECT(has(Cuda::client_options(third, 2), {"visible_devices", Ids{0}}));
}

TEST(a_tpu_takes_as_many_launches_as_we_queue) {
  EXPECT(has(platform::Tpu::client_options(), {"max_inflight_computations", int64_t{32}}));
}

TEST(offsets_that_differ_between_ranks_must_fit_in_32_bits) {
  const ir::Value x = ir::make_data(ir::DType::U8, {int64_t{1} << 33}, nullptr);
  const auto proposals = [&](int64_t offset) {
    const shapes::Trace first({narrow(x, 0, 4, 8)}), second({narrow(x, 0, offset, 8)});
    return collectives::SharedHistory().propose(first, {first.numbers(), second.numbers()}, {},
                                                /*may_pad=*/true);
  };
  EXPECT(!proposals(16).empty());
  EXPECT(proposals(int64_t{1} << 31).empty());
}

}  // namespace
