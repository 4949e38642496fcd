// The values that were used most recently, for all devices and threads.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace jax_cutensor {

inline constexpr size_t kCacheCapacity = 1024;

// Never destroy one: XLA's threads may still be running while the process exits.
template <typename Key, typename Value>
class Cache {
 public:
  // Finds or constructs a value. Eviction drops only the cache's share of it.
  template <typename... Arguments>
  std::shared_ptr<const Value> Get(Key key, const Arguments&... arguments) {
    if (auto value = Find(key)) return value;
    // This takes milliseconds, so it holds no lock. Two threads may both do it.
    auto value = std::make_shared<const Value>(arguments...);
    Insert(std::move(key), value);
    return value;
  }

 private:
  struct Entry {
    std::shared_ptr<const Value> value;
    uint64_t last_use;
  };

  std::shared_ptr<const Value> Find(const Key& key) {
    std::lock_guard lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.value;
  }

  void Insert(Key key, std::shared_ptr<const Value> value) {
    // Outlives the lock, because destroying a value may block.
    typename std::map<Key, Entry>::node_type evicted;
    std::lock_guard lock(mutex_);
    entries_.try_emplace(std::move(key), Entry{std::move(value), ++clock_});
    if (entries_.size() > kCacheCapacity) {
      // A scan costs far less than the construction that led here.
      evicted = entries_.extract(std::ranges::min_element(
          entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace jax_cutensor
