#include "plan_cache.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

namespace jax_cutensor {
namespace {

class PlanCache {
 public:
  using Key = std::tuple<int, Contraction, Preference>;

  std::shared_ptr<const Plan> Find(const Key& key) {
    std::lock_guard lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.plan;
  }

  void Insert(Key key, std::shared_ptr<const Plan> plan) {
    // Outlives the lock, because destroying a plan may block.
    decltype(entries_)::node_type evicted;
    std::lock_guard lock(mutex_);
    entries_.try_emplace(std::move(key), Entry{std::move(plan), ++clock_});
    if (entries_.size() > kPlanCacheCapacity) {
      // A scan costs far less than the planning that led here.
      evicted = entries_.extract(std::ranges::min_element(
          entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
  }

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    uint64_t last_use;
  };

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace

std::shared_ptr<const Plan> CachedPlan(const ActiveDevice& device,
                                       const Contraction& contraction,
                                       const Preference& preference) {
  // Never destroyed: XLA's threads may still be running while the process exits.
  static auto* cache = new PlanCache;
  PlanCache::Key key{device.ordinal(), contraction, preference};
  if (auto plan = cache->Find(key)) return plan;
  // Planning takes milliseconds, so it holds no lock. Two threads may both plan.
  auto plan = std::make_shared<const Plan>(device, contraction, preference);
  cache->Insert(std::move(key), plan);
  return plan;
}

}  // namespace jax_cutensor
