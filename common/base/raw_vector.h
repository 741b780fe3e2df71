#pragma once

#include <memory>
#include <vector>

namespace gradwire {

template <typename T>
struct UninitializedAllocator : std::allocator<T> {
  template <typename U>
  struct rebind {
    using other = UninitializedAllocator<U>;
  };

  template <typename U, typename... Arguments>
  void construct(U* place, Arguments&&... arguments) {
    if constexpr (sizeof...(arguments) > 0)
      std::construct_at(place, std::forward<Arguments>(arguments)...);
  }
};

// A vector of numbers whose new elements are not set to 0, for what is about to be overwritten.
template <typename T>
using RawVector = std::vector<T, UninitializedAllocator<T>>;

}  // namespace gradwire
