#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace pt2kit {

/// Union-find. A set is named by its smallest member, so results do not depend on the order of joins.
class DisjointSets {
 public:
  explicit DisjointSets(size_t count) : parents_(count) { std::iota(parents_.begin(), parents_.end(), 0); }

  size_t find(size_t member) {
    for (; parents_[member] != member; member = parents_[member]) parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(size_t a, size_t b) {
    a = find(a);
    b = find(b);
    parents_[a < b ? b : a] = a < b ? a : b;
  }

 private:
  std::vector<size_t> parents_;
};

}  // namespace pt2kit
