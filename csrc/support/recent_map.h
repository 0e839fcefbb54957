#pragma once

#include <list>
#include <unordered_map>

namespace tpu {

// A map of bounded size that forgets what was used least recently.
template <class Key, class Item>
class RecentMap {
 public:
  explicit RecentMap(size_t capacity) : capacity_(capacity) {}

  Item* find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    items_.splice(items_.begin(), items_, found->second);
    return &found->second->second;
  }

  // What has to make room for a new item goes to `evicted`, so that it can outlive a lock.
  Item& find_or_add(const Key& key, Item& evicted) {
    if (Item* item = find(key)) return *item;
    if (items_.size() == capacity_) evicted = evict();
    items_.emplace_front(key, Item());
    index_[key] = items_.begin();
    return items_.front().second;
  }

  // Gives up what was used least recently.
  Item evict() {
    Item item = std::move(items_.back().second);
    index_.erase(items_.back().first);
    items_.pop_back();
    return item;
  }
  size_t size() const { return items_.size(); }

 private:
  using Items = std::list<std::pair<Key, Item>>;

  size_t capacity_;
  Items items_;
  std::unordered_map<Key, typename Items::iterator> index_;
};

}  // namespace tpu
