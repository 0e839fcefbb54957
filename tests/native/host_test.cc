#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

#include "host/disk_cache.h"
#include "host/memory.h"
#include "testing.h"

namespace {

using namespace tpu;
using namespace tpu::host;
namespace fs = std::filesystem;

constexpr int64_t kRoomy = 1 << 30;

Hash key(int number) { return Hash().add(number); }
std::string contents(int number) { return std::string(1000 + number * 997, char('a' + number)); }
void ignore(const std::string& /*warning*/) {}
DiskCache cache_in(const fs::path& folder, int64_t limit = kRoomy) {
  return {folder, limit, {}, ignore};
}

pid_t in_child(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    body();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    _exit(1);
  }
  _exit(0);
}

bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

std::string mutate(std::string bytes, std::mt19937& random) {
  const size_t place = random() % bytes.size();
  switch (random() % 4) {
    case 0:
      return bytes.substr(0, place);
    case 1:
      return bytes.insert(place, 1 + random() % 16, char(random()));
    case 2:
      return bytes.erase(place, 1 + random() % 16);
    default:
      bytes[place] = char(bytes[place] ^ 1 << random() % 8);
      return bytes;
  }
}

TEST(a_damaged_entry_is_a_miss) {
  DiskCache cache = cache_in(folder);
  // Zeros, as after a power cut, are the hardest for a checksum to tell apart.
  const std::string original = std::string(100, '\0') + contents(0);
  cache.write(key(0), original);
  const fs::path file = fs::directory_iterator(folder)->path();
  const std::string whole(std::istreambuf_iterator<char>(std::ifstream(file).rdbuf()), {});
  std::mt19937 random(0);
  for (int i = 0; i < 20000; ++i) {
    std::ofstream(file) << mutate(whole, random);
    EXPECT(!cache.read(key(0)));
  }
  fs::remove(file);
  fs::create_directory(file);
  cache.write(key(0), original);
  EXPECT(!cache.read(key(0)));
  fs::remove(file);
  cache.write(key(0), original);
  EXPECT(cache.read(key(0)) == original);
}

TEST(the_reader_of_entries_stays_inside_them) {
  EntryWriter writer;
  for (int64_t size = 0; size < 6; ++size) writer.list(std::vector<int64_t>(size, size));
  std::mt19937 random(0);
  int refused = 0;
  for (int i = 0; i < 20000; ++i) {
    const std::string bytes = mutate(writer.finish(), random);
    size_t read = 0;
    try {
      for (EntryReader reader(bytes); !reader.rest().empty();) read += 8 + 8 * reader.list().size();
      EXPECT(read == bytes.size());
    } catch (const Error& error) {
      EXPECT(std::string_view(error.what()) == "a cache entry ends early");
      ++refused;
    }
  }
  EXPECT(refused > 0);
}

TEST(entries_of_another_machine_or_version_are_misses) {
  DiskCache(folder, kRoomy, key(1), ignore).write(key(0), "theirs");
  EXPECT(!cache_in(folder).read(key(0)));
  const fs::path theirs = fs::directory_iterator(folder)->path();
  cache_in(folder).write(key(0), "ours");
  for (const fs::path& ours : fs::directory_iterator(folder)) {
    if (ours != theirs) fs::copy(theirs, ours, fs::copy_options::overwrite_existing);
  }
  EXPECT(!cache_in(folder).read(key(0)));
}

TEST(eight_processes_share_the_cache_and_some_are_killed) {
  constexpr int64_t kLimit = 100'000;
  const auto work = [&](int seed, int rounds) {
    DiskCache cache = cache_in(folder, kLimit);
    std::mt19937 random(seed);
    for (int round = 0; round < rounds; ++round) {
      const int number = static_cast<int>(random() % 20);
      const auto found = cache.read(key(number));
      EXPECT(!found || found == contents(number));
      cache.write(key(number), contents(number));
    }
  };
  std::array<pid_t, 8> workers{};
  for (int seed = 0; pid_t& worker : workers)
    worker = in_child([&, seed = seed++] { work(seed, 500); });
  for (int victim = 0; victim < 100; ++victim) {
    const pid_t child = in_child([&] { work(victim, INT32_MAX); });
    std::this_thread::sleep_for(std::chrono::microseconds(50 * victim));
    kill(child, SIGKILL);
    succeeds(child);
  }
  EXPECT(std::ranges::count_if(workers, succeeds) == 8);
  work(0, 1);
  uintmax_t total = 0;
  for (const auto& entry : fs::directory_iterator(folder)) total += entry.file_size();
  EXPECT(total > 0 && total <= kLimit);
}

TEST(a_full_disk_leaves_what_was_there) {
  cache_in(folder).write(key(0), contents(0));
  EXPECT(succeeds(in_child([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{1500, 1500};
    setrlimit(RLIMIT_FSIZE, &limit);
    cache_in(folder).write(key(0), contents(5));
    cache_in(folder).write(key(1), contents(5));
  })));
  EXPECT(cache_in(folder).read(key(0)) == contents(0));
  EXPECT(std::distance(fs::directory_iterator(folder), {}) == 1);
}

TEST(a_read_only_directory_is_still_read) {
  fs::create_directories(folder);
  fs::permissions(folder, fs::perms::all);
  EXPECT(succeeds(in_child([&] {
    constexpr uid_t kNoUser = 65534;
    fs::current_path(folder);
    EXPECT(geteuid() != 0 || setuid(kNoUser) == 0);  // Root may write anywhere.
    cache_in("cache").write(key(0), contents(0));
    fs::permissions("cache", fs::perms::owner_read | fs::perms::owner_exec);
    cache_in("cache").write(key(1), contents(1));
    EXPECT(cache_in("cache").read(key(0)) == contents(0) && !cache_in("cache").read(key(1)));
    fs::permissions("cache", fs::perms::owner_all);
  })));
}

TEST(a_claim_lasts_until_its_holder_lets_go_or_dies) {
  const DiskCache cache = cache_in(folder);
  std::shared_ptr<void> claim = cache.try_claim(key(0));
  EXPECT(claim && cache.try_claim(key(1)));
  EXPECT(succeeds(in_child([&] { EXPECT(!cache.try_claim(key(0))); })));
  claim = nullptr;
  EXPECT(succeeds(in_child([&] { _exit(cache.try_claim(key(0)) ? 0 : 1); })));
  EXPECT(cache.try_claim(key(0)));
  EXPECT(fs::is_empty(folder));
}

TEST(the_tightest_limit_on_memory_holds) {
  constexpr int64_t kMegabyte = 1 << 20;
  const auto put = [&](const fs::path& file, const std::string& text) {
    fs::create_directories((folder / file).parent_path());
    std::ofstream(folder / file) << text;
  };
  const auto is = [&](int64_t available, int64_t total) {
    const HostMemory memory = host_memory(folder);
    return memory.available == available * kMegabyte && memory.total == total * kMegabyte;
  };
  put("proc/meminfo", "MemTotal: 1024000 kB\nMemAvailable: 512000 kB\nSwapFree: 102400 kB\n");
  put("proc/self/cgroup", "0::/pod/job\n");
  put("sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT(is(600, 1000));

  put("sys/fs/cgroup/pod/memory.max", str(400 * kMegabyte));
  put("sys/fs/cgroup/pod/memory.current", str(300 * kMegabyte));
  put("sys/fs/cgroup/pod/memory.stat", str("anon 7\ninactive_file ", 50 * kMegabyte, '\n'));
  EXPECT(is(150, 400));

  // Version 1, in a container that has its own group mounted at the top.
  put("proc/self/cgroup", "5:cpu:/\n4:hugetlb,memory:/docker/1\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT(is(600, 1000));
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", str(200 * kMegabyte));
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", str(230 * kMegabyte));
  EXPECT(is(0, 200));
}

}  // namespace
